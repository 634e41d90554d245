//! Containers, and the nodes that they run on.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// An instance of a group, through all its restarts.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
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

/// One launch of a container, so that what a launch does late is not taken for its successor's.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaunchId {
    pub id: ContainerId,
    /// A later launch of the container has a higher one.
    pub launch: u64,
}

/// Whole numbers, so that ten requests for a tenth of a CPU fit one CPU exactly.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resources {
    pub millicpus: u64,
    /// In bytes.
    pub memory: u64,
}

impl Resources {
    pub fn cpus(self) -> f64 {
        self.millicpus as f64 / 1e3
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Node {
    pub name: String,
    pub rack: String,
    pub labels: BTreeMap<String, String>,
    /// `None` where there is no limit.
    pub millicpus: Option<u64>,
    pub memory: Option<u64>,
}

/// A node, with the capacity that others leave to the job.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub node: Node,
    /// The groups that cannot run there, and why.
    pub bars: BTreeMap<String, String>,
}

impl From<Node> for Offer {
    fn from(node: Node) -> Self {
        Self { node, bars: BTreeMap::new() }
    }
}

/// A group, as handlers see it.
#[derive(Clone, Debug)]
pub struct GroupView {
    pub name: String,
    pub expected: u32,
    pub actual: u32,
    /// The size that it can be scaled up to.
    pub most: u32,
    pub takes_messages: bool,
}
