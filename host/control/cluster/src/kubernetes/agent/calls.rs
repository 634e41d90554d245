//! What a agent can be asked. Each call can be repeated.

use std::path::PathBuf;

use sateen_model::LaunchId;
use serde::{Deserialize, Serialize};

use crate::{Exit, Launch, LogLine, Signal, Usage};

/// Of a file or of log lines, in one message.
pub(super) const CHUNK_BYTES: usize = 1 << 20;

/// An answer is the JSON of the type that the call names, or else of nothing.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Call {
    /// An [`AgentStatus`].
    Look,
    /// With data. The file appears with its last chunk.
    Write {
        path: PathBuf,
        offset: u64,
        is_last: bool,
    },
    /// The answer is the bytes themselves, and is empty at the file's end.
    Read {
        path: PathBuf,
        offset: u64,
    },
    /// The files below a folder, by their paths from there, with their sizes.
    List(PathBuf),
    /// These two take a folder.
    Create(PathBuf),
    Remove(PathBuf),
    /// With the value as data.
    Secret(String),
    /// Removes all other secrets, and all other plugins.
    Retain {
        secrets: Vec<String>,
        plugins: Vec<PathBuf>,
    },
    /// The process id, or else an [`Exit`].
    Launch(LaunchId, Box<Launch>),
    Signal(Signal),
    /// [`Output`], within a few seconds. It has no line that this connection has had, or that is older.
    Follow {
        after: String,
        knows_of_eviction: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AgentStatus {
    /// Whether the job's files have all arrived.
    pub(crate) has_job: bool,
    /// The master's.
    pub(crate) address: Option<String>,
    pub(crate) usage: Option<Usage>,
    /// Of the container's last launch that has ended.
    pub(crate) exit: Option<Exit>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Output {
    pub(crate) lines: Vec<LogLine>,
    /// The pod was told to end before the container had.
    pub(crate) is_evicted: bool,
    /// It comes after the last line.
    pub(crate) exit: Option<Exit>,
}
