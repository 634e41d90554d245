//! Runs containers, and knows nothing of what runs in them.

mod local;
mod stage;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;
use std::{fmt, io};

use bytesize::ByteSize;
use sateen_model::{ContainerId, LaunchId, Node};
use sateen_spec::Rotation;
use serde::{Deserialize, Serialize};

pub use local::{GIVES_WAY, Local, LogLine, Logs, SHIM_COMMAND, Stream, machine_memory, run_shim};
pub use stage::{remove_folder, stage};

/// Where containers run.
#[allow(async_fn_in_trait, reason = "the master has one thread, so no future needs to be Send")]
pub trait Cluster: 'static {
    /// The cluster's nodes, given those that the job file names.
    fn nodes(&self, named: &[Node]) -> Vec<Node>;

    /// Returns its process id once the container runs. It does not depend on the caller's life.
    ///
    /// A launch happens once, whoever asks and however often, and never after a later one. So this
    /// also adopts a container, whether it still runs or has ended.
    async fn launch(&self, which: &LaunchId, launch: &Launch) -> io::Result<u32>;

    /// Returns once no process of this launch is left.
    async fn wait(&self, which: &LaunchId) -> Exit;

    /// Does nothing to a launch that has ended, or has had this signal.
    fn signal(&self, which: &LaunchId, signal: Signal);

    /// What each running container uses now, the master's included.
    async fn usage(&self) -> BTreeMap<ContainerId, Usage>;

    /// Kills containers that go over their memory, until the future is dropped.
    async fn enforce_limits(&self);
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Launch {
    pub command: Vec<String>,
    pub folder: PathBuf,
    /// Added to the launcher's own environment.
    pub env: BTreeMap<String, String>,
    /// Taken out of the launcher's own environment.
    pub unset: Vec<String>,
    /// Put at the front of the `PATH`.
    pub bin: PathBuf,
    /// Whether processes that have left its process group live on after it, as the containers that
    /// a master launched must.
    pub spare_daemons: bool,
    /// For a master: it is started again when it fails, or calls [`Local::beat`] no more for this long.
    pub revive: Option<Duration>,
    /// In bytes, for all its processes together.
    pub memory_limit: Option<u64>,
    /// A folder that [`stage`] has filled, and where the container gets a fresh copy of it.
    pub files: Option<(PathBuf, PathBuf)>,
    pub logs: Rotation,
    /// A file of texts that its log must not show.
    pub hidden: PathBuf,
}

#[derive(Clone, Copy, Debug)]
pub struct Usage {
    pub memory_bytes: u64,
    pub cpu_seconds: f64,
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
    OutOfMemory {
        limit: u64,
    },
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
            Self::OutOfMemory { limit } => {
                write!(f, "was killed for using more than its {} of memory", ByteSize(*limit))
            }
            Self::NotStarted(reason) => write!(f, "could not be started: {reason}"),
            Self::Lost => f.write_str("was killed because its shim died"),
        }
    }
}
