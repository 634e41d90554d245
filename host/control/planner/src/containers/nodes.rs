//! The nodes, and the CPUs and memory that are booked on each.

use std::collections::BTreeMap;
use std::sync::Arc;

use bytesize::ByteSize;
use sateen_model::placement::Candidate;
use sateen_model::{ContainerId, Node, Offer, Resources};
use sateen_spec::Group;
use sateen_status::NodeStatus;

#[derive(Debug)]
pub(super) struct Nodes {
    all: Vec<BookedNode>,
    /// How often room may have been freed: by a container that ended, or a change to the nodes.
    pub(super) releases: u64,
}

#[derive(Debug, Default)]
struct BookedNode {
    node: Arc<Node>,
    /// The node's rack, as the index of the first node in that rack.
    rack: usize,
    used: Resources,
    occupants: Arc<Vec<ContainerId>>,
    /// The groups that cannot run here, and why.
    bars: BTreeMap<String, String>,
    /// Whether the cluster does not offer the node. It keeps its index, by which instances refer to it.
    is_gone: bool,
}

impl BookedNode {
    fn new(node: Node) -> Self {
        Self { node: Arc::new(node), ..Self::default() }
    }

    /// The free millicpus and the free memory, each only if it is less than `asks`.
    fn lacks(&self, asks: Resources) -> (Option<u64>, Option<u64>) {
        let lack = |total: Option<u64>, used, asked| {
            Some(total?.saturating_sub(used)).filter(|&free| free < asked)
        };
        let cpus = lack(self.node.millicpus, self.used.millicpus, asks.millicpus);
        (cpus, lack(self.node.memory, self.used.memory, asks.memory))
    }
}

impl Nodes {
    pub(super) fn new(nodes: Vec<Node>) -> Self {
        let mut nodes = Self { all: nodes.into_iter().map(BookedNode::new).collect(), releases: 0 };
        nodes.find_racks();
        nodes
    }

    fn find_racks(&mut self) {
        let mut racks = BTreeMap::new();
        for (place, booked) in self.all.iter_mut().enumerate() {
            booked.rack = *racks.entry(booked.node.rack.clone()).or_insert(place);
        }
    }

    pub(super) fn update(&mut self, offers: Vec<Offer>) {
        let places = BTreeMap::from_iter(self.names().into_iter().map(str::to_owned).zip(0..));
        self.all.iter_mut().for_each(|booked| booked.is_gone = true);
        for Offer { node, bars } in offers {
            match places.get(&node.name).and_then(|&place: &usize| self.all.get_mut(place)) {
                Some(booked) => {
                    (booked.node, booked.bars, booked.is_gone) = (node.into(), bars, false)
                }
                None => self.all.push(BookedNode { bars, ..BookedNode::new(node) }),
            }
        }
        self.find_racks();
        self.releases += 1;
    }

    /// The index of the node of this name. One that is unknown is added, and offered to nobody.
    pub(super) fn named(&mut self, name: &str) -> usize {
        self.all.iter().position(|booked| booked.node.name == name).unwrap_or_else(|| {
            let node = Node { name: name.into(), rack: name.into(), ..Node::default() };
            self.all.push(BookedNode { is_gone: true, ..BookedNode::new(node) });
            self.find_racks();
            self.all.len() - 1
        })
    }

    pub(super) fn len(&self) -> usize {
        self.all.len()
    }

    /// The nodes' names by index, including nodes that are gone.
    pub(super) fn names(&self) -> Vec<&str> {
        self.all.iter().map(|booked| booked.node.name.as_str()).collect()
    }

    pub(super) fn places(&self) -> impl Iterator<Item = usize> {
        (0..self.all.len()).filter(|&node| !self.all[node].is_gone)
    }

    pub(super) fn name(&self, node: usize) -> &str {
        &self.all[node].node.name
    }

    pub(super) fn memory(&self, node: usize) -> Option<u64> {
        self.all.get(node)?.node.memory
    }

    pub(super) fn rack(&self, node: usize) -> usize {
        self.all[node].rack
    }

    pub(super) fn fits(&self, node: usize, group: &Group) -> bool {
        self.all.get(node).is_some_and(|it| {
            !it.is_gone
                && !it.bars.contains_key(&group.name)
                && it.lacks(group.needs.resources) == (None, None)
        })
    }

    /// Why a container of `group` does not fit on `node`, or `None` if it does.
    pub(super) fn why_not(&self, node: usize, group: &Group) -> Option<String> {
        if let Some(bar) = self.all[node].bars.get(&group.name) {
            return Some(bar.clone());
        }
        let asks = group.needs.resources;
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
        let BookedNode { node, used, occupants, .. } = &self.all[node];
        Candidate {
            node: node.clone(),
            used: *used,
            occupants: occupants.clone(),
            node_peers,
            rack_peers,
        }
    }

    pub(super) fn take(&mut self, node: usize, id: &ContainerId, group: &Group) {
        let asks = group.needs.resources;
        let BookedNode { used, occupants, .. } = &mut self.all[node];
        used.millicpus += asks.millicpus;
        used.memory += asks.memory;
        Arc::make_mut(occupants).push(id.clone());
    }

    pub(super) fn release(&mut self, node: usize, id: &ContainerId, asks: Resources) {
        let BookedNode { used, occupants, .. } = &mut self.all[node];
        used.millicpus -= asks.millicpus;
        used.memory -= asks.memory;
        Arc::make_mut(occupants).retain(|other| other != id);
        self.releases += 1;
    }

    pub(super) fn status(&self) -> Vec<NodeStatus> {
        let status = |BookedNode { node, used, occupants, .. }: &BookedNode| NodeStatus {
            name: node.name.clone(),
            rack: node.rack.clone(),
            containers: occupants.len(),
            cpus: node.millicpus.map(|millicpus| millicpus as f64 / 1e3),
            cpus_taken: used.cpus(),
            memory_bytes: node.memory,
            memory_taken_bytes: used.memory,
        };
        self.all.iter().filter(|it| !it.is_gone).map(status).collect()
    }
}
