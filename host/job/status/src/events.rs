//! What `sateen events` prints, and handlers are told.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use sateen_model::{ActivePlugin, ContainerId, Level, Role, Setting};
use serde::{Deserialize, Serialize};

/// The most containers or parameters that a message lists. Of more, it gives the count.
const LISTED: usize = 8;

/// A line of a job's event journal.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recorded {
    pub time: String,
    /// The event's sequence number, from 1, across all of the job's masters.
    pub number: u64,
    #[serde(flatten)]
    pub event: Event,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "kebab-case")]
pub enum Event {
    JobStarted,
    MasterChanged {
        epoch: u64,
        pid: u32,
    },
    ContainerLaunched {
        #[serde(flatten)]
        container: ContainerId,
        node: String,
        pid: u32,
        restarts: u32,
    },
    /// Sent only for a group whose readiness needs more than having started.
    ContainerReady {
        #[serde(flatten)]
        container: ContainerId,
    },
    ContainerStopped {
        #[serde(flatten)]
        container: ContainerId,
        node: String,
        failed: bool,
        reason: String,
    },
    LaunchTimeout {
        groups: Vec<Shortage>,
    },
    ScaleFinished {
        group: String,
        from: u32,
        to: u32,
    },
    ScaleRolledBack {
        group: String,
        from: u32,
        to: u32,
        reason: String,
    },
    RestartFinished {
        containers: Vec<String>,
    },
    LogLevelChanged {
        group: Option<String>,
        logger: Option<String>,
        level: Option<Level>,
    },
    SecretChanged {
        name: String,
        removed: bool,
    },
    /// `name` is the job file's name for this use of the plugin.
    PluginFault {
        role: Role,
        name: String,
        plugin: String,
        reason: String,
    },
    ActionFailed {
        handler: String,
        reason: String,
    },
    /// For an optimizer, `step` is the first step of the new version.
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
    PluginRolledBack {
        name: String,
        from: String,
        plugin: String,
        digest: String,
        step: u64,
        reason: String,
    },
    CheckpointSaved {
        path: PathBuf,
        step: u64,
    },
    /// An automatic checkpoint was not saved.
    CheckpointFailed {
        reason: String,
    },
    /// A server has refused something for lack of memory.
    MemoryFull {
        #[serde(flatten)]
        container: ContainerId,
        reason: String,
    },
    /// Some rows keep their old values, because their update overflowed.
    UpdateLeftOut {
        reason: String,
    },
    /// A resumed job has parameters that its checkpoint lacked, or does not use some that it had.
    ParametersChanged {
        new: Vec<String>,
        unused: Vec<String>,
    },
    /// A resumed job has completed at the step with which it began.
    NothingTrained {
        step: u64,
    },
    /// Backups have taken over from a server, which had owned this many shards.
    Failover {
        #[serde(flatten)]
        container: ContainerId,
        shards: usize,
        silent: bool,
    },
    CopiesRestored,
    /// The job has gone back to `step`, which loses at least `steps_lost` steps.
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
    JobCompleted,
    JobStopped,
    JobFailed {
        reason: String,
    },
}

