//! What a listening container fetches from the master.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Levels, Message};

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
