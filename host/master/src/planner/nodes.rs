//! The nodes, and what is taken on each.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytesize::ByteSize;
use sateen_model::{ContainerId, Node, Resources};
use sateen_sandbox::placement::Candidate;

use crate::NodeStatus;

#[derive(Debug)]
pub(super) struct Nodes {
    all: Vec<Booked>,
    /// The containers that have given their room back so far.
    pub(super) releases: u64,
}

#[derive(Debug)]
struct Booked {
    node: Arc<Node>,
    /// The place of the first node of its rack.
    rack: usize,
    used: Resources,
    occupants: Arc<Vec<ContainerId>>,
}

impl Booked {
    /// What is free, of each kind that is too little.
    fn lacks(&self, asks: Resources) -> (Option<u64>, Option<u64>) {
        let lack =
            |total: Option<u64>, used, asked| Some(total? - used).filter(|&free| free < asked);
        let cpus = lack(self.node.millicpus, self.used.millicpus, asks.millicpus);
        (cpus, lack(self.node.memory, self.used.memory, asks.memory))
    }
}

impl Nodes {
    pub(super) fn new(nodes: Vec<Node>) -> Self {
        let mut racks = BTreeMap::new();
        let book = |(place, node): (usize, Node)| Booked {
            rack: *racks.entry(node.rack.clone()).or_insert(place),
            node: Arc::new(node),
            used: Resources::default(),
            occupants: Arc::default(),
        };
        Self { all: nodes.into_iter().enumerate().map(book).collect(), releases: 0 }
    }

    pub(super) fn places(&self) -> std::ops::Range<usize> {
        0..self.all.len()
    }

    pub(super) fn name(&self, node: usize) -> &str {
        &self.all[node].node.name
    }

    pub(super) fn rack(&self, node: usize) -> usize {
        self.all[node].rack
    }

    pub(super) fn fits(&self, node: usize, asks: Resources) -> bool {
        self.all[node].lacks(asks) == (None, None)
    }

    /// `None` if it fits.
    pub(super) fn why_not(&self, node: usize, asks: Resources) -> Option<String> {
        let (cpus, memory) = self.all[node].lacks(asks);
        let cpus = cpus.map(|free| {
            format!("too few CPUs ({} free, {} needed)", free as f64 / 1e3, asks.cpus())
        });
        let memory = memory.map(|free| {
            format!("too little memory ({} free, {} needed)", ByteSize(free), ByteSize(asks.memory))
        });
        cpus.into_iter().chain(memory).reduce(|cpus, memory| format!("{cpus} and {memory}"))
    }

    pub(super) fn candidate(&self, node: usize, node_peers: u32, rack_peers: u32) -> Candidate {
        let Booked { node, used, occupants, .. } = &self.all[node];
        Candidate {
            node: node.clone(),
            used: *used,
            occupants: occupants.clone(),
            node_peers,
            rack_peers,
        }
    }

    pub(super) fn take(&mut self, node: usize, id: &ContainerId, asks: Resources) {
        assert!(self.fits(node, asks), "the host checks capacity, whatever a policy says");
        let Booked { used, occupants, .. } = &mut self.all[node];
        used.millicpus += asks.millicpus;
        used.memory += asks.memory;
        Arc::make_mut(occupants).push(id.clone());
    }

    pub(super) fn release(&mut self, node: usize, id: &ContainerId, asks: Resources) {
        let Booked { used, occupants, .. } = &mut self.all[node];
        used.millicpus -= asks.millicpus;
        used.memory -= asks.memory;
        Arc::make_mut(occupants).retain(|other| other != id);
        self.releases += 1;
    }

    pub(super) fn status(&self) -> Vec<NodeStatus> {
        let status = |Booked { node, used, occupants, .. }: &Booked| NodeStatus {
            name: node.name.clone(),
            rack: node.rack.clone(),
            containers: occupants.len(),
            cpus: node.millicpus.map(|millicpus| millicpus as f64 / 1e3),
            cpus_taken: used.cpus(),
            memory_bytes: node.memory,
            memory_taken_bytes: used.memory,
        };
        self.all.iter().map(status).collect()
    }
}
