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
    /// Saves a checkpoint into this folder. The answer is the checkpoint's path.
    Save(PathBuf),
    /// Scales or restarts containers. Without a `limit`, the job's default time limit applies.
    Change {
        change: Change,
        limit: Option<Duration>,
    },
    Send {
        group: Option<String>,
        message: Message,
        limit: Duration,
    },
    /// Sets a log level. A `level` of `None` resets it.
    LogLevel {
        group: Option<String>,
        logger: Option<String>,
        level: Option<Level>,
    },
    /// Sets a secret. A `value` of `None` removes it.
    Secret {
        name: String,
        value: Option<Vec<u8>>,
    },
    Swap(Swap),
    /// Admits a ticket. The answer is a JSON list of the master's address and the servers'.
    IssueTicket(TicketDigest),
    /// Revokes one ticket, or with `None` all, and ends their connections.
    RevokeTicket(Option<TicketDigest>),
}

/// The SHA-256 of a ticket's token, which is all that a job keeps of it.
pub type TicketDigest = [u8; 32];

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Swap {
    /// The plugin use to replace: its name, or its key in the job file.
    pub name: String,
    /// A bundled plugin's name, or a path relative to `folder`.
    pub plugin: String,
    pub folder: PathBuf,
    /// The plugin's parameters, with each value as the user typed it.
    pub params: Vec<(String, String)>,
    /// The step with which the plugin should begin.
    pub step: Option<u64>,
    /// Swaps nothing, but compares the plugin on gradients sampled for at most this long.
    pub shadow: Option<Duration>,
}

impl Command {
    /// The groups that the command names.
    pub fn groups(&self) -> Vec<&str> {
        match self {
            Self::Change { change, .. } => change.groups(),
            Self::Send { group, .. } | Self::LogLevel { group, .. } => {
                Vec::from_iter(group.as_deref())
            }
            _ => Vec::new(),
        }
    }
}

/// A change to a job's containers. Changes run one at a time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Change {
    Scale {
        group: String,
        instances: u32,
    },
    /// Restarts each listed instance, or the whole group where no instance is given.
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
