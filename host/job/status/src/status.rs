//! What `sateen status --json` prints, and a finished job's folder keeps.

use std::collections::BTreeMap;
use std::path::PathBuf;

use derive_more::Display;
use sateen_model::Plugins;
use serde::{Deserialize, Serialize};

use crate::{Bottleneck, FollowerStatus, TableStatus, TrainerTime};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    pub state: JobState,
    /// `None` once the job has ended.
    pub activity: Option<Activity>,
    /// Why the job failed, or else what keeps its master from acting.
    pub reason: Option<String>,
    pub step: u64,
    /// Whether a master is alive, or a shim that will start one.
    pub supervised: bool,
    pub master: MasterStatus,
    /// `embedded`, or ZooKeeper's addresses and the root of the job's tree.
    pub store: Option<String>,
    pub groups: BTreeMap<String, GroupStatus>,
    /// `None` while no server has shards. A finished job shows them as of when it began to end.
    pub shards: Option<ShardsStatus>,
    /// The tables, by name. A finished job shows them as they were at its end.
    #[serde(default)]
    pub parameters: BTreeMap<String, TableStatus>,
    /// By their machines and process ids.
    #[serde(default)]
    pub followers: BTreeMap<String, FollowerStatus>,
    pub bottleneck: Option<Bottleneck>,
    pub nodes: Vec<NodeStatus>,
    /// The announced endpoints, by service.
    pub services: BTreeMap<String, Vec<EndpointStatus>>,
    #[serde(flatten)]
    pub plugins: Plugins,
    /// Each plugin use's statistics, by its key in the job file, such as `optimizers.default`.
    pub plugin_usage: BTreeMap<String, PluginUsage>,
    /// The secrets' names.
    pub secrets: Vec<String>,
    /// `None` stands for NaN or infinity, which JSON lacks.
    pub metrics: BTreeMap<String, Option<f64>>,
    /// The last checkpoint that this run saved.
    pub checkpoint: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[display(rename_all = "lowercase")]
#[serde(rename_all = "kebab-case")]
pub enum Activity {
    Starting,
    Ready,
    #[display("scaling out")]
    ScalingOut,
    #[display("scaling in")]
    ScalingIn,
    Restarting,
    #[display("rolling back")]
    RollingBack,
    Recovering,
    Stopping,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardsStatus {
    pub count: u32,
    pub replicas: u32,
    /// The epoch of the shard map.
    pub epoch: u64,
    /// The number of shards that have fewer than `replicas` copies.
    pub short_of_copies: usize,
    /// The numbers of shard copies that the moves under way have made, and have still to make.
    pub copied: usize,
    pub to_copy: usize,
    /// The holders of each shard, indexed by shard.
    pub map: Vec<ShardStatus>,
}

/// The instances of `servers` that hold one shard.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ShardStatus {
    /// The owner, and then its backups.
    pub copies: Vec<u32>,
    /// The instance to which the shard is being copied.
    pub moving_to: Option<u32>,
}

/// Totals over all the plugins of one use in this run. A master's death loses its last seconds.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct PluginUsage {
    pub calls: u64,
    pub seconds: f64,
    pub faults: u64,
}

/// One server's shards, memory and load.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ServerShards {
    pub owned: u32,
    /// The number of shard copies that the server holds, those that it owns included.
    pub copies: u32,
    /// The bytes of the server's rows, slots and staged pushes, and its limit on them.
    pub used_bytes: u64,
    pub limit_bytes: u64,
    /// The share of recent time in which the server could not have taken more work.
    pub load: f64,
    /// When it reaches its limit, if it has been growing steadily.
    pub full_in_seconds: Option<f64>,
}

/// A local job's master runs on the machine that started it, and uses no node's capacity.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MasterStatus {
    pub node: String,
    pub pid: Option<u32>,
    /// 1 for the job's first master.
    pub epoch: u64,
    /// The process ids of the standby masters.
    pub standbys: Vec<u32>,
    pub cpu_seconds: Option<f64>,
    pub memory_bytes: Option<u64>,
}

impl MasterStatus {
    /// A master on the user's machine, of which nothing else is known.
    pub fn local(epoch: u64) -> Self {
        Self { node: "local".into(), epoch, ..Self::default() }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct EndpointStatus {
    /// `None` for a program outside the job.
    pub container: Option<String>,
    pub address: String,
}

/// A capacity of `None` has no limit.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct NodeStatus {
    pub name: String,
    pub rack: String,
    pub containers: usize,
    pub cpus: Option<f64>,
    pub cpus_taken: f64,
    pub memory_bytes: Option<u64>,
    pub memory_taken_bytes: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GroupStatus {
    pub expected: u32,
    pub log_levels: String,
    pub instances: Vec<InstanceStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InstanceStatus {
    pub id: u32,
    pub state: InstanceState,
    pub ready: bool,
    pub node: Option<String>,
    pub pid: Option<u32>,
    pub restarts: u32,
    /// The CPUs and memory that the instance's group asks for.
    pub cpus: Option<f64>,
    pub memory_limit_bytes: Option<u64>,
    /// The CPU time and memory that the instance's processes use, while it runs.
    pub cpu_seconds: Option<f64>,
    pub memory_bytes: Option<u64>,
    /// The instance's shards, if it is a server.
    pub shards: Option<ServerShards>,
    /// If it trains: the share of its recent time that it spent in Sateen's calls, and the parts.
    pub waiting: Option<f64>,
    pub time: Option<TrainerTime>,
    pub pending: Option<PendingStatus>,
    /// How the instance's last launch ended, in words.
    pub exit: Option<String>,
}

/// Why an instance does not run yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PendingStatus {
    pub reason: String,
    /// Each node's reason, if no node takes the instance.
    pub nodes: BTreeMap<String, String>,
}

impl PendingStatus {
    pub fn because(reason: String) -> Self {
        Self { reason, nodes: BTreeMap::new() }
    }
}

#[derive(Clone, Copy, Debug, Default, Display, PartialEq, Eq, Serialize, Deserialize)]
#[display(rename_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    #[default]
    Starting,
    Running,
    Completed,
    Failed,
    Stopped,
}

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[display(rename_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum InstanceState {
    Pending,
    Running,
    Completed,
    Failed,
    Stopped,
}

impl Status {
    /// Clears the fields that only a live master can know.
    pub fn lose_master(&mut self, supervised: bool, reason: String) {
        self.master = MasterStatus::local(self.master.epoch);
        (self.activity, self.shards, self.supervised, self.reason) =
            (None, None, supervised, Some(reason));
    }

    /// Makes this the job's final status, with every unfinished instance marked as stopped.
    pub fn give_up(&mut self, state: JobState, reason: Option<String>) {
        (self.state, self.reason, self.supervised, self.activity, self.shards) =
            (state, reason, false, None, None);
        let instances = self.groups.values_mut().flat_map(|group| &mut group.instances);
        for it in instances.filter(|it| !it.state.is_final()) {
            (it.state, it.ready, it.pending, it.shards) =
                (InstanceState::Stopped, false, None, None);
        }
    }
}

impl JobState {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Starting | Self::Running)
    }
}

impl InstanceState {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Pending | Self::Running)
    }
}
