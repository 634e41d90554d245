//! The keys of a job file: their types, ranges and defaults.

mod cluster;
mod coordination;
mod groups;
mod slurm;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use sateen_model::{DEFAULT, MAX_SHARDS, Mode, Setting};
use sateen_spec::{
    Checkpoints, Job, MAX_CONTAINERS, MAX_INSTANCES, Period, PluginUse, Rotation, SecretSource,
    Servers, VOLUME,
};
use sateen_text::{Problem, Problems};

use crate::document::Node;
use crate::section::Section;

/// Long enough for one trainer to evaluate a model while the others wait.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30 * 60);
/// The usual choice for the sparse features of click models.
const DEFAULT_OPTIMIZER: &str = "adagrad";
const DEFAULT_PLACEMENT: &str = "pack";
/// The name of the placement for replicated servers, where the file names none for them.
const APART: &str = "servers";
const APART_PLACEMENT: &str = "spread";
/// The most plugin uses of each kind. Each handler and policy may keep a thread busy.
const MAX_PLUGIN_USES: usize = 64;
/// The most copies of a shard, since an update waits for every copy.
const MAX_REPLICAS: u32 = 8;
const MAX_THREADS: u32 = 256;
/// The shortest failover time-out. A healthy server is heard from ten times a second.
const LEAST_FAILOVER_TIMEOUT: Duration = Duration::from_millis(500);

/// A valid job, which can still point to the line of any key. Its plugins are not checked here.
#[derive(Clone, Debug)]
pub struct JobFile {
    pub job: Job,
    root: Node,
}

impl JobFile {
    /// Reads `path`, with each of `overrides` (`KEY=VALUE`) applied.
    pub fn load(path: &Path, overrides: &[String]) -> Result<Self, Problems> {
        let (text, folder) = read_file(path)?;
        Self::parse(&path.display().to_string(), &text, &folder, overrides)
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
        Self::of(root, folder)
    }

