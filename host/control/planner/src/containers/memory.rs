//! What a job's other containers need of the memory that they share with its servers.

use std::collections::BTreeMap;

use super::Planner;
use super::group::Group;

/// What is left to the master, and to each container whose group gives no `memory`.
const MASTER_BYTES: u64 = 64 << 20;
const UNSTATED_BYTES: u64 = 256 << 20;
/// This share is left to the kernel, its cache of files, and whatever else runs there.
const SPARED_SHARE: u64 = 8;
/// Servers get a sixteenth, up to this much, even where the others' `memory` adds up to everything.
/// Those are limits, which a job need not reach, and without any room it could not take a step.
const LEAST_BYTES: u64 = 256 << 20;

/// The containers that run beside servers, on a node or a machine.
#[derive(Clone, Default)]
pub struct Neighbours {
    /// The sum of their `memory`, and what is left to those that give none.
    stated: u64,
    unstated: u64,
    /// The `memory` and the size of each group that has not started yet.
    waiting: Vec<(u64, u64)>,
}

impl Neighbours {
    /// The part of `size` that is left for servers.
    pub fn leave(&self, size: u64) -> u64 {
        // Servers cannot give memory back for a group that starts later, as one that evaluates does.
        // Such a group usually takes the place of those that run now.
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
    /// The bytes of a node, if it has a size.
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

    /// Those of the whole job with its master, and those on each node.
    pub fn neighbours(&self) -> (Neighbours, BTreeMap<usize, Neighbours>) {
        let mut all = Neighbours { unstated: MASTER_BYTES, ..Neighbours::default() };
        let mut by_node = BTreeMap::<usize, Neighbours>::new();
        for group in self.groups.iter().filter(|group| !group.is_servers()) {
            let memory = group.spec.needs.resources.memory;
            all.waiting.extend((!group.started).then_some((memory, group.size.into())));
            for instance in group.instances.iter().filter(|it| !it.is_done()) {
                // One that is between two launches will most likely come back where it was.
                let last = instance.last.as_ref().map(|last| last.node);
                let node = instance.life().map(|life| life.node).or(last);
                node.into_iter().for_each(|node| by_node.entry(node).or_default().add(memory));
                if node.is_some() || memory == 0 {
                    all.add(memory);
                }
            }
        }
        // The only node of a local job has all its containers, sooner or later.
        if !self.are_nodes_fluid && self.nodes.places().nth(1).is_none() {
            by_node.insert(0, all.clone());
        }
        (all, by_node)
    }
}
