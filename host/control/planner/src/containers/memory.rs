//! What a job's other containers need of the memory that they share with its servers.

use std::collections::BTreeMap;

use super::Planner;
use super::group::Group;

/// The memory set aside for the master, and for each container whose group gives no `memory`.
const MASTER_BYTES: u64 = 64 << 20;
const UNSTATED_BYTES: u64 = 256 << 20;
/// One part in this many is left to the kernel, its page cache, and whatever else runs there.
const SPARED_SHARE: u64 = 8;
/// Servers get a sixteenth of the memory, up to this much, even if the others' `memory` claims it
/// all. Those are limits that may go unused, and without any room a job could not take a step.
const LEAST_BYTES: u64 = 256 << 20;

/// The containers that run beside servers, on a node or a machine.
#[derive(Clone, Default)]
pub struct Neighbours {
    /// The sum of the containers' `memory`, and the memory set aside for those that give none.
    stated: u64,
    unstated: u64,
    /// The `memory` and the size of each group that has not started yet.
    waiting: Vec<(u64, u64)>,
}

impl Neighbours {
    /// The part of `size` that is left for servers.
    pub fn leave(&self, size: u64) -> u64 {
        // Servers cannot give memory back for a group that starts later, such as an evaluator. Such
        // a group usually replaces those that run now, so the largest need counts.
        let later = self.waiting.iter().filter(|(memory, _)| *memory <= size);
        let later = later.map(|(memory, count)| memory.saturating_mul(*count));
        let free = size.saturating_sub(later.fold(self.stated, u64::max));
        let spared = (free / SPARED_SHARE + self.unstated).min(free / 2);
        (free - spared).max(LEAST_BYTES.min(size / 16))
    }

    fn add(&mut self, memory: u64) {
        self.stated = self.stated.saturating_add(memory);
        self.unstated += u64::from(memory == 0) * UNSTATED_BYTES;
    }
}

impl Planner {
    /// A node's memory in bytes, if it has a size.
    pub fn node_memory(&self, node: usize) -> Option<u64> {
        self.nodes.memory(node)
    }

    /// The `memory` of all containers that run, servers included.
    pub fn stated_memory(&self) -> u64 {
        let stated = |group: &Group| {
            let alive = group.instances.iter().filter(|it| it.life().is_some()).count();
            group.spec.needs.resources.memory.saturating_mul(alive as u64)
        };
        self.groups.iter().map(stated).fold(0, u64::saturating_add)
    }

    /// The servers' neighbours in the whole job, with the master, and those on each node.
    pub fn neighbours(&self) -> (Neighbours, BTreeMap<usize, Neighbours>) {
        let mut all = Neighbours { unstated: MASTER_BYTES, ..Neighbours::default() };
        let mut by_node = BTreeMap::<usize, Neighbours>::new();
        for group in self.groups.iter().filter(|group| !group.is_servers()) {
            let memory = group.spec.needs.resources.memory;
            all.waiting.extend((!group.started).then_some((memory, group.size.into())));
            for instance in group.instances.iter().filter(|it| !it.is_done()) {
                // An instance between two launches will most likely come back on the same node.
                let last = instance.last.as_ref().map(|last| last.node);
                let node = instance.life().map(|life| life.node).or(last);
                node.into_iter().for_each(|node| by_node.entry(node).or_default().add(memory));
                if node.is_some() || memory == 0 {
                    all.add(memory);
                }
            }
        }
        // The only node of a local job has all its containers, sooner or later.
        if !self.nodes_can_change && self.nodes.places().nth(1).is_none() {
            by_node.insert(0, all.clone());
        }
        (all, by_node)
    }
}
