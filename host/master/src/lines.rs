//! Decides which versions of each optimizer the servers must have. It does no I/O.

use std::collections::BTreeMap;

use sateen_model::VersionId;
use sateen_spec::{ActivePlugin, StoredJob};
use serde::{Deserialize, Serialize};

use crate::planner::Ticket;

/// Long enough for a plugin to meet real gradients, and short enough to keep two sets of slots.
pub(crate) const PROBATION_STEPS: u64 = 100;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Version {
    pub(crate) id: VersionId,
    pub(crate) plugin: ActivePlugin,
}

/// One optimizer's versions: the last that has proved itself, at most one more, and the one that
/// runs. All but the first are on probation.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Line {
    stack: Vec<Version>,
    /// The step with which the last began.
    since: u64,
}

/// What all servers must do at one step. It is stored before any is told.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Switch {
    pub(crate) number: u64,
    pub(crate) name: String,
    pub(crate) stack: Vec<Version>,
    pub(crate) cause: Cause,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Cause {
    /// With what to tell of its slots.
    Swap(Ticket, String),
    /// With the fault.
    Rollback(String),
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Lines {
    lines: BTreeMap<String, Line>,
    pub(crate) switch: Option<Switch>,
}

impl Lines {
    pub(crate) fn first(stored: &StoredJob) -> Self {
        let line = |(name, plugin): (&String, &ActivePlugin)| {
            let first = Version { id: stored.job.first_version(name), plugin: plugin.clone() };
            (name.clone(), Line { stack: vec![first], since: 0 })
        };
        Self { lines: stored.plugins.optimizers.iter().map(line).collect(), switch: None }
    }

    pub(crate) fn running(&self, name: &str) -> &Version {
        let stack = &self.lines[name].stack;
        &stack[stack.len() - 1]
    }

    pub(crate) fn versions(&self) -> impl Iterator<Item = &Version> {
        let next = self.switch.iter().flat_map(|switch| &switch.stack);
        self.lines.values().flat_map(|line| &line.stack).chain(next)
    }

    /// The optimizers on probation, each with the step at which that ends.
    pub(crate) fn probations(&self) -> impl Iterator<Item = (&str, u64)> {
        let lines = self.lines.iter().filter(|(_, line)| line.stack.len() > 1);
        lines.map(|(name, line)| (name.as_str(), line.since.saturating_add(PROBATION_STEPS)))
    }

    pub(crate) fn could_roll_back(&self) -> bool {
        self.switch.is_none() && self.probations().next().is_some()
    }

    pub(crate) fn swap(&mut self, number: u64, name: &str, new: Version, cause: Cause) {
        let mut stack = self.lines[name].stack.clone();
        stack.drain(1..(stack.len() - 1).max(1));
        stack.push(new);
        self.switch = Some(Switch { number, name: name.into(), stack, cause });
    }

    /// Begins to roll back one optimizer whose running version has faulted, if there is any.
    pub(crate) fn roll_back(&mut self, number: u64, faults: &BTreeMap<VersionId, String>) {
        self.switch = self.lines.iter().find_map(|(name, line)| {
            let (running, rest) = line.stack.split_last().filter(|(_, rest)| !rest.is_empty())?;
            let cause = Cause::Rollback(faults.get(&running.id)?.clone());
            Some(Switch { number, name: name.clone(), stack: rest.to_vec(), cause })
        });
    }

    /// All servers have switched at `step`.
    pub(crate) fn switched(&mut self, step: u64) {
        if let Some(Switch { name, stack, .. }) = self.switch.take() {
            self.lines.insert(name, Line { stack, since: step });
        }
    }

    /// No server has seen the running version fault, and none will fall back from it.
    pub(crate) fn passed(&mut self, name: &str) {
        if let Some(Line { stack, .. }) = self.lines.get_mut(name) {
            stack.drain(..stack.len() - 1);
        }
    }
}
