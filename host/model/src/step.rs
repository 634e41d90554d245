//! The training modes, and how far a trainer or a job has come.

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
    /// The number of steps that the trainer has ended, those before a resume included.
    pub ended: u64,
    /// The parameters that the trainer pushed to in the last of those steps.
    pub pushed: Vec<ParameterId>,
    /// The tunings of those parameters, in sync mode.
    pub tunings: Tunings,
    /// The sequence numbers of that step's staged pushes that are not to count.
    pub withdrawn: Vec<u64>,
}

impl Progress {
    /// The progress of a trainer that has ended `ended` steps, with no push in the last.
    pub fn at(ended: u64) -> Self {
        Self { ended, ..Self::default() }
    }
}

/// How far a job has come.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Position {
    /// The number of steps that all trainers have ended.
    pub step: u64,
    /// The number of steps that each trainer has ended, in id order. Outside sync mode they differ.
    pub trainers: Vec<u64>,
    /// The cursor of each set of pieces, by name. Unfinished pieces are to be handed out again.
    pub pieces: BTreeMap<String, Cursor>,
    /// The step at which training on the present data began: 0, or that of the last warm start.
    #[serde(default)]
    pub first_step: u64,
    /// The trainers' notes about the model and its data, by name.
    #[serde(default)]
    pub notes: BTreeMap<String, String>,
    /// The number of [amendments](crate::Amendment) that the model has had.
    #[serde(default)]
    pub amendments: u64,
    /// For each name, the last parameter of that name that was dropped.
    #[serde(default)]
    pub dropped: BTreeMap<String, Dropped>,
}

/// A parameter that a trainer has removed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Dropped {
    /// The dropped parameter's generation.
    pub generation: u64,
    /// The job's step at the time of the drop.
    pub step: u64,
}

impl Position {
    /// Whether any trainer has ended a step since this position, given the job's `step` and those
    /// of its `trainers`. Outside sync mode, a resumed job's trainers can begin at different steps.
    pub fn is_before(&self, step: u64, trainers: &[u64]) -> bool {
        let starts = self.trainers.iter().chain(std::iter::repeat(&self.step));
        step > self.step || trainers.iter().zip(starts).any(|(ended, start)| ended > start)
    }
}