/// A group with instances that should be ready and are not.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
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

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::JobStarted => write!(f, "the job has started"),
            Self::MasterChanged { epoch, pid } => {
                write!(f, "a new master has taken over as process {pid}, at epoch {epoch}")
            }
            Self::ContainerLaunched { container, node, pid, .. } => {
                write!(f, "{container} runs on `{node}` as process {pid}")
            }
            Self::ContainerReady { container } => write!(f, "{container} is ready"),
            Self::ContainerStopped { container, reason, .. } => write!(f, "{container} {reason}"),
            Self::LaunchTimeout { groups } => {
                let short = groups
                    .iter()
                    .map(|it| format!("`{}` has {} of {}", it.group, it.actual, it.expected));
                write!(f, "instances are late: {}", Vec::from_iter(short).join(", "))
            }
            Self::ScaleFinished { group, from, to } => {
                write!(f, "scaled `{group}` from {from} to {to}")
            }
            Self::ScaleRolledBack { group, from, to, reason } => {
                write!(f, "scaling `{group}` from {from} to {to} was rolled back: {reason}")
            }
            Self::RestartFinished { containers } => match containers.len() {
                1..=LISTED => write!(f, "restarted {}", containers.join(", ")),
                count => write!(f, "restarted {count} instances"),
            },
            Self::LogLevelChanged { group, logger, level } => {
                f.write_str("the log level")?;
                logger.iter().try_for_each(|logger| write!(f, " of `{logger}`"))?;
                group.iter().try_for_each(|group| write!(f, " in `{group}`"))?;
                match level {
                    Some(level) => write!(f, " is {level}"),
                    None => write!(f, " is reset"),
                }
            }
            Self::SecretChanged { name, removed: true } => write!(f, "secret `{name}` is removed"),
            Self::SecretChanged { name, .. } => write!(f, "secret `{name}` is set"),
            Self::PluginFault { name, reason, .. } => write!(f, "`{name}` has faulted: {reason}"),
            Self::ActionFailed { handler, reason } => {
                write!(f, "an action of handler `{handler}` has failed: {reason}")
            }
            Self::PluginSwapped { role, name, plugin, digest, params, step, .. } => {
                let (plugin, digest, params) = (plugin.clone(), digest.clone(), params.clone());
                write!(f, "{role} `{name}` is swapped")?;
                step.iter().try_for_each(|step| write!(f, " at step {step}"))?;
                write!(f, " to {}", ActivePlugin { plugin, digest, params, swapped: true })
            }
            Self::PluginRolledBack { name, from, plugin, step, .. } => {
                write!(
                    f,
                    "optimizer `{name}` is rolled back from {from} to {plugin} at step {step}"
                )
            }
            Self::CheckpointSaved { path, .. } => {
                write!(f, "saved the checkpoint {}", path.display())
            }
            Self::CheckpointFailed { reason } => write!(f, "a checkpoint was not saved: {reason}"),
            Self::MemoryFull { container, reason } => write!(f, "{container} is full: {reason}"),
            Self::Failover { container, shards, silent } => {
                let how = if *silent { "is silent" } else { "is gone" };
                write!(f, "{container} {how}; backups have taken over its {shards} shards")
            }
            Self::CopiesRestored => write!(f, "every shard has all its copies again"),
            Self::UpdateLeftOut { reason } => write!(f, "an update is left out: {reason}"),
            Self::ParametersChanged { new, unused } => {
                let list = |names: &[String]| match names.len() {
                    0 => "none".into(),
                    1..=LISTED => format!("`{}`", names.join("`, `")),
                    count => format!("{count}, among them `{}`", names[0]),
                };
                write!(f, "the parameters differ from the checkpoint's; new: {}", list(new))?;
                match unused.is_empty() {
                    true => Ok(()),
                    false => {
                        write!(f, "; unused, and kept until `--drop` names them: {}", list(unused))
                    }
                }
            }
            Self::NothingTrained { step } => write!(
                f,
                "no step was taken after the checkpoint's step {step}. To train on new data, run the job with \
                 `--warm-start`, and count steps from `job.first_step`"
            ),
            Self::JobRewound { checkpoint, step, steps_lost, reason, passed_over } => {
                write!(f, "{reason}; the job goes back to ")?;
                match checkpoint {
                    Some(path) => write!(f, "step {step} of {}", path.display())?,
                    None => write!(f, "its start")?,
                }
                write!(f, ", and at least {steps_lost} steps are lost")?;
                passed_over.iter().try_for_each(|why| write!(f, "; it has passed over {why}"))
            }
            Self::JobCompleted => write!(f, "the job has completed"),
            Self::JobStopped => write!(f, "the job has stopped"),
            Self::JobFailed { reason } => write!(f, "the job has failed: {reason}"),
        }
    }
}
