//! Help for typing commands: an example of each, and shell completions.

use std::io::{self, Write};

use clap::{Command, CommandFactory};
use clap_complete::Shell;

use crate::Result;
use crate::arguments::Arguments;
use crate::output::unless_closed;

/// Each example is shown in the help of its command, and of that command's parent.
const EXAMPLES: &str = "\
sateen init my-job
sateen check job.toml
sateen run job.toml
sateen run job.toml --detach --set servers.instances=3
sateen run job.toml --resume checkpoints
sateen run job.toml --warm-start checkpoints --rename items=item --drop old_tags
sateen list
sateen status clicks --watch
sateen events clicks --json
sateen logs clicks workers/0 --follow
sateen wait clicks
sateen stop clicks
sateen scale clicks servers=4
sateen restart clicks servers workers/1
sateen send clicks workers --message reload vocabulary=v2
sateen swap clicks default adam --param lr=0.01
sateen swap clicks default ./mine.wasm --shadow
sateen log-level clicks servers debug
sateen secret clicks db --from-file password.txt
sateen ticket clicks clicks.ticket
sateen ticket clicks clicks.ticket --revoke
sateen ui clicks
sateen ui clicks --port 9400 --token-file ui.token
sateen checkpoint save clicks backups
sateen checkpoint inspect checkpoints
sateen checkpoint export checkpoints model.safetensors
sateen checkpoint export checkpoints small.safetensors --dtype int8
sateen plugin new optimizer mine
sateen plugin build mine
sateen plugin test adam --param lr=0.01
sateen plugin inspect spread
sateen plugin list
sateen train --data train.csv --test test.csv --label clicked --model fm
sateen predict checkpoints --data tomorrow.csv
sateen ready
sateen completions bash > ~/.local/share/bash-completion/completions/sateen
sateen completions zsh > ~/.zfunc/_sateen
sateen completions fish > ~/.config/fish/completions/sateen.fish";

pub(crate) fn command() -> Command {
    Arguments::command().mut_subcommands(|it| with_examples("sateen", it))
}

fn with_examples(above: &str, command: Command) -> Command {
    let path = format!("{above} {}", command.get_name());
    let own = EXAMPLES.lines().filter(|line| format!("{line} ").starts_with(&format!("{path} ")));
    let examples = String::from_iter(own.map(|line| format!("\n  {line}")));
    let before = command.get_after_help().map(|it| format!("{it}\n\n")).unwrap_or_default();
    let command = command.after_help(format!("{before}Examples:{examples}"));
    command.mut_subcommands(|it| with_examples(&path, it))
}

pub(crate) fn completions(shell: Shell) -> Result {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Arguments::command(), "sateen", &mut script);
    unless_closed(io::stdout().write_all(&script))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_command_has_an_example_that_parses() {
        let mut left = Vec::from_iter(command().get_subcommands().cloned());
        while let Some(it) = left.pop() {
            let help = it.get_after_help().unwrap().to_string();
            assert!(help.contains("\n  sateen "), "{it} has no example");
            left.extend(it.get_subcommands().cloned());
        }
        for example in EXAMPLES.lines() {
            let words = example.split(' ').take_while(|&word| word != ">");
            command().try_get_matches_from(words).unwrap_or_else(|it| panic!("{example}: {it}"));
        }
    }
}
