//! The versions of its optimizers that a job's servers must have.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{ActivePlugin, Layout, VersionId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub id: VersionId,
    pub plugin: ActivePlugin,
    /// `None` until servers have loaded the version. A later server cannot work the layout out,
    /// because the versions whose slots were carried over may be gone.
    pub layout: Option<Layout>,
}

/// One optimizer's versions: the last that has passed probation, at most one more fallback, and the
/// one that runs. All but the first are on probation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OptimizerVersions {
    pub stack: Vec<Version>,
    /// The number of the switch that made this stack, and the step at which the stack took effect.
    pub switch: u64,
    pub since: u64,
    /// Whether the running version's probation ends, on each server where it has not faulted.
    pub passes: bool,
}

impl OptimizerVersions {
    pub fn running(&self) -> &Version {
        &self.stack[self.stack.len() - 1]
    }
}

/// All optimizer versions that servers must have. A new or lagging server needs only the last plan.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OptimizerPlan {
    /// The plan's revision, which starts at 1 and grows with each change.
    pub revision: u64,
    #[serde(rename = "lines")]
    pub by_name: BTreeMap<String, OptimizerVersions>,
    /// An optimizer's name, and a new version that servers should load, try and create slots for.
    pub candidate: Option<(String, Version)>,
}

impl OptimizerPlan {
    /// A job's first plan, whose versions have the lowest ids.
    pub fn first(optimizers: &BTreeMap<String, ActivePlugin>) -> Self {
        let versions = |((name, plugin), id): ((&String, &ActivePlugin), u64)| {
            let first = Version { id: VersionId(id), plugin: plugin.clone(), layout: None };
            (
                name.clone(),
                OptimizerVersions { stack: vec![first], switch: 0, since: 0, passes: false },
            )
        };
        Self {
            revision: 1,
            by_name: optimizers.iter().zip(0..).map(versions).collect(),
            candidate: None,
        }
    }

    pub fn versions(&self) -> impl Iterator<Item = &Version> {
        let candidate = self.candidate.iter().map(|(_, version)| version);
        self.by_name.values().flat_map(|versions| &versions.stack).chain(candidate)
    }
}