    pub(crate) fn of(root: Node, folder: &Path) -> Result<Self, Problems> {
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

/// A job file's text, and its folder as an absolute path.
pub(crate) fn read_file(path: &Path) -> Result<(String, PathBuf), Problems> {
    let unreadable = |error: io::Error| Problem {
        place: path.display().to_string(),
        message: error.to_string(),
    };
    let text = sateen_text::read_document(path, "job file")?;
    let absolute = path::absolute(path).map_err(unreadable)?;
    Ok((text, absolute.parent().unwrap_or(&absolute).to_owned()))
}

fn job(top: &mut Section<'_>, folder: &Path) -> Job {
    top.require("name");
    let name = top.text("name").inspect(|name| top.check_name("name", name)).unwrap_or_default();
    let (mode, seed, timeout) = top.table("training", training).unwrap_or((Mode::Sync, 0, None));
    let mut optimizers = plugin_uses(top, "optimizers");
    let mut placements = plugin_uses(top, "placements");
    let has_default_policy = placements.contains_key(DEFAULT);
    placements.entry(DEFAULT.into()).or_insert_with(|| bundled(DEFAULT_PLACEMENT));
    let handlers = plugin_uses(top, "handlers");
    let policies: Vec<&str> = placements.keys().map(String::as_str).collect();
    let servers = top.table("servers", |table| servers(table, &policies, has_default_policy));
    let has_servers = servers.is_some() || !optimizers.is_empty();
    let mut groups = groups::read(top, folder, &policies, mode, has_servers);
    let checkpoints = top.table("checkpoint", |table| checkpoints(table, folder));
    let cluster = top.table("cluster", |table| cluster::read(table, &groups)).unwrap_or_default();
    let (env, secrets) = (groups::env(top), secrets(top, folder));
    let logs = top.table("logs", logs).unwrap_or_default();
    let mut coordination =
        top.table("coordination", |it| coordination::read(it, folder)).unwrap_or_default();
    if cluster.kubernetes.is_some() || cluster.slurm.is_some() {
        // The cluster replaces a master that has lost its machine.
        coordination.standby_masters = 0;
    }
    if let Some(kubernetes) = &cluster.kubernetes {
        let dir = checkpoints.as_ref().and_then(|it| it.dir.as_ref());
        if kubernetes.volume.is_none() && dir.is_some_and(|dir| dir.starts_with(VOLUME)) {
            top.refuse_below(
                &["checkpoint", "dir"],
                "is on the volume, so `cluster.volume` must name one",
            );
        }
    }

    let has_parameters = !optimizers.is_empty() || groups.iter().any(|group| group.trainer);
    let mut servers = servers.or(has_parameters.then(Servers::default));
    if cluster.slurm.is_some() {
        let launched = groups.iter_mut().filter(|it| !it.attached).map(|it| &mut it.needs);
        launched.chain(servers.as_mut().map(|it| &mut it.needs)).for_each(slurm::ask_for_a_cpu);
    }
    if servers.as_ref().is_some_and(|servers| servers.needs.placement == APART) {
        // A shard that is short of copies is better off with one on the same node than with none.
        let params = [("relax_after".into(), Setting::Text("0s".into()))].into();
        placements.entry(APART.into()).or_insert(PluginUse { params, ..bundled(APART_PLACEMENT) });
    }
    if servers.is_some() && optimizers.is_empty() {
        optimizers.insert(DEFAULT.into(), bundled(DEFAULT_OPTIMIZER));
    }
    if servers.is_none() && checkpoints.is_some() {
        top.refuse("checkpoint", "has nothing to save: the job has no trainers and no [servers]");
    }
    let job = Job {
        name,
        folder: folder.to_owned(),
        mode,
        seed,
        timeout: timeout.unwrap_or(DEFAULT_TIMEOUT),
        optimizers,
        servers,
        groups,
        checkpoints: checkpoints.unwrap_or_default(),
        env,
        secrets,
        placements,
        handlers,
        nodes: cluster.nodes,
        launch_timeout: cluster.launch_timeout,
        logs,
        coordination,
        kubernetes: cluster.kubernetes,
        slurm: cluster.slurm,
        listen: cluster.listen,
    };
    if job.all_groups().map(|group| group.instances).sum::<u32>() > MAX_CONTAINERS {
        top.refuse("groups", format!("can have at most {MAX_CONTAINERS} instances in all"));
    }
    job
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

fn bundled(plugin: &str) -> PluginUse {
    PluginUse { plugin: plugin.into(), params: BTreeMap::new(), digest: None }
}

fn plugin_uses<'a>(top: &mut Section<'a>, kind: &'a str) -> BTreeMap<String, PluginUse> {
    let uses = top.each(kind, |all, name| {
        all.check_name(name, name);
        all.table(name, plugin_use)
    });
    if uses.len() > MAX_PLUGIN_USES {
        top.refuse(kind, format!("can have at most {MAX_PLUGIN_USES} entries"));
    }
    uses.into_iter().collect()
}

fn plugin_use(table: &mut Section<'_>) -> PluginUse {
    table.require("plugin");
    let digits = table.text("sha256").map(|it| it.trim_start_matches("sha256:").to_lowercase());
    if digits
        .as_ref()
        .is_some_and(|it| it.len() != 64 || !it.chars().all(|it| it.is_ascii_hexdigit()))
    {
        table.refuse("sha256", "must be 64 hexadecimal digits, as `sateen plugin inspect` shows");
    }
    PluginUse {
        plugin: table.text("plugin").unwrap_or_default(),
        params: table.each("params", Section::setting).into_iter().collect(),
        digest: digits.map(|digits| format!("sha256:{digits}")),
    }
}

fn servers(table: &mut Section<'_>, policies: &[&str], has_default_policy: bool) -> Servers {
    let default = Servers::default();
    let instances = table.whole("instances", 1..=MAX_INSTANCES).unwrap_or(default.instances);
    let shards = table.whole("shards", 1..=MAX_SHARDS);
    if shards.is_some_and(|shards| shards < instances) {
        table.refuse("shards", format!("must be at least the number of servers, {instances}"));
    }
    let replicas = table.whole("replicas", 1..=MAX_REPLICAS).unwrap_or(default.replicas);
    if replicas > instances {
        table.refuse("replicas", format!("must be at most the number of servers, {instances}"));
    }
    let failover_timeout = table.duration("failover_timeout").unwrap_or(default.failover_timeout);
    if failover_timeout < LEAST_FAILOVER_TIMEOUT {
        table.refuse("failover_timeout", format!("must be at least {LEAST_FAILOVER_TIMEOUT:?}"));
    }
    let mut needs = groups::needs(table, policies);
    if replicas > 1 && !table.has("placement") && !has_default_policy {
        needs.placement = APART.into();
    }
    if !table.has("reserved_memory") {
        needs.reserved_memory = Servers::overhead(needs.resources.memory);
    }
    let threads = table.whole("threads", 1..=MAX_THREADS);
    let is_tcp_only = table.choice("transport", &["auto", "tcp"]).is_some_and(|it| it == "tcp");
    Servers { instances, shards, needs, replicas, failover_timeout, threads, is_tcp_only }
}

fn secrets(top: &mut Section<'_>, folder: &Path) -> BTreeMap<String, SecretSource> {
    let secrets = top.each("secrets", |all, name| {
        all.check_name(name, name);
        // Check `is_table` first: the error of `table` would quote a secret written in its place.
        let sources =
            all.is_table(name).then(|| all.table(name, |it| (it.text("env"), it.text("file"))));
        match sources.flatten() {
            Some((Some(variable), None)) => Some(SecretSource::Env(variable)),
            Some((None, Some(file))) => Some(SecretSource::File(folder.join(file))),
            _ => {
                all.refuse(name, r#"must be { env = "VARIABLE" } or { file = "PATH" }"#);
                None
            }
        }
    });
    secrets.into_iter().collect()
}

fn logs(table: &mut Section<'_>) -> Rotation {
    let default = Rotation::default();
    Rotation {
        file_bytes: table.bytes("file_size").unwrap_or(default.file_bytes),
        files: table.whole("files", 2..=1000).unwrap_or(default.files),
    }
}

/// The most increments. Each adds a file per shard to every checkpoint and to its manifest.
const MAX_INCREMENTS: u32 = 100;

fn checkpoints(table: &mut Section<'_>, folder: &Path) -> Checkpoints {
    let dir = table.text("dir").map(|dir| folder.join(dir));
    let keep = match table.is_word("keep", "all") {
        true => Some(Checkpoints::ALL),
        false => table.whole("keep", 1..=u32::MAX),
    };
    let every = match table.is_word("every", "never") {
        true => Some(None),
        false => table.duration("every").map(|pause| Some(Period::Time(pause))),
    };
    let every_steps = table.whole("every_steps", 1..=i64::MAX as u64).map(Period::Steps);
    if every.is_some() && every_steps.is_some() {
        table.refuse("every_steps", "cannot stand beside `every`; choose one");
    }
    let increments = table.whole("increments", 0..=MAX_INCREMENTS).unwrap_or(0);
    let period = every.unwrap_or(every_steps.or(Some(Period::Automatic)));
    Checkpoints { dir, keep, period, increments }
}

#[cfg(test)]
mod tests;
