//! Containers, and the nodes that they run on.

use std::collections::BTreeMap;

use derive_more::Display;
use serde::{Deserialize, Serialize};

/// An instance of a group, through all its restarts.
#[derive(
    Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, Display,
)]
#[display("{group}/{instance}")]
pub struct ContainerId {
    pub group: String,
    pub instance: u32,
}

impl ContainerId {
    pub fn new(group: &str, instance: u32) -> Self {
        Self { group: group.to_owned(), instance }
    }
}

/// One launch of a container, so that its late actions are not taken for its successor's.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LaunchId {
    pub id: ContainerId,
    /// The launch's number, which is higher for each later launch of the container.
    pub launch: u64,
}

/// A process that asks for a place in an attached group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Applicant {
    /// A random number, by which a repeated request is told from a rival's.
    pub mark: u64,
    pub host: String,
    pub pid: u32,
    /// The number of ranks that its launcher has started, if it says so.
    pub ranks: Option<u32>,
    /// Whether another process ends the job if this one dies, so that it needs no lease.
    pub is_watched: bool,
}

/// The node of a launch whose cluster has yet to choose one.
pub const ANY_NODE: &str = "any";

/// CPU and memory, as integers so that ten requests for a tenth of a CPU fit one CPU exactly.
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
    /// The node's CPU and memory capacity. `None` means no limit.
    pub millicpus: Option<u64>,
    pub memory: Option<u64>,
}

/// A node, with the capacity that other workloads leave to the job.
#[derive(Clone, Debug, PartialEq)]
pub struct Offer {
    pub node: Node,
    /// The groups that cannot run on the node, each with the reason.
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
    /// The largest size to which the group can be scaled.
    pub most: u32,
    pub takes_messages: bool,
}
