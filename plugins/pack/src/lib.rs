//! Chooses the node that the container leaves fullest, so that others stay free for large ones.

use sateen_sdk::{Capacity, Params, Placement, Request, Verdict};

struct Pack;

impl Placement for Pack {
    fn new(_: &mut Params) -> Self {
        Self
    }

    fn place(&self, request: &Request) -> Vec<Verdict> {
        let (cpus, memory) = (request.cpus(), request.memory() as f64);
        let nodes = request.node_cpus().into_iter().zip(request.node_memory());
        nodes.map(|node| Verdict::Score(used(node.0, cpus) + used(node.1, memory))).collect()
    }
}

/// From 0 to 1.
fn used(Capacity { total, free }: Capacity, asked: f64) -> f64 {
    if total.is_normal() { 1.0 - (free - asked) / total } else { 0.0 }
}

sateen_sdk::export_placement!(Pack);
