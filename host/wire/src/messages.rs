//! What the interfaces carry, beyond the model's own types.

use std::path::PathBuf;

use sateen_model::{Mode, ParameterRef, Part, Precision, Purpose, ShardMap, Trainer};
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
#[derive(Clone, Debug, Serialize, Deserialize)]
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
