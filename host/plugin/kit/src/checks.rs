//! `sateen plugin test`: runs a component in the real sandbox, with no job.

mod handler;
mod optimizer;
mod placement;
mod scenario;

use std::path::Path;

use sateen_model::Error;
use sateen_sandbox::{Loaded, Settings};

use scenario::Scenario;

/// A check's result: what was observed, or else what is wrong.
type Outcome = Result<String, String>;

pub struct Check {
    pub name: String,
    pub outcome: Outcome,
}

impl Check {
    fn new(name: impl ToString, outcome: Outcome) -> Self {
        Self { name: name.to_string(), outcome }
    }
}

/// Checks a plugin. A policy or a handler runs on `scenario`, or on a small built-in one.
pub fn check(
    plugin: &Loaded,
    params: &Settings,
    scenario: Option<&Path>,
) -> Result<Vec<Check>, Error> {
    if matches!(plugin, Loaded::Optimizer(_)) && scenario.is_some() {
        return Err(Error::BadInput("a scenario is for a policy or a handler".into()));
    }
    let scenario = scenario.map_or_else(|| Scenario::parse(scenario::BUILT_IN), Scenario::read);
    let scenario = &scenario.map_err(Error::BadInput)?;
    let (mut checks, setting) = match plugin {
        Loaded::Optimizer(plugin) => (optimizer::check(plugin, params), "a small batch"),
        Loaded::Placement(plugin) => {
            (twice(scenario, |it| placement::check(plugin, params, it)), "a node without limits")
        }
        Loaded::Handler(plugin) => {
            (twice(scenario, |it| handler::check(plugin, params, it)), "its first event")
        }
    };
    let outcome = match plugin.try_out(params, handler::view(scenario)) {
        Ok(()) => Ok(format!("it takes {setting}, with which `sateen swap` tries it")),
        Err(error) => Err(format!("with {setting}, {error}")),
    };
    checks.push(Check::new("swap", outcome));
    Ok(checks)
}

/// Runs the checks, then checks that a second instance does the same, as under a new master.
fn twice(scenario: &Scenario, run: impl Fn(&Scenario) -> Vec<Check>) -> Vec<Check> {
    let mut checks = run(scenario);
    if checks.iter().all(|check| check.outcome.is_ok()) {
        let is_same =
            run(scenario).iter().map(|it| &it.outcome).eq(checks.iter().map(|it| &it.outcome));
        let outcome = is_same.then(|| "a second instance does the same".into());
        checks.push(Check::new(
            "determinism",
            outcome.ok_or("a second instance does otherwise".into()),
        ));
    }
    checks
}
