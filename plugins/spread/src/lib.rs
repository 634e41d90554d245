//! Gives each container of the groups that share this policy a node, or a rack, of its own.

use std::time::Duration;

use sateen_sdk::{Params, Placement, Request, Verdict};

struct Spread {
    over_racks: bool,
    required: bool,
    relax_after: Duration,
}

impl Placement for Spread {
    fn new(params: &mut Params) -> Self {
        let over = params.text("over", "nodes", r#"What to keep apart on: "nodes" or "racks""#);
        if over != "nodes" && over != "racks" {
            params.refuse("over", r#"must be "nodes" or "racks""#);
        }
        Self {
            over_racks: over == "racks",
            required: params.flag("required", false, "Stay pending rather than share"),
            relax_after: params.duration("relax_after", "5s", "The wait before it may share"),
        }
    }

    fn place(&self, request: &Request) -> Vec<Verdict> {
        let relaxed = !self.required && request.has_waited(self.relax_after);
        let verdict = |(on_node, in_rack): (u32, u32)| {
            let (first, second) =
                if self.over_racks { (in_rack, on_node) } else { (on_node, in_rack) };
            match first {
                1.. if !relaxed && self.over_racks => Verdict::Refuse("its rack has a peer".into()),
                1.. if !relaxed => Verdict::Refuse("it has a peer".into()),
                // The second count only breaks ties.
                _ => Verdict::Score(1.0 / f64::from(second + 2) - f64::from(first)),
            }
        };
        request.node_peers().into_iter().zip(request.rack_peers()).map(verdict).collect()
    }
}

sateen_sdk::export_placement!(Spread);
