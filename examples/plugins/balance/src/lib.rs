//! Chooses the node that is left with the largest share of its scarcer resource.

use sateen_sdk::{Capacity, Params, Placement, Request, Verdict};

struct Balance {
    headroom: f64,
}

impl Placement for Balance {
    fn new(params: &mut Params) -> Self {
        Self { headroom: params.number("headroom", 0.0, 0.0..1.0, "Share of a node to keep free") }
    }

    fn place(&self, request: &Request) -> Vec<Verdict> {
        let left = |of: Capacity, asked: f64| match of.total.is_finite() {
            true => (of.free - asked) / of.total,
            false => 1.0,
        };
        let verdict = |(cpus, memory)| match left(cpus, request.cpus())
            .min(left(memory, request.memory() as f64))
        {
            share if share < self.headroom => Verdict::Refuse("it would be too full".into()),
            share => Verdict::Score(share),
        };
        request.node_cpus().into_iter().zip(request.node_memory()).map(verdict).collect()
    }
}

sateen_sdk::export_placement!(Balance);
