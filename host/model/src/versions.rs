//! The versions of its optimizers that a job's servers must have.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{ActivePlugin, Layout, VersionId};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Version {
    pub id: VersionId,
    pub plugin: ActivePlugin,
    /// `None` until servers have loaded it. A later server cannot work it out, because the versions
    /// whose slots it has carried over may be gone.
    pub layout: Option<Layout>,
}

/// One optimizer's versions: the last that has proved itself, at most one more, and the one that
/// runs. All but the first are on probation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct OptimizerVersions {
    pub stack: Vec<Version>,
    /// The number of the switch that made this stack, and the step with which it began.
    pub switch: u64,
    pub since: u64,
    /// Its probation ends on each server where it has not faulted.
    pub passes: bool,
}

impl OptimizerVersions {
    pub fn running(&self) -> &Version {
        &self.stack[self.stack.len() - 1]
    }
}

/// It says all that a server must have, so one that is new or has missed some needs only the last.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct OptimizerPlan {
    /// From 1. It grows with each change.
    pub revision: u64,
    #[serde(rename = "lines")]
    pub by_name: BTreeMap<String, OptimizerVersions>,
    /// To load, try and make the slots of, for the optimizer of this name.
    pub candidate: Option<(String, Version)>,
}

impl OptimizerPlan {
    /// The first versions have the lowest ids.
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
