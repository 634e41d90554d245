//! Takes all servers from one version of an optimizer to another, and watches over its probation.
//!
//! One change is under way at a time. Each stage revises the plan, and ends when every server that
//! holds a shard follows that revision.

use std::collections::BTreeMap;

use sateen_model::{
    ActivePlugin, OptimizerPlan, OptimizerVersions, Report, Slot, Switch, Version, VersionId,
};
use serde::{Deserialize, Serialize};

use crate::Outcome;

/// Probation is long enough to meet real gradients, and short enough to afford two sets of slots.
pub const PROBATION_STEPS: u64 = 100;
/// The base of the ids of swapped-in versions. The versions that a job begins with have lower ids.
const FIRST_SWAPPED: u64 = 1 << 32;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Swaps {
    pub(crate) plan: OptimizerPlan,
    /// The change under way: the optimizer's name, and the stage reached.
    change: Option<(String, Stage)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Stage {
    /// The servers load the candidate version, for the swap with this ticket.
    Trying(u64),
    /// The roster picks the step from which this stack runs.
    Switching {
        number: u64,
        stack: Vec<Version>,
        cause: Cause,
    },
    /// Servers that no step has told of the switch apply it, and all drop the unneeded versions.
    Spreading(Cause),
    Passing,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
enum Cause {
    /// A swap, with its ticket and the slots before and after.
    Swap(u64, [Vec<Slot>; 2]),
    /// A rollback, with the plugin that faulted and its fault.
    Rollback(ActivePlugin, String),
}

impl Swaps {
    pub(crate) fn new(plan: OptimizerPlan) -> Self {
        Self { plan, change: None }
    }

    fn revise(&mut self) -> u64 {
        self.plan.revision += 1;
        self.plan.revision
    }

    fn versions(&mut self, name: &str) -> &mut OptimizerVersions {
        self.plan.by_name.get_mut(name).expect("a change is of a known optimizer")
    }

    pub(crate) fn is_followed_by(&self, report: Option<&Report>) -> bool {
        report.is_some_and(|Report { server_state, .. }| {
            server_state.revision == self.plan.revision
                && !matches!(server_state.candidate, Some(Err(_)))
        })
    }

    pub(crate) fn is_steady(&self, reports: &[Option<&Report>]) -> bool {
        let is_followed = reports.iter().all(|&report| self.is_followed_by(report));
        self.change.is_none() && is_followed && self.faulted(reports).is_none()
    }

    pub(crate) fn offer(&mut self, ticket: u64, name: &str, plugin: ActivePlugin) -> bool {
        let is_free = self.change.is_none() && self.plan.by_name.contains_key(name);
        if is_free {
            let id = VersionId(FIRST_SWAPPED + self.revise());
            self.plan.candidate = Some((name.into(), Version { id, plugin, layout: None }));
            self.change = Some((name.into(), Stage::Trying(ticket)));
        }
        is_free
    }

    /// Drops a candidate that is only being tried.
    pub(crate) fn withdraw(&mut self) {
        if self.change.take_if(|(_, stage)| matches!(stage, Stage::Trying(_))).is_some() {
            self.plan.candidate = None;
            self.revise();
        }
    }

    /// Notes that the job has rewound to `step`, so that no version begins later than that.
    pub(crate) fn rewind(&mut self, step: u64) {
        self.plan
            .by_name
            .values_mut()
            .for_each(|versions| versions.since = versions.since.min(step));
    }

    pub(crate) fn has_ticket(&self, ticket: u64) -> bool {
        matches!(
            self.change,
            Some((_, Stage::Switching { cause: Cause::Swap(own, _), .. } | Stage::Spreading(Cause::Swap(own, _))))
                if own == ticket
        )
    }

    pub(crate) fn switch(&self) -> Option<Switch> {
        let Some((name, Stage::Switching { number, stack, .. })) = &self.change else {
            return None;
        };
        let stack = stack.iter().map(|version| version.id).collect();
        Some(Switch { number: *number, optimizer: name.clone(), stack })
    }

    pub(crate) fn switched(&mut self, switch: u64, since: u64) {
        let is_due = |(_, it): &mut (_, _)| matches!(it, Stage::Switching { number, .. } if *number == switch);
        if let Some((name, Stage::Switching { stack, cause, .. })) = self.change.take_if(is_due) {
            *self.versions(&name) = OptimizerVersions { stack, switch, since, passes: false };
            (self.plan.candidate, self.change) = (None, Some((name, Stage::Spreading(cause))));
            self.revise();
        }
    }

    /// An optimizer whose running version has faulted on probation, with the fault.
    fn faulted(&self, reports: &[Option<&Report>]) -> Option<(String, String)> {
        let faults =
            BTreeMap::from_iter(reports.iter().flatten().flat_map(|it| &it.server_state.faults));
        let mut all = self.plan.by_name.iter().filter(|(_, versions)| versions.stack.len() > 1);
        all.find_map(|(name, versions)| {
            Some((name.clone(), (*faults.get(&versions.running().id)?).clone()))
        })
    }

    /// Advances the change under way. `reports` has an entry for each server that holds a shard.
    pub(crate) fn plan(&mut self, reports: &[Option<&Report>], outcomes: &mut Vec<Outcome>) {
        let has_plan = |it: &Option<&Report>| {
            it.is_some_and(|it| it.server_state.revision == self.plan.revision)
        };
        if !reports.iter().all(has_plan) {
            return;
        }
        let faulted = self.faulted(reports);
        match (self.change.take(), faulted) {
            (change @ Some((_, Stage::Switching { .. })), _) => self.change = change,
            (Some((name, Stage::Spreading(cause))), _) => {
                let step = self.versions(&name).since;
                outcomes.push(match cause {
                    Cause::Swap(ticket, slots) => Outcome::Swapped { ticket, name, step, slots },
                    Cause::Rollback(from, reason) => {
                        Outcome::RolledBack { name, from, step, reason }
                    }
                });
                self.plan(reports, outcomes);
            }
            (change, Some((name, fault))) => {
                // A candidate would build on slots that the rollback is about to drop.
                if let Some((_, Stage::Trying(ticket))) = change {
                    outcomes.push(Outcome::NotSwapped { ticket, reason: None });
                }
                self.plan.candidate = None;
                self.plan.by_name.values_mut().for_each(|versions| versions.passes = false);
                let mut stack = self.versions(&name).stack.clone();
                let cause = Cause::Rollback(stack.remove(stack.len() - 1).plugin, fault);
                self.change =
                    Some((name, Stage::Switching { number: self.revise(), stack, cause }));
            }
            (Some((name, Stage::Trying(ticket))), None) => {
                if let Err(reason) = self.accept(&name, ticket, reports) {
                    self.revise();
                    outcomes.push(Outcome::NotSwapped { ticket, reason: Some(reason) });
                }
            }
            (Some((name, Stage::Passing)), None) => {
                let (switch, versions) = (self.revise(), self.versions(&name));
                versions.stack.drain(..versions.stack.len() - 1);
                (versions.switch, versions.passes) = (switch, false);
                outcomes.push(Outcome::Passed(name));
            }
            (None, None) => self.pass(reports.iter().flatten().filter_map(|it| it.step).max()),
        }
    }

    /// Begins to switch to the candidate, if it has loaded alike on all servers.
    fn accept(
        &mut self,
        name: &str,
        ticket: u64,
        reports: &[Option<&Report>],
    ) -> Result<(), String> {
        let (_, mut version) = self.plan.candidate.take().ok_or("there is no candidate")?;
        let mut slots = <[Vec<Slot>; 2]>::default();
        for loaded in reports.iter().flatten().filter_map(|it| it.server_state.candidate.clone()) {
            let (old, layout) = loaded?;
            if *version.layout.get_or_insert_with(|| layout.clone()) != layout {
                return Err("it declares different slots on different servers".into());
            }
            slots = [old, layout.slots];
        }
        let cause = Cause::Swap(ticket, slots);
        let mut stack = self.versions(name).stack.clone();
        stack.drain(1..(stack.len() - 1).max(1));
        stack.push(version.clone());
        // No new revision is needed: each server at this revision has computed the same layout.
        let number = self.plan.revision;
        self.plan.candidate = Some((name.into(), version));
        self.change = Some((name.into(), Stage::Switching { number, stack, cause }));
        Ok(())
    }

    fn pass(&mut self, step: Option<u64>) {
        let is_due = |versions: &OptimizerVersions| {
            versions.stack.len() > 1 && step >= Some(versions.since.saturating_add(PROBATION_STEPS))
        };
        if let Some((name, versions)) =
            self.plan.by_name.iter_mut().find(|(_, versions)| is_due(versions))
        {
            (versions.passes, self.change) = (true, Some((name.clone(), Stage::Passing)));
            self.revise();
        }
    }
}
