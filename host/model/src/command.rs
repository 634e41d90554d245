//! What users and handlers can ask of a running job.

use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Level, Message};

/// What a user asks of a running job. It has no `Debug`, since it can hold a secret.
#[derive(Clone, Serialize, Deserialize)]
pub enum Command {
    /// Answered when the job begins to stop. With `force`, it is killed and saves nothing.
    Stop {
        force: bool,
    },
    /// Adds a checkpoint to this folder. The answer is its path.
    Save(PathBuf),
    /// Without a `limit`, it has the job's default one.
    Change {
        change: Change,
        limit: Option<Duration>,
    },
    Send {
        group: Option<String>,
        message: Message,
        limit: Duration,
    },
    /// No level takes back what was set.
    LogLevel {
        group: Option<String>,
        logger: Option<String>,
        level: Option<Level>,
    },
    /// No value removes it.
    Secret {
        name: String,
        value: Option<Vec<u8>>,
    },
    Swap(Swap),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Swap {
    /// A use's name, or its key in the job file.
    pub name: String,
    /// A bundled plugin's name, or a path from `folder`.
    pub plugin: String,
    pub folder: PathBuf,
    /// Each value as it was typed.
    pub params: Vec<(String, String)>,
    /// The step with which the plugin should begin.
    pub step: Option<u64>,
    /// It is only tried on the gradients of at most this time.
    pub shadow: Option<Duration>,
}

impl Command {
    /// The groups that it names.
    pub fn groups(&self) -> Vec<&str> {
        match self {
            Self::Change { change, .. } => change.groups(),
            Self::Send { group, .. } | Self::LogLevel { group, .. } => {
                Vec::from_iter(group.as_deref())
            }
            Self::Stop { .. } | Self::Save(_) | Self::Secret { .. } | Self::Swap(_) => Vec::new(),
        }
    }
}

/// These run one at a time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Scale {
        group: String,
        instances: u32,
    },
    /// Each is a whole group, or one of its instances.
    Restart(Vec<(String, Option<u32>)>),
}

impl Change {
    pub fn groups(&self) -> Vec<&str> {
        match self {
            Self::Scale { group, .. } => vec![group],
            Self::Restart(all) => all.iter().map(|it| &*it.0).collect(),
        }
    }
}
