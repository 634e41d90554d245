//! How a container is told to end, and how it has ended.

use bytesize::ByteSize;
use derive_more::Display;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Signal {
    Terminate,
    Kill,
}

/// How a container ended. It is displayed as a phrase that follows the container's name.
#[derive(Clone, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Exit {
    #[display("exited with status {code}{}", cause(*code, last_words))]
    Status {
        code: i32,
        /// The container's last line on standard error.
        last_words: Option<String>,
    },
    #[display("was killed by signal {_0}")]
    Signal(i32),
    #[display("was killed for using more than its {} of memory", ByteSize(*limit))]
    OutOfMemory { limit: u64 },
    #[display("could not be started: {_0}")]
    NotStarted(String),
    /// The container's supervisor, such as its shim, was killed.
    #[display("was killed because its shim died")]
    Lost,
    /// The cluster or one of its users removed the container. The text says how: "was evicted".
    Removed(String),
    /// The container never ran: its node refused it for this reason. Another node may take it.
    #[display("could not be scheduled: {_0}")]
    Unscheduled(String),
}

impl Exit {
    pub fn is_success(&self) -> bool {
        matches!(self, Self::Status { code: 0, .. })
    }
}

fn cause(code: i32, last_words: &Option<String>) -> String {
    let words = last_words.as_ref().filter(|_| code != 0);
    words.map(|it| format!(": {}", it.trim_start_matches("error: "))).unwrap_or_default()
}
