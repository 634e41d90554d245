//! Logs what it is shown and chooses the last node, but first misbehaves for `until`, in the way
//! that `fault` names.

use std::hint::black_box;
use std::time::Duration;

use sateen_sdk::{Params, Placement, Request, Verdict, log};

struct Faulty {
    fault: String,
    until: Duration,
}

impl Placement for Faulty {
    fn new(params: &mut Params) -> Self {
        Self { fault: params.text("fault", "none", ""), until: params.duration("until", "1d", "") }
    }

    fn place(&self, request: &Request) -> Vec<Verdict> {
        let nodes = 0..request.node_count();
        let mut verdicts: Vec<_> = nodes.clone().map(|node| Verdict::Score(node as f64)).collect();
        match if request.waited() < self.until { self.fault.as_str() } else { "none" } {
            "loop" => while black_box(true) {},
            "trap" => panic!("giving up"),
            "unknown" => _ = request.occupants(nodes.end),
            "extra" => verdicts.push(Verdict::Score(1e9)),
            "nan" => verdicts[0] = Verdict::Score(f64::NAN),
            _ => {}
        }
        let occupants: Vec<_> = nodes.map(|node| request.occupants(node)).collect();
        let (container, names) = (request.container(), request.node_names());
        log(&format!("{container:?} fits {names:?} with {occupants:?}"));
        log(&format!("in {:?}, with {:?}", request.node_racks(), request.node_labels("gpu")));
        verdicts
    }
}

sateen_sdk::export_placement!(Faulty);
