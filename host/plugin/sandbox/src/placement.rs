//! The typed handle on a placement policy.

use std::collections::BTreeSet;
use std::time::Duration;

use sateen_model::placement::{Candidate, Ranking, Request};
use sateen_model::{ContainerId, Role};
use wasmtime::component::{ComponentType, Lift, LinkerInstance, Lower, Resource};

use crate::fault::Violation;
use crate::guest::{Host, one_line};
use crate::linked::{Kind, Linked, Methods, Renewing, millis};
use crate::{ConfigureError, Fault, Settings};

/// The limit on a refusal's reason, since one is shown for each node of each pending container.
const MAX_REASON_BYTES: usize = 200;

#[derive(ComponentType, Lower)]
#[component(record)]
struct Capacity {
    total: f64,
    free: f64,
}

#[derive(ComponentType, Lower)]
#[component(record)]
struct Container {
    group: String,
    instance: u32,
}

#[derive(ComponentType, Lift)]
#[component(variant)]
enum Verdict {
    #[component(name = "score")]
    Score(f64),
    #[component(name = "refuse")]
    Refuse(String),
}

#[derive(Default)]
pub(crate) struct View {
    request: Request,
    ask_again: Option<Duration>,
}

impl View {
    fn each<T>(&self, get: impl Fn(&Candidate) -> T) -> Vec<T> {
        self.request.nodes.iter().map(get).collect()
    }
}

fn container(id: &ContainerId) -> Container {
    Container { group: id.group.clone(), instance: id.instance }
}

fn capacity(total: Option<u64>, used: u64, unit: f64) -> Capacity {
    let total = total.map_or(f64::INFINITY, |total| total as f64);
    Capacity { total: total / unit, free: (total - used as f64) / unit }
}

impl Kind for View {
    const ROLE: Role = Role::Placement;
    const CALL: &str = "place";

    fn link(imports: &mut LinkerInstance<'_, Host<Self>>) -> wasmtime::Result<()> {
        let mut request = Methods::of(imports, "request")?;
        request.getter("container", |view| container(&view.request.container))?;
        request.getter("cpus", |view| view.request.asks.cpus())?;
        request.getter("memory", |view| view.request.asks.memory)?;
        request.getter("waited", |view| millis(view.request.waited))?;
        request.getter("node-count", |view| view.request.nodes.len() as u32)?;
        request.getter("node-names", |view| view.each(|it| it.node.name.clone()))?;
        request.getter("node-racks", |view| view.each(|it| it.node.rack.clone()))?;
        request.getter("node-cpus", |view| {
            view.each(|it| capacity(it.node.millicpus, it.used.millicpus, 1e3))
        })?;
        request.getter("node-memory", |view| {
            view.each(|it| capacity(it.node.memory, it.used.memory, 1.0))
        })?;
        request.getter("node-peers", |view| view.each(|it| it.node_peers))?;
        request.getter("rack-peers", |view| view.each(|it| it.rack_peers))?;
        request.define("node-labels", |view, (_, key): (Resource<Self>, String)| {
            Ok((view.each(|it| it.node.labels.get(&key).cloned()),))
        })?;
        request.define("is-named", |view, (_, names): (Resource<Self>, Vec<String>)| {
            let names = BTreeSet::from_iter(names);
            Ok((view.each(|it| names.contains(&it.node.name)),))
        })?;
        request.define("is-in-racks", |view, (_, racks): (Resource<Self>, Vec<String>)| {
            let racks = BTreeSet::from_iter(racks);
            Ok((view.each(|it| racks.contains(&it.node.rack)),))
        })?;
        request.define(
            "has-label",
            |view, (_, key, value): (Resource<Self>, String, String)| {
                Ok((view.each(|it| it.node.labels.get(&key) == Some(&value)),))
            },
        )?;
        request.define("occupants", |view, (_, node): (Resource<Self>, u32)| {
            let nodes = &view.request.nodes;
            let unknown = || Violation(format!("named node {node}, but has only {}", nodes.len()));
            let occupants = &nodes.get(node as usize).ok_or_else(unknown)?.occupants;
            Ok((occupants.iter().map(container).collect::<Vec<_>>(),))
        })?;
        request.define("ask-again", |view, (_, after): (Resource<Self>, u64)| {
            view.ask_again = Some(Duration::from_millis(after));
            Ok(())
        })
    }
}

pub struct PlacementPlugin(pub(crate) Linked<View>);

impl PlacementPlugin {
    /// Parameters that are not given take their defaults.
    pub fn configure(&self, given: &Settings) -> Result<Policy, ConfigureError> {
        Renewing::new(self.0.clone(), given).map(Policy)
    }
}

/// A configured placement plugin. It can be called again after a fault.
pub struct Policy(Renewing<View, (Resource<View>,), (Vec<Verdict>,)>);

impl Policy {
    pub fn place(&mut self, request: Request) -> Result<Ranking, Fault> {
        let view = View { request, ask_again: None };
        self.0.call(view, (Resource::new_borrow(0),), |view, (verdicts,)| {
            let (given, nodes) = (verdicts.len(), view.request.nodes.len());
            if given != nodes {
                return Err(
                    Violation(format!("returned {given} verdicts for {nodes} nodes")).into()
                );
            }
            let verdicts = verdicts.into_iter().map(check).collect::<Result<_, _>>()?;
            Ok(Ranking { verdicts, ask_again: view.ask_again })
        })
    }
}

fn check(verdict: Verdict) -> Result<Result<f64, String>, Violation> {
    match verdict {
        Verdict::Score(score) if score.is_finite() => Ok(Ok(score)),
        Verdict::Score(score) => Err(Violation(format!("returned a score of {score}"))),
        Verdict::Refuse(reason) => {
            Ok(Err(one_line(&reason[..reason.floor_char_boundary(MAX_REASON_BYTES)])))
        }
    }
}
