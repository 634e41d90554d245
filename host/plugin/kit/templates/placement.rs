//! Prefers the node with the fewest peers. `cargo doc -p sateen-sdk --open` shows what else a
//! policy can see.

use sateen_sdk::{Params, Placement, Request, Verdict};

struct Plugin {
    avoid: Vec<String>,
}

impl Placement for Plugin {
    /// Reading a parameter declares it, with its help.
    fn new(params: &mut Params) -> Self {
        Self { avoid: params.texts("avoid", "Nodes that get no container") }
    }

    /// A verdict for each node that has room. The highest score wins.
    fn place(&self, request: &Request) -> Vec<Verdict> {
        let nodes = request.is_named(&self.avoid).into_iter().zip(request.node_peers());
        let verdict = |(is_avoided, peers)| match is_avoided {
            true => Verdict::Refuse("it is to be avoided".into()),
            false => Verdict::Score(-f64::from(peers)),
        };
        nodes.map(verdict).collect()
    }
}

sateen_sdk::export_placement!(Plugin);
