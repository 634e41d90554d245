//! The commands that change a running job.

use std::convert::Infallible;
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Subcommand};
use sateen_credentials::Secrets;
use sateen_jobs::JobHandle;
use sateen_model::{Backoff, Change, Command, Error, Message, Swap};
use sateen_spec::{LONGEST_TIME, SERVERS};
use tokio::time::sleep;

use crate::output::{Bar, say};
use crate::{Result, plugin, status};

#[derive(Subcommand)]
pub(crate) enum LiveCommand {
    /// Resize a group, and wait until its new instances are ready
    Scale {
        job: String,
        #[arg(value_name = "GROUP=N", value_parser = size)]
        size: (String, u32),
        #[command(flatten)]
        limit: ChangeLimit,
    },
    /// Restart groups or instances, and wait until they are ready again
    Restart {
        job: String,
        #[arg(value_name = "GROUP[/ID]", required = true, value_parser = selector)]
        containers: Vec<(String, Option<u32>)>,
        #[command(flatten)]
        limit: ChangeLimit,
    },
    /// Send a message to all groups or one, and wait until every instance has handled it
    #[command(
        override_usage = "sateen send [OPTIONS] <JOB> [GROUP] --message <NAME> [KEY=VALUE]..."
    )]
    Send {
        job: String,
        /// A group, if it is not for all, and then the message's values
        #[arg(value_name = "GROUP|KEY=VALUE")]
        words: Vec<String>,
        #[arg(long, value_name = "NAME")]
        message: String,
        /// How long to wait for the instances
        #[arg(long, value_name = "TIME", default_value = "30s", value_parser = time)]
        timeout: Duration,
    },
    /// Replace an optimizer, a handler or a placement policy, or change its parameters
    Swap {
        job: String,
        /// As the job file calls it; `placements.default` is the default policy
        name: String,
        /// A bundled plugin, or the path of a .py file or a component
        plugin: String,
        #[command(flatten)]
        params: Params,
        /// Only try an optimizer on a sample of the gradients, and store nothing
        #[arg(long)]
        shadow: bool,
        /// How long a shadow run samples, unless 100 steps come sooner
        #[arg(long, value_name = "TIME", default_value = "10s", value_parser = time, requires = "shadow")]
        sample_for: Duration,
        /// For `job.swap` in Python, which has traced the function itself
        #[arg(long, hide = true)]
        traced: bool,
    },
    /// Change how much all groups or one should log
    #[command(override_usage = "sateen log-level [OPTIONS] <JOB> [GROUP] <LEVEL>")]
    LogLevel {
        job: String,
        /// A group, if it is not for all, and then error, warn, info, debug, trace or reset
        #[arg(value_name = "GROUP|LEVEL", required = true, num_args = 1..=2)]
        words: Vec<String>,
        /// Only for the logger of this name
        #[arg(long, value_name = "NAME")]
        logger: Option<String>,
    },
    /// Set or renew a secret from standard input; without a name, list the names
    Secret {
        job: String,
        name: Option<String>,
        /// Read the value from this file instead
        #[arg(long, value_name = "FILE", requires = "name")]
        from_file: Option<PathBuf>,
        #[arg(long, requires = "name", conflicts_with = "from_file")]
        remove: bool,
    },
}

#[derive(Args)]
pub(crate) struct ChangeLimit {
    /// When to give up [default: the job's launch_timeout and its longest stop_grace, and for
    /// servers also its training.timeout]
    #[arg(long, value_name = "TIME", value_parser = time)]
    timeout: Option<Duration>,
}

#[derive(Args)]
pub(crate) struct Params {
    /// Give the plugin a value, such as lr=0.01
    #[arg(long = "param", value_name = "KEY=VALUE", value_parser = pair)]
    pub(crate) typed: Vec<(String, String)>,
}

type Parsed<T> = std::result::Result<T, String>;

pub(crate) fn selector(text: &str) -> Parsed<(String, Option<u32>)> {
    let Some((group, id)) = text.split_once('/') else { return Ok((text.into(), None)) };
    Ok((group.into(), Some(id.parse().map_err(|_| "an instance is a number from 0")?)))
}

fn pair(text: &str) -> Parsed<(String, String)> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE, such as lr=0.01")?;
    Ok((key.trim().into(), value.into()))
}

