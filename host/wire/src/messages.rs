//! What the interfaces carry, beyond the model's own types.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use sateen_model::{
    Level, Levels, Message, Mode, ParameterRef, Part, Precision, Purpose, ShardMap, Trainer,
};
use serde::{Deserialize, Serialize};

/// Parts of one parameter, for one server. A sender lends its parts, and a receiver owns them.
#[derive(Clone, Debug)]
pub struct Parcel<P = Part> {
    /// In a sync trainer's pull, its step. A server that is behind that has been superseded.
    pub step: u64,
    pub parameter: ParameterRef,
    /// In which the values travel, or those that answer it.
    pub precision: Precision,
    /// Of a push.
    pub purpose: Purpose,
    pub parts: Vec<P>,
}

/// A save can hold only what has changed since the `last` one, up to `most` times in a row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Increments {
    pub last: Option<PathBuf>,
    pub most: u32,
}

/// What a client learns when it joins a job.
#[derive(Clone, Debug)]
pub struct Welcome {
    pub mode: Mode,
    /// The step that a trainer goes on with.
    pub step: u64,
    /// The size of the caller's group.
    pub instances: u32,
    pub trainer: Option<Trainer>,
    /// `None` in a job without servers.
    pub map: Option<ShardMap>,
    /// The caller's own, for its later calls; 0 outside the job.
    pub launch: u64,
}

/// What a container tells the master. Each can be repeated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Notice {
    Ready,
    /// It cannot initialize, and a restart would not help.
    GiveUp(String),
    /// It has handled a message, or says why it could not.
    Answer {
        message: u64,
        outcome: Result<(), String>,
    },
    StopJob,
}

/// What a listener has seen. It gets [`News`] once that is out of date.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Seen {
    /// Random. Of a container's listeners, only one gets each message.
    pub listener: u64,
    /// The number of its last message.
    pub message: u64,
    /// `None` asks for them at once.
    pub conditions: Option<Conditions>,
}

/// What can change around a container while it runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Conditions {
    pub instances: u32,
    pub levels: Levels,
    /// For each secret, a number that changes with its value.
    pub secrets: BTreeMap<String, u64>,
    pub stopping: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct News {
    pub conditions: Conditions,
    /// The next one, with its number.
    pub message: Option<(u64, Message)>,
}

/// What a user asks of a running job. It has no `Debug`, since it can hold a secret.
#[derive(Serialize, Deserialize)]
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
