//! What `sateen events` prints, and handlers are told.

use std::collections::BTreeMap;
use std::path::PathBuf;

use derive_more::Display;
use sateen_model::{ActivePlugin, ContainerId, Level, Role, Setting};
use serde::{Deserialize, Serialize};

/// The most containers or parameters that a message lists. Of more, it gives the count.
const LISTED: usize = 8;
const KEPT: &str = "; unused, and kept until `--drop` names them: ";

/// A line of a job's event journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recorded {
    pub time: String,
    /// The event's sequence number, from 1, across all of the job's masters.
    pub number: u64,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Debug, Display, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Event {
    #[display("the job has started")]
    JobStarted,
    #[display("a new master has taken over as process {pid}, at epoch {epoch}")]
    MasterChanged { epoch: u64, pid: u32 },
    #[display("{container} runs on `{node}` as process {pid}")]
    ContainerLaunched {
        #[serde(flatten)]
        container: ContainerId,
        node: String,
        pid: u32,
        restarts: u32,
    },
    /// Sent only for a group whose readiness needs more than having started.
    #[display("{container} is ready")]
    ContainerReady {
        #[serde(flatten)]
        container: ContainerId,
    },
    #[display("{container} {reason}")]
    ContainerStopped {
        #[serde(flatten)]
        container: ContainerId,
        node: String,
        failed: bool,
        reason: String,
    },
    #[display("instances are late: {}", joined(groups.iter().map(Shortage::to_string), ", "))]
    LaunchTimeout { groups: Vec<Shortage> },
    #[display("scaled `{group}` from {from} to {to}")]
    ScaleFinished { group: String, from: u32, to: u32 },
    #[display("scaling `{group}` from {from} to {to} was rolled back: {reason}")]
    ScaleRolledBack { group: String, from: u32, to: u32, reason: String },
    #[display("restarted {}", list_instances(containers))]
    RestartFinished { containers: Vec<String> },
    #[display(
        "the log level{}{} is {}",
        framed(" of `", logger, "`"),
        framed(" in `", group, "`"),
        level.map_or("reset".into(), |it| it.to_string())
    )]
    LogLevelChanged { group: Option<String>, logger: Option<String>, level: Option<Level> },
    #[display("secret `{name}` is {}", if *removed { "removed" } else { "set" })]
    SecretChanged { name: String, removed: bool },
    #[display("a ticket is issued, and {valid} are valid")]
    TicketIssued { valid: usize },
    #[display("tickets are revoked: {revoked}, and {valid} stay valid")]
    TicketsRevoked { revoked: usize, valid: usize },
    /// `name` is the job file's name for this use of the plugin.
    #[display("`{name}` has faulted: {reason}")]
    PluginFault { role: Role, name: String, plugin: String, reason: String },
    #[display("an action of handler `{handler}` has failed: {reason}")]
    ActionFailed { handler: String, reason: String },
    /// For an optimizer, `step` is the first step of the new version.
    #[display(
        "{role} `{name}` is swapped{} to {}",
        framed(" at step ", step, ""),
        ActivePlugin::describe(plugin, params)
    )]
    PluginSwapped {
        role: Role,
        name: String,
        from: String,
        plugin: String,
        digest: String,
        params: BTreeMap<String, Setting>,
        step: Option<u64>,
    },
    /// `plugin` is the optimizer that all servers run again from `step`.
    #[display("optimizer `{name}` is rolled back from {from} to {plugin} at step {step}")]
    PluginRolledBack {
        name: String,
        from: String,
        plugin: String,
        digest: String,
        step: u64,
        reason: String,
    },
    /// `result` is what `sateen swap --shadow` has printed.
    #[display("{plugin} has run in the shadow of optimizer `{name}`")]
    ShadowRan { name: String, plugin: String, result: String },
    #[display("saved the checkpoint {}", path.display())]
    CheckpointSaved { path: PathBuf, step: u64 },
    /// An automatic checkpoint was not saved.
    #[display("a checkpoint was not saved: {reason}")]
    CheckpointFailed { reason: String },
    /// A server has refused something for lack of memory.
    #[display("{container} is full: {reason}")]
    MemoryFull {
        #[serde(flatten)]
        container: ContainerId,
        reason: String,
    },
    /// Some rows keep their old values, because their update overflowed.
    #[display("an update is left out: {reason}")]
    UpdateLeftOut { reason: String },
    /// A resumed job has parameters that its checkpoint lacked, or does not use some that it had.
    #[display(
        "the parameters differ from the checkpoint's; new: {}{}",
        list_parameters(new),
        framed(KEPT, &unused.first().map(|_| list_parameters(unused)), "")
    )]
    ParametersChanged { new: Vec<String>, unused: Vec<String> },
    /// A resumed job has completed at the step with which it began.
    #[display(
        "no step was taken after the checkpoint's step {step}. To train on new data, run the job \
         with `--warm-start`, and count steps from `job.first_step`"
    )]
    NothingTrained { step: u64 },
    /// Backups have taken over from a server, which had owned this many shards.
    #[display(
        "{container} is {}; backups have taken over its {shards} shards",
        if *silent { "silent" } else { "gone" }
    )]
    Failover {
        #[serde(flatten)]
        container: ContainerId,
        shards: usize,
        silent: bool,
    },
    #[display("every shard has all its copies again")]
    CopiesRestored,
    /// The job has gone back to `step`, which loses at least `steps_lost` steps.
    #[display(
        "{reason}; the job goes back to {}, and at least {steps_lost} steps are lost{}",
        checkpoint.as_ref().map_or("its start".into(), |it| format!("step {step} of {}", it.display())),
        joined(passed_over.iter().map(|why| format!("; it has passed over {why}")), "")
    )]
    JobRewound {
        /// The restored checkpoint, or `None` for a start from nothing.
        checkpoint: Option<PathBuf>,
        step: u64,
        steps_lost: u64,
        reason: String,
        /// What is wrong with each newer checkpoint.
        #[serde(default)]
        passed_over: Vec<String>,
    },
    #[display("the job has completed")]
    JobCompleted,
    #[display("the job has stopped")]
    JobStopped,
    #[display("the job has failed: {reason}")]
    JobFailed { reason: String },
}

