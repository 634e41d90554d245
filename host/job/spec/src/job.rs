//! A job as its file describes it, with defaults filled in. docs/job-file.md explains each key.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use sateen_model::{DEFAULT, Mode, Node, Resources, Role, Setting, TrainerId};
use serde::{Deserialize, Serialize};

use crate::{Checkpoints, Kubernetes, Slurm};

/// The group that the parameter servers form.
pub const SERVERS: &str = "servers";
/// Stands for the master where a group's name is expected, as in `sateen logs`.
pub const MASTER: &str = "master";
/// The subcommands under which the binary must run a server and a master.
pub const SERVER_COMMAND: &str = "server";
pub const MASTER_COMMAND: &str = "master";
/// The most instances of one group. Each trainer holds a connection to each server.
pub const MAX_INSTANCES: u32 = 1024;
/// The most instances of all groups together, which keeps a job's status within one message.
pub const MAX_CONTAINERS: u32 = 4096;
/// The limit on any duration that a user or a plugin names, so that no deadline overflows.
pub const LONGEST_TIME: Duration = Duration::from_secs(365 * 24 * 3600);

/// The default stop grace: long enough to flush and close, short enough to wait out at a terminal.
const STOP_GRACE: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    /// The job file's folder: absolute, and where containers start.
    pub folder: PathBuf,
    pub mode: Mode,
    pub seed: u64,
    /// The time limit of every wait for another process.
    pub timeout: Duration,
    pub optimizers: BTreeMap<String, PluginUse>,
    /// `None` in a job without parameters.
    pub servers: Option<Servers>,
    /// The groups, in the order of the file.
    pub groups: Vec<Group>,
    pub checkpoints: Checkpoints,
    /// The environment variables for every container.
    pub env: BTreeMap<String, String>,
    pub secrets: BTreeMap<String, SecretSource>,
    /// The placement policies, including every one that a group names.
    pub placements: BTreeMap<String, PluginUse>,
    pub handlers: BTreeMap<String, PluginUse>,
    /// The nodes that the file declares, if any.
    pub nodes: Vec<Node>,
    /// How long a group may be short of instances before a `launch-timeout` event.
    pub launch_timeout: Duration,
    pub logs: Rotation,
    pub coordination: Coordination,
    /// A job on the user's machine has neither of these two.
    pub kubernetes: Option<Kubernetes>,
    #[serde(default)]
    pub slurm: Option<Slurm>,
    /// The address or host name on which a local job listens, in place of loopback.
    #[serde(default)]
    pub listen: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Coordination {
    /// `None` for the embedded store, which the master hosts.
    pub zookeeper: Option<Ensemble>,
    pub standby_masters: u32,
    /// After this much silence, a session's locks, leaderships and announcements pass to others.
    pub session_timeout: Duration,
    /// After this much silence, a process is killed.
    pub heartbeat_timeout: Duration,
}

impl Default for Coordination {
    /// A session outlasts a ZooKeeper election. Heartbeats get longer, as a kill costs more.
    fn default() -> Self {
        Self {
            zookeeper: None,
            standby_masters: 0,
            session_timeout: Duration::from_secs(10),
            heartbeat_timeout: Duration::from_secs(20),
        }
    }
}

impl Coordination {
    /// The longest time until a dead or silent master has a successor, if the store is reachable.
    pub fn takeover_limit(&self) -> Duration {
        self.heartbeat_timeout + self.session_timeout + Duration::from_secs(5)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Ensemble {
    /// The ZooKeeper servers' addresses, with commas between them.
    pub servers: String,
    /// A path, or empty for ZooKeeper's own root.
    pub chroot: String,
    #[serde(default)]
    pub tls: Option<EnsembleTls>,
}

/// The PEM files for TLS to ZooKeeper, by their absolute paths.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct EnsembleTls {
    pub authority: PathBuf,
    /// The client's certificate and its key, for an ensemble that asks for one.
    pub identity: Option<[PathBuf; 2]>,
}

/// How much of a log is kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rotation {
    /// A file that has reached this size gets no more lines.
    pub file_bytes: u64,
    pub files: u32,
}

impl Default for Rotation {
    fn default() -> Self {
        Self { file_bytes: 16 << 20, files: 4 }
    }
}

