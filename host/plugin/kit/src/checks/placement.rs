//! Places a scenario's containers one after another, as a master would.

use std::sync::Arc;

use sateen_model::Resources;
use sateen_model::placement::{Candidate, Ranking, Request};
use sateen_sandbox::{PlacementPlugin, Settings};

use super::{Check, Scenario};

const PENDING: &str = "pending";

pub(super) fn check(
    plugin: &PlacementPlugin,
    params: &Settings,
    scenario: &Scenario,
) -> Vec<Check> {
    let mut policy = match plugin.configure(params) {
        Ok(policy) => policy,
        Err(error) => return vec![Check::new("configure", Err(error.to_string()))],
    };
    let mut nodes = Vec::from_iter(
        scenario
            .nodes
            .iter()
            .map(|node| Candidate { node: node.node().into(), ..Candidate::default() }),
    );
    let mut checks = Vec::new();
    for (id, container) in scenario.containers() {
        let asks = container.asks();
        let fitting = Vec::from_iter((0..nodes.len()).filter(|&place| fits(&nodes[place], asks)));
        let candidates = fitting.iter().map(|&place| nodes[place].clone()).collect();
        let request =
            Request { container: id.clone(), asks, waited: container.waited(), nodes: candidates };
        let ranked = if fitting.is_empty() {
            Ok(Ranking { verdicts: Vec::new(), ask_again: None })
        } else {
            policy.place(request)
        };
        let ranking = match ranked {
            Ok(ranking) => ranking,
            Err(fault) => {
                checks.push(Check::new(id, Err(fault.to_string())));
                break;
            }
        };
        let best = ranking.best().map(|at| fitting[at]);
        let verdicts = fitting.iter().zip(&ranking.verdicts);
        let chosen = best.map_or(PENDING.into(), |place| nodes[place].node.name.clone());
        let reasons = Vec::from_iter(verdicts.map(|(place, verdict)| match verdict {
            Ok(score) => format!("{} scores {:.3}", nodes[*place].node.name, score + 0.0),
            Err(reason) => format!("{} is refused: {reason}", nodes[*place].node.name),
        }));
        let reasons =
            if reasons.is_empty() { "no node has room".into() } else { reasons.join("; ") };
        if let Some(place) = best {
            let Candidate { node, used, occupants, node_peers, .. } = &mut nodes[place];
            used.millicpus = used.millicpus.saturating_add(asks.millicpus);
            used.memory = used.memory.saturating_add(asks.memory);
            Arc::make_mut(occupants).push(id.clone());
            *node_peers += 1;
            let rack = node.rack.clone();
            nodes.iter_mut().filter(|it| it.node.rack == rack).for_each(|it| it.rack_peers += 1);
        }
        checks.push(Check::new(
            id,
            match &container.expect {
                Some(expected) if *expected != chosen => {
                    Err(format!("{chosen}, not {expected} ({reasons})"))
                }
                _ => Ok(format!("{chosen} ({reasons})")),
            },
        ));
    }
    checks
}

fn fits(Candidate { node, used, .. }: &Candidate, asks: Resources) -> bool {
    let fits = |has: Option<u64>, used: u64, asked| has.is_none_or(|has| has - used >= asked);
    fits(node.millicpus, used.millicpus, asks.millicpus)
        && fits(node.memory, used.memory, asks.memory)
}
