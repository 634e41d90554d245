//! The calls that an agent answers. Each is safe to repeat.

use std::path::PathBuf;

use sateen_model::LaunchId;
use serde::{Deserialize, Serialize};

use crate::{Exit, Launch, LogLine, Signal, Usage};

/// The most bytes of a file or of log lines in one message.
pub(super) const CHUNK_BYTES: usize = 1 << 20;

/// A call's answer is the JSON of the type that its comment names, or else `null`.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Call {
    /// Returns an [`AgentStatus`].
    Look,
    /// Writes the call's data as one chunk. The file appears once its last chunk is written.
    Write {
        path: PathBuf,
        offset: u64,
        is_last: bool,
    },
    /// Returns a chunk as raw bytes, which is empty at the end of the file.
    Read {
        path: PathBuf,
        offset: u64,
    },
    /// Returns the relative path and the size of each file below a folder.
    List(PathBuf),
    /// `Create` and `Remove` act on a folder.
    Create(PathBuf),
    Remove(PathBuf),
    /// Sets the named secret to the call's data.
    Secret(String),
    /// Removes every secret and plugin that is not listed.
    Retain {
        secrets: Vec<String>,
        plugins: Vec<PathBuf>,
    },
    /// Starts the container. Returns its process id, or an [`Exit`] if it did not start.
    Launch(LaunchId, Box<Launch>),
    Signal(Signal),
    /// Long-polls for [`Output`]: log lines later than `after` that this connection has not had.
    Follow {
        after: String,
        knows_of_eviction: bool,
    },
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct AgentStatus {
    /// Whether the job's files have all arrived.
    pub(crate) has_job: bool,
    /// The master's address.
    pub(crate) address: Option<String>,
    pub(crate) usage: Option<Usage>,
    /// The exit of the container's most recent launch that has ended.
    pub(crate) exit: Option<Exit>,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Output {
    pub(crate) lines: Vec<LogLine>,
    /// Whether the pod was told to terminate while the container had not yet ended.
    pub(crate) is_evicted: bool,
    /// The container's exit, which is sent only after its last log line.
    pub(crate) exit: Option<Exit>,
}