fn size(text: &str) -> Parsed<(String, u32)> {
    let size =
        text.split_once('=').and_then(|(group, size)| Some((group.into(), size.parse().ok()?)));
    size.ok_or_else(|| "expected a group and a whole number, such as workers=3".into())
}

fn time(text: &str) -> Parsed<Duration> {
    let time = humantime::parse_duration(text)
        .ok()
        .filter(|time| !time.is_zero() && *time <= LONGEST_TIME);
    time.ok_or_else(|| "expected a time of up to a year, such as 90s or 5m".into())
}

pub(crate) async fn dispatch(command: LiveCommand) -> Result {
    let (LiveCommand::Scale { job, .. }
    | LiveCommand::Restart { job, .. }
    | LiveCommand::Send { job, .. }
    | LiveCommand::Swap { job, .. }
    | LiveCommand::LogLevel { job, .. }
    | LiveCommand::Secret { job, .. }) = &command;
    let handle = JobHandle::named(job).await?;
    let _compiled;
    let command = match command {
        LiveCommand::Scale { size: (group, instances), limit, .. } => {
            Command::Change { change: Change::Scale { group, instances }, limit: limit.timeout }
        }
        LiveCommand::Restart { containers, limit, .. } => {
            Command::Change { change: Change::Restart(containers), limit: limit.timeout }
        }
        LiveCommand::Send { words, message, timeout, .. } => send(&words, message, timeout)?,
        LiveCommand::Swap { job, name, plugin, params, shadow, sample_for, traced } => {
            let (folder, shadow) = (std::env::current_dir()?, shadow.then_some(sample_for));
            let mut swap = Swap { name, plugin, folder, params: params.typed, step: None, shadow };
            _compiled = plugin::compile_for(&job, &mut swap, traced)?;
            Command::Swap(swap)
        }
        LiveCommand::LogLevel { mut words, logger, .. } => {
            let level = words.pop().filter(|level| level != "reset").map(|level| level.parse());
            Command::LogLevel {
                level: level.transpose().map_err(|why: String| {
                    Error::BadInput(format!("the last argument must be a level or `reset`: {why}"))
                })?,
                group: words.pop(),
                logger,
            }
        }
        LiveCommand::Secret { name: None, .. } => {
            return handle.site.status().await?.secrets.iter().try_for_each(say);
        }
        LiveCommand::Secret { name: Some(name), remove: true, .. } => {
            Command::Secret { name, value: None }
        }
        LiveCommand::Secret { name: Some(name), from_file, .. } => {
            Command::Secret { name, value: Some(secret(from_file).map_err(Error::bad_input)?) }
        }
    };
    let moves_shards =
        matches!(&command, Command::Change { change, .. } if change.groups().contains(&SERVERS));
    let answer = tokio::select! {
        answer = handle.command(&command) => answer,
        never = show_moves(&handle), if moves_shards => match never {},
    };
    say(answer?)
}

async fn show_moves(handle: &JobHandle) -> Infallible {
    let (mut bar, mut backoff) = (Bar::default(), Backoff::from_millis(20, 500));
    loop {
        sleep(backoff.pause()).await;
        if let Ok(status) = handle.site.status().await
            && let Some(line) = status::activity(&status)
        {
            let (copied, to_copy) = status.shards.map_or((0, 0), |it| (it.copied, it.to_copy));
            bar.show(copied, copied + to_copy, line);
        }
    }
}

fn send(words: &[String], name: String, limit: Duration) -> Result<Command> {
    let group = words.first().filter(|word| !word.contains('=')).cloned();
    let mut message = Message { name, ..Message::default() };
    for word in &words[group.iter().len()..] {
        let pair = word.split_once('=').filter(|(key, _)| !key.is_empty());
        let (key, value) =
            pair.ok_or_else(|| Error::bad_input(format!("`{word}` is not KEY=VALUE")))?;
        if message.values.insert(key.into(), value.into()).is_some() {
            return Err(Error::bad_input(format!("`{key}` is given twice")));
        }
    }
    message.check()?;
    Ok(Command::Send { group, message, limit })
}

/// Reads a secret's value. It is never an argument, which any user of the machine could read.
fn secret(file: Option<PathBuf>) -> io::Result<Vec<u8>> {
    match file {
        Some(file) => Secrets::read_file(&file),
        None if io::stdin().is_terminal() => {
            Err(io::Error::other("pipe the value in, or give --from-file"))
        }
        None => Secrets::read_value(io::stdin()),
    }
}
