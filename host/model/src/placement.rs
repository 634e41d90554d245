//! What a placement policy is asked, and what it answers.

use std::sync::Arc;
use std::time::Duration;

use crate::{ContainerId, Node, Resources};

/// One container, and the nodes that have room for it.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Request {
    pub container: ContainerId,
    pub asks: Resources,
    pub waited: Duration,
    pub nodes: Vec<Candidate>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Candidate {
    pub node: Arc<Node>,
    pub used: Resources,
    pub occupants: Arc<Vec<ContainerId>>,
    /// The numbers of containers that this policy has on the node, and in the node's rack.
    pub node_peers: u32,
    pub rack_peers: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Ranking {
    /// For each node, a finite score or the reason for refusing it.
    pub verdicts: Vec<Result<f64, String>>,
    pub ask_again: Option<Duration>,
}

impl Ranking {
    /// The index in `verdicts` of the highest score. Of equal scores the first wins.
    pub fn best(&self) -> Option<usize> {
        let verdicts = self.verdicts.iter().enumerate();
        let scores = verdicts.filter_map(|(at, verdict)| Some((at, *verdict.as_ref().ok()?)));
        scores.reduce(|best, next| if next.1 > best.1 { next } else { best }).map(|(at, _)| at)
    }
}
