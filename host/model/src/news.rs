//! What a listening container fetches from the master.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Levels, Message};

/// What a listener has seen so far. The master answers with [`News`] once this is out of date.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Seen {
    /// The listener's random id. Of a container's listeners, only one gets each message.
    pub listener: u64,
    /// The number of the last message that the listener has received.
    pub message: u64,
    /// The last conditions that it has received. `None` asks for the current ones at once.
    pub conditions: Option<Conditions>,
}

/// The parts of a container's environment that can change while it runs.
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
    /// The listener's next message, with its number.
    pub message: Option<(u64, Message)>,
}