/// A group with instances that should be ready and are not.
#[derive(Clone, Debug, Display, PartialEq, Serialize, Deserialize)]
#[display("`{group}` has {actual} of {expected}")]
pub struct Shortage {
    pub group: String,
    pub expected: u32,
    pub actual: u32,
    /// When the earliest missing instance was requested, counted from the job's beginning.
    pub requested_ms: u64,
}

impl Event {
    /// Whether something has gone wrong that the job may yet survive.
    pub fn is_trouble(&self) -> bool {
        matches!(
            self,
            Self::ContainerStopped { failed: true, .. }
                | Self::MasterChanged { .. }
                | Self::LaunchTimeout { .. }
                | Self::ScaleRolledBack { .. }
                | Self::PluginFault { .. }
                | Self::ActionFailed { .. }
                | Self::PluginRolledBack { .. }
                | Self::CheckpointFailed { .. }
                | Self::MemoryFull { .. }
                | Self::UpdateLeftOut { .. }
                | Self::ParametersChanged { .. }
                | Self::NothingTrained { .. }
                | Self::Failover { .. }
                | Self::JobRewound { .. }
        )
    }
}

/// `prefix`, the value and `suffix`, or nothing if there is no value.
fn framed(prefix: &str, value: &Option<impl ToString>, suffix: &str) -> String {
    value.as_ref().map(|it| format!("{prefix}{}{suffix}", it.to_string())).unwrap_or_default()
}

fn joined(parts: impl Iterator<Item = String>, between: &str) -> String {
    Vec::from_iter(parts).join(between)
}

fn list_instances(names: &[String]) -> String {
    match names.len() {
        1..=LISTED => names.join(", "),
        count => format!("{count} instances"),
    }
}

fn list_parameters(names: &[String]) -> String {
    match names.len() {
        0 => "none".into(),
        1..=LISTED => format!("`{}`", names.join("`, `")),
        count => format!("{count}, among them `{}`", names[0]),
    }
}
