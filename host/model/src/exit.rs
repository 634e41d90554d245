//! How a container is told to end, and how it has ended.

use std::fmt;

use bytesize::ByteSize;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Signal {
    Terminate,
    Kill,
}

/// How a container ended. It is displayed as a phrase that follows the container's name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    Status {
        code: i32,
        /// The container's last line on standard error.
        last_words: Option<String>,
    },
    Signal(i32),
    OutOfMemory {
        limit: u64,
    },
    NotStarted(String),
    /// The container's supervisor, such as its shim, was killed.
    Lost,
    /// The cluster or one of its users removed the container. The text says how: "was evicted".
    Removed(String),
    /// The container never ran: its node refused it for this reason. Another node may take it.
    Unscheduled(String),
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
            Self::Removed(how) => f.write_str(how),
            Self::Unscheduled(reason) => write!(f, "could not be scheduled: {reason}"),
            Self::Lost => f.write_str("was killed because its shim died"),
        }
    }
}
