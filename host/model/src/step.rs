//! How trainers keep pace with each other.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{Cursor, ParameterId, Tunings};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// A step's mean gradient is applied once every trainer has ended the step.
    Sync,
    /// A push is applied on arrival.
    Async,
    /// Async, but no trainer runs more than `staleness` steps ahead of the slowest.
    Bounded { staleness: u64 },
}

/// How far a trainer has come.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Progress {
    /// The steps that it has ended, those before a resume included.
    pub ended: u64,
    /// The parameters that it pushed to in the last of them.
    pub pushed: Vec<ParameterId>,
    /// Of those parameters, in sync mode.
    pub tunings: Tunings,
}

impl Progress {
    /// Without any push.
    pub fn at(ended: u64) -> Self {
        Self { ended, ..Self::default() }
    }
}

/// How far a job has come.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// The steps that all trainers have ended.
    pub step: u64,
    /// The steps that each has ended, in their order. Outside sync mode they differ.
    pub trainers: Vec<u64>,
    /// By name. A piece that is not finished is among those to hand out again.
    pub pieces: BTreeMap<String, Cursor>,
    /// The step at which the present data began: 0, or that of the last warm start.
    #[serde(default)]
    pub first_step: u64,
    /// What the trainers have written down about the model and its data, by name.
    #[serde(default)]
    pub notes: BTreeMap<String, String>,
    /// The [amendments](crate::Amendment) that the model has had.
    #[serde(default)]
    pub amendments: u64,
    /// The last time that each name was dropped.
    #[serde(default)]
    pub dropped: BTreeMap<String, Dropped>,
}

/// A parameter that a trainer has removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dropped {
    /// The parameter's own.
    pub generation: u64,
    /// The job's.
    pub step: u64,
}

impl Position {
    /// Whether a trainer has ended a step since, if the job is at `step` and its `trainers` at theirs.
    /// Outside sync mode, the trainers of a resumed job can begin at different steps.
    pub fn is_before(&self, step: u64, trainers: &[u64]) -> bool {
        let starts = self.trainers.iter().chain(std::iter::repeat(&self.step));
        step > self.step || trainers.iter().zip(starts).any(|(ended, start)| ended > start)
    }
}
