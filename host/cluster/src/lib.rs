//! Runs containers, and knows nothing of what runs in them.

mod local;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fmt, io};

use serde::{Deserialize, Serialize};

pub use local::{Local, LogLine, Logs, SHIM_COMMAND, Stream, run_shim};

/// Where containers run.
#[allow(async_fn_in_trait, reason = "the master has one thread, so no future needs to be Send")]
pub trait Cluster: 'static {
    /// Returns once the container runs. It does not depend on the caller's life.
    async fn launch(&self, id: &ContainerId, launch: &Launch) -> io::Result<Placed>;

    /// Returns once no process of the container is left.
    async fn wait(&self, id: &ContainerId) -> Exit;

    /// Does nothing to a container that has ended.
    fn signal(&self, id: &ContainerId, signal: Signal);

    /// The resident memory of a running container's first process.
    fn memory(&self, id: &ContainerId) -> Option<u64>;
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct ContainerId {
    pub group: String,
    pub instance: u32,
}

impl ContainerId {
    pub fn new(group: &str, instance: u32) -> Self {
        Self { group: group.to_owned(), instance }
    }
}

impl fmt::Display for ContainerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.group, self.instance)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Launch {
    pub command: Vec<String>,
    pub folder: PathBuf,
    /// Added to the launcher's own environment.
    pub env: BTreeMap<String, String>,
    /// Put at the front of the `PATH`.
    pub bin: PathBuf,
    /// Whether processes that have left its process group live on after it, as the containers that
    /// a master launched must.
    pub spare_daemons: bool,
}

/// Where a container runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Placed {
    pub node: String,
    pub pid: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signal {
    Terminate,
    Kill,
}

/// How a container ended. Its text follows the container's name in a sentence.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Status {
        code: i32,
        /// Its last line on standard error.
        last_words: Option<String>,
    },
    Signal(i32),
    NotStarted(String),
    /// Whatever watched over it was killed.
    Lost,
}

impl Exit {
    pub fn is_success(&self) -> bool {
        matches!(self, Self::Status { code: 0, .. })
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Status { code, last_words: Some(words) } if *code != 0 => {
                write!(f, "exited with status {code}: {}", words.trim_start_matches("error: "))
            }
            Self::Status { code, .. } => write!(f, "exited with status {code}"),
            Self::Signal(signal) => write!(f, "was killed by signal {signal}"),
            Self::NotStarted(reason) => write!(f, "could not be started: {reason}"),
            Self::Lost => f.write_str("was killed because its shim died"),
        }
    }
}
