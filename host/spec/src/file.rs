//! The keys of a job file: their types, ranges and defaults.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::path::{self, Path};
use std::time::Duration;

use sateen_model::{MAX_SHARDS, Mode};

use crate::document::Node;
use crate::section::Section;
use crate::{Checkpoints, Group, Job, MASTER, PluginUse, Problem, Problems, SERVERS, Servers};

const MAX_FILE_BYTES: u64 = 1 << 20;
/// Servers or instances of one group. Each trainer holds a connection to each server.
const MAX_INSTANCES: u32 = 1024;
/// Long enough for one trainer to evaluate a model while the others wait.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// The usual choice for the sparse features of click models.
const DEFAULT_OPTIMIZER: &str = "adagrad";

/// A valid job, which can still point to the line of any key. Its plugins are not checked here.
#[derive(Debug)]
pub struct JobFile {
    pub job: Job,
    root: Node,
}

impl JobFile {
    /// Reads `path`, with each of `overrides` (`KEY=VALUE`) applied.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self, Problems> {
        let file = path.display().to_string();
        let unreadable =
            |error: io::Error| Problem { place: file.clone(), message: error.to_string() };
        let text = read_text(path).map_err(unreadable)?;
        let absolute = path::absolute(path).map_err(unreadable)?;
        Self::parse(&file, &text, absolute.parent().unwrap_or(&absolute), overrides)
    }

    fn parse(
        file: &str,
        text: &str,
        folder: &Path,
        overrides: &[String],
    ) -> Result<Self, Problems> {
        let mut root = Node::parse(file, text)?;
        for assignment in overrides {
            root.set(assignment)?;
        }
        let problems = RefCell::default();
        let job = Section::read_root(&root, &problems, |top| job(top, folder));
        match (job, problems.take()) {
            (Some(job), problems) if problems.is_empty() => Ok(Self { job, root }),
            (_, problems) => Err(Problems(problems)),
        }
    }

    /// A problem with the key at `path`, such as `["servers", "instances"]`.
    pub fn problem(&self, path: &[&str], message: String) -> Problem {
        Problem { place: self.root.place_of(path).to_owned(), message }
    }
}

fn read_text(path: &Path) -> io::Result<String> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_FILE_BYTES + 1).read_to_end(&mut bytes)?;
    if bytes.len() as u64 > MAX_FILE_BYTES {
        return Err(io::Error::other("a job file can hold at most 1 MiB"));
    }
    String::from_utf8(bytes).map_err(|error| {
        let valid = &error.as_bytes()[..error.utf8_error().valid_up_to()];
        let line = valid.iter().filter(|&&byte| byte == b'\n').count() + 1;
        io::Error::other(format!("line {line} is not UTF-8 text; save the file as UTF-8"))
    })
}

fn job(top: &mut Section<'_>, folder: &Path) -> Job {
    top.require("name");
    let name = top.text("name").inspect(|name| top.check_name("name", name)).unwrap_or_default();
    let (mode, seed, timeout) = top.table("training", training).unwrap_or((Mode::Sync, 0, None));
    let mut optimizers = BTreeMap::from_iter(top.each("optimizers", |all, name| {
        all.check_name(name, name);
        all.table(name, plugin_use)
    }));
    let servers = top.table("servers", servers);
    let groups = groups(top);
    let checkpoints = top.table("checkpoint", |table| checkpoints(table, folder));
    top.unsupported(&["placements", "handlers", "cluster", "coordination"]);

    let has_parameters = !optimizers.is_empty() || groups.iter().any(|group| group.trainer);
    let servers =
        servers.or(has_parameters.then_some(Servers { instances: 1, shards: None, memory: None }));
    if servers.is_some() && optimizers.is_empty() {
        let plugin = PluginUse { plugin: DEFAULT_OPTIMIZER.into(), params: BTreeMap::new() };
        optimizers.insert("default".into(), plugin);
    }
    if servers.is_none() && checkpoints.is_some() {
        top.refuse("checkpoint", "has nothing to save: the job has no trainers and no [servers]");
    }
    Job {
        name,
        folder: folder.to_owned(),
        mode,
        seed,
        timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
        optimizers,
        servers,
        groups,
        checkpoints: checkpoints.unwrap_or_default(),
    }
}