/// Where `sateen run` finds a secret's first value.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SecretSource {
    Env(String),
    /// A file, by its absolute path.
    File(PathBuf),
}

impl SecretSource {
    pub fn variable(&self) -> Option<String> {
        if let Self::Env(variable) = self { Some(variable.clone()) } else { None }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PluginUse {
    /// A bundled plugin's name, or the path of a component.
    pub plugin: String,
    pub params: BTreeMap<String, Setting>,
    /// The digest that the component must have, as `sha256:` and its digits.
    pub digest: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Servers {
    pub instances: u32,
    /// The number of shards. `None` leaves it to the resumed checkpoint, or to the default.
    pub shards: Option<u32>,
    pub needs: Needs,
    /// The number of copies of each shard.
    pub replicas: u32,
    /// After this much silence, a server's backups take over.
    pub failover_timeout: Duration,
    /// The threads that serve trainers. `None` is one for each of the server's CPUs.
    #[serde(default)]
    pub threads: Option<u32>,
    /// Whether bulk goes over TCP even between processes of one machine.
    #[serde(default)]
    pub is_tcp_only: bool,
}

/// What each container of a group asks of its node.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Needs {
    /// The CPU and memory request. Zero means no request, and for memory also no limit.
    pub resources: Resources,
    /// The bytes of that memory that are overhead, and which the program should not plan to use.
    pub reserved_memory: u64,
    /// One of the job's `placements`.
    pub placement: String,
}

impl Default for Needs {
    fn default() -> Self {
        Self { resources: Resources::default(), reserved_memory: 0, placement: DEFAULT.into() }
    }
}

impl Needs {
    /// The bytes that the program can plan to use, if it has a memory limit.
    pub fn usable_memory(&self) -> Option<u64> {
        let memory = self.resources.memory;
        (memory > 0).then(|| memory - self.reserved_memory)
    }
}

/// When an instance counts as ready. Each variant implies those before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Readiness {
    Started,
    Connected,
    Signalled,
}

/// What a group waits for in another group before it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Condition {
    Ready,
    Completed,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    /// The program and its arguments. It is empty only in an attached group.
    pub command: Vec<String>,
    /// Whether something else starts the group's processes.
    #[serde(default)]
    pub attached: bool,
    /// Whether the instances are the ranks of one program, and so restart together.
    #[serde(default)]
    pub distributed: bool,
    pub instances: u32,
    pub trainer: bool,
    pub service: bool,
    pub env: BTreeMap<String, String>,
    pub needs: Needs,
    /// The absolute paths of the files that are staged for the group's containers.
    pub files: Vec<PathBuf>,
    /// The groups that this one waits for, with no cycle among them.
    pub after: BTreeMap<String, Condition>,
    pub ready: Readiness,
    /// How often each instance is restarted after failures.
    pub max_restarts: u32,
    /// Whether the job goes on when an instance has failed for good.
    pub may_fail: bool,
    /// The time from asking a container to stop to killing it.
    pub stop_grace: Duration,
}

impl Group {
    /// A group with every default.
    pub fn new(name: &str, command: Vec<String>) -> Self {
        Self {
            name: name.to_owned(),
            command,
            attached: false,
            distributed: false,
            instances: 1,
            trainer: false,
            service: false,
            env: BTreeMap::new(),
            needs: Needs::default(),
            files: Vec::new(),
            after: BTreeMap::new(),
            ready: Readiness::Started,
            max_restarts: 3,
            may_fail: false,
            stop_grace: STOP_GRACE,
        }
    }

    /// An attached group with every default. Its own launcher decides how often it restarts.
    pub fn attached(name: &str) -> Self {
        Self { attached: true, max_restarts: u32::MAX, ..Self::new(name, Vec::new()) }
    }
}

impl Default for Servers {
    fn default() -> Self {
        Self {
            instances: 1,
            shards: None,
            needs: Needs::default(),
            replicas: 1,
            // Training waits this long for a hung server, and a false alarm costs only a copy.
            failover_timeout: Duration::from_secs(3),
            threads: None,
            is_tcp_only: false,
        }
    }
}

