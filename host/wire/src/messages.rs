//! What the interfaces carry, beyond the model's own types.

use std::path::PathBuf;

use sateen_model::{Mode, ShardMap, Trainer};
use serde::{Deserialize, Serialize};

/// Lets a save be incremental, based on the `last` checkpoint, up to `most` times in a row.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Increments {
    pub last: Option<PathBuf>,
    pub most: u32,
}

/// What a client learns when it joins a job.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Welcome {
    pub mode: Mode,
    /// The step at which a trainer resumes.
    pub step: u64,
    /// The size of the caller's group.
    pub instances: u32,
    pub trainer: Option<Trainer>,
    /// The shard map, or `None` in a job without servers.
    pub map: Option<ShardMap>,
    /// The caller's launch number, which its later calls carry; 0 outside the job.
    pub launch: u64,
    /// Whether some trainers start only after the caller's group.
    pub precedes_trainers: bool,
}

/// What a container tells the master. Every notice is idempotent.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Notice {
    Ready,
    /// The container cannot initialize, and a restart would not help.
    GiveUp(String),
    /// The container has handled a message, or says why it could not.
    Answer {
        message: u64,
        outcome: Result<(), String>,
    },
    StopJob,
    /// An attached process has completed, or has failed as the text says: "raised KeyError".
    Detach(Result<(), String>),
}