fn training(table: &mut Section<'_>) -> (Mode, u64, Option<Duration>) {
    let staleness = table.whole("staleness", 0..=u64::from(u32::MAX));
    let mode = match table.choice("mode", &["sync", "async", "bounded"]) {
        Some("bounded") => {
            table.require("staleness");
            Mode::Bounded { staleness: staleness.unwrap_or_default() }
        }
        mode => {
            let misspelled = mode.is_none() && table.has("mode");
            if staleness.is_some() && !misspelled {
                table.refuse("staleness", r#"only has a meaning with mode = "bounded""#);
            }
            if mode == Some("async") { Mode::Async } else { Mode::Sync }
        }
    };
    (mode, table.whole("seed", 0..=i64::MAX as u64).unwrap_or(0), table.duration("timeout"))
}

fn plugin_use(table: &mut Section<'_>) -> PluginUse {
    table.require("plugin");
    PluginUse {
        plugin: table.text("plugin").unwrap_or_default(),
        params: table.each("params", Section::setting).into_iter().collect(),
    }
}

fn servers(table: &mut Section<'_>) -> Servers {
    let instances = table.whole("instances", 1..=MAX_INSTANCES).unwrap_or(1);
    let shards = table.whole("shards", 1..=MAX_SHARDS);
    if shards.is_some_and(|shards| shards < instances) {
        table.refuse("shards", format!("must be at least the number of servers, {instances}"));
    }
    if table.whole("replicas", 1..=MAX_INSTANCES).is_some_and(|replicas| replicas != 1) {
        table.refuse("replicas", "can only be 1 in this version of Sateen");
    }
    Servers { instances, shards, memory: table.bytes("memory") }
}

fn groups(top: &mut Section<'_>) -> Vec<Group> {
    let mut named = 0;
    let groups = top.each("groups", |all, name| {
        named += 1;
        all.check_name(name, name);
        if [SERVERS, MASTER].contains(&name) {
            all.refuse(name, "is a name that Sateen keeps for its own processes");
        }
        all.table(name, |table| group(table, name))
    });
    if named == 0 {
        top.refuse("groups", "needs at least one group, such as [groups.workers] with a `command`");
    }
    groups.into_iter().map(|(_, group)| group).collect()
}

fn group(table: &mut Section<'_>, name: &str) -> Group {
    table.require("command");
    let command = table.texts("command", r#"["python", "train.py"]"#).unwrap_or_default();
    if command.first().is_some_and(String::is_empty) {
        table.refuse("command", "must start with a program");
    }
    let env = table.each("env", |env, variable| {
        if variable.is_empty() || variable.contains(['=', '\0']) {
            env.refuse(variable, "cannot be the name of a variable");
        }
        env.text(variable)
    });
    let group = Group {
        name: name.to_owned(),
        command,
        instances: table.whole("instances", 1..=MAX_INSTANCES).unwrap_or(1),
        trainer: table.flag("trainer").unwrap_or(false),
        service: table.flag("service").unwrap_or(false),
        env: env.into_iter().collect(),
    };
    table.unsupported(&["cpus", "memory", "files", "after", "ready", "max_restarts", "placement"]);
    group
}

fn checkpoints(table: &mut Section<'_>, folder: &Path) -> Checkpoints {
    let dir = table.text("dir").map(|dir| folder.join(dir));
    let keep = table.whole("keep", 1..=u32::MAX);
    table.unsupported(&["every", "every_steps"]);
    Checkpoints { dir, keep }
}

#[cfg(test)]
mod tests;