impl Servers {
    /// The part of a server's `memory` that is by default left to the binary, its plugins and the
    /// messages in flight.
    pub fn overhead(memory: u64) -> u64 {
        ((128 << 20) + memory / 16).min(memory / 2)
    }

    /// Many more shards than most jobs have servers, yet few enough that a push of some thousand
    /// rows still gives each optimizer call a worthwhile batch.
    const DEFAULT_SHARDS: u32 = 64;

    /// The number of shards in a job that starts from nothing.
    pub fn fresh_shards(&self) -> u32 {
        let for_many_servers = (self.instances * 4).next_power_of_two();
        self.shards.unwrap_or(Self::DEFAULT_SHARDS.max(for_many_servers))
    }
}

impl Job {
    pub fn uses(&self) -> impl Iterator<Item = (Role, &str, &PluginUse)> {
        let all = Role::ALL.into_iter().zip([&self.optimizers, &self.placements, &self.handlers]);
        all.flat_map(|(role, all)| all.iter().map(move |(name, it)| (role, name.as_str(), it)))
    }

    /// Whether the job runs on the machine that started it, sharing its files and memory.
    pub fn is_local(&self) -> bool {
        self.kubernetes.is_none() && self.slurm.is_none()
    }

    /// Whether the job's processes use the very folder that the user's commands do.
    pub fn shares_folder(&self) -> bool {
        self.kubernetes.is_none()
    }

    pub fn is_attached(&self, group: &str) -> bool {
        self.group(group).is_some_and(|group| group.attached)
    }

    pub fn group(&self, name: &str) -> Option<&Group> {
        self.groups.iter().find(|group| group.name == name)
    }

    /// The servers, if there are any, and then the file's own groups.
    pub fn all_groups(&self) -> impl Iterator<Item = Group> {
        let servers = self.servers.iter().map(|servers| Group {
            instances: servers.instances,
            service: true,
            needs: servers.needs.clone(),
            ready: Readiness::Signalled,
            // A loss that a restart cannot make up for ends the job by another path.
            max_restarts: u32::MAX,
            ..Group::new(SERVERS, vec!["sateen".into(), SERVER_COMMAND.into()])
        });
        servers.chain(self.groups.iter().cloned())
    }

    /// The longest that any container is given to stop.
    pub fn longest_grace(&self) -> Duration {
        self.all_groups().map(|group| group.stop_grace).max().unwrap_or_default()
    }

    /// The default time limit for scaling or restarting `groups`, whose containers must stop and
    /// get ready. Servers must also copy their shards.
    pub fn change_limit(&self, groups: &[&str]) -> Duration {
        let copying = if groups.contains(&SERVERS) { self.timeout } else { Duration::ZERO };
        self.longest_grace() + self.launch_timeout + copying
    }

    /// `None` unless `group` is a group of trainers.
    pub fn trainer(&self, group: &str, instance: u32) -> Option<TrainerId> {
        let place = self.trainer_groups().position(|trainers| trainers.name == group)?;
        Some(TrainerId { group: place as u32, instance })
    }

    /// The ids of all trainers, given the `size` of each trainer group.
    pub fn trainers(&self, size: impl Fn(&Group) -> u32) -> impl Iterator<Item = TrainerId> {
        self.trainer_groups().zip(0..).flat_map(move |(trainers, group)| {
            (0..size(trainers)).map(move |instance| TrainerId { group, instance })
        })
    }

    /// Whether some trainers start only once this group has completed, or has signalled.
    pub fn precedes_trainers(&self, name: &str) -> bool {
        let (mut waiting, mut seen) = (Vec::from_iter(self.trainer_groups()), BTreeSet::new());
        while let Some(group) = waiting.pop() {
            for (earlier, condition) in &group.after {
                let Some(earlier) = self.group(earlier) else { continue };
                let decides =
                    *condition == Condition::Completed || earlier.ready == Readiness::Signalled;
                if earlier.name == name && decides {
                    return true;
                }
                waiting.extend(seen.insert(&earlier.name).then_some(earlier));
            }
        }
        false
    }

    fn trainer_groups(&self) -> impl Iterator<Item = &Group> {
        self.groups.iter().filter(|group| group.trainer)
    }
}
