//! Decides when a checkpoint is worth saving, and remembers those of this run.

use std::path::PathBuf;

use sateen_model::{Mode, Position, Review};
use sateen_spec::StoredJob;
use serde::{Deserialize, Serialize};

/// A job goes back no further than this many of its run's checkpoints.
const REMEMBERED: usize = 64;

/// Why a checkpoint is saved.
#[derive(Clone, Copy, PartialEq)]
pub enum Occasion {
    Request,
    Period,
    /// The run has been stopped, has failed, or is about to meet a fault again.
    BreakOff,
    Completion,
}

/// Whether `run` has changed its model, which now has so many `updates` at `position`. Saving an
/// unchanged one would hide the last useful checkpoint.
pub fn has_trained(run: &StoredJob, position: &Position, updates: u64) -> bool {
    run.start.is_before(position.step, &position.trainers)
        || (position.step, position.amendments, updates)
            != (run.start.step, run.start.amendments, run.start_updates)
}

/// Without any, only readers write to the model, by warm starts of which the roster hears nothing.
pub fn has_trainers(run: &StoredJob) -> bool {
    run.job.groups.iter().any(|group| group.trainer)
}

/// Whether the roster's `review` already shows that `run` has nothing worth saving.
pub fn is_unchanged(run: &StoredJob, review: &Review) -> bool {
    match run.job.mode {
        _ if !has_trainers(run) => false,
        Mode::Sync => (review.step, review.amendments) == (run.start.step, run.start.amendments),
        // Pushes apply before their step ends, but are not worth saving if that step was refused.
        _ => review.refusal.is_some() && !run.start.is_before(review.step, &review.trainers),
    }
}

/// The first multiple of `every` that a job at step `now` has not passed, and that is not `last`.
pub fn next_periodic_step(every: u64, now: u64, last: u64) -> u64 {
    now.saturating_add((now == last).into()).div_ceil(every).saturating_mul(every)
}

/// The checkpoints that this run has saved.
#[derive(Default, Serialize, Deserialize)]
pub struct SaveLog {
    #[serde(rename = "checkpoint")]
    pub last: Option<PathBuf>,
    /// The last one in the job's own folder.
    #[serde(rename = "own_checkpoint")]
    pub last_own: Option<PathBuf>,
    #[serde(default, rename = "saves")]
    pub count: u64,
    /// The latest checkpoints that the run has not removed, oldest first.
    #[serde(default, rename = "saved")]
    pub kept: Vec<PathBuf>,
}

impl SaveLog {
    pub fn add(&mut self, path: PathBuf, is_own: bool) {
        self.kept.drain(..self.kept.len().saturating_sub(REMEMBERED - 1));
        self.kept.push(path.clone());
        self.last_own = Some(path.clone()).filter(|_| is_own).or(self.last_own.take());
        self.last = Some(path);
    }

    pub fn newest_first(&self) -> Vec<PathBuf> {
        self.kept.iter().chain(&self.last_own).chain(&self.last).rev().cloned().collect()
    }

    /// The checkpoint that makes a save on this `occasion` needless, if it has the same contents.
    pub fn possible_twin(&self, occasion: Occasion) -> Option<PathBuf> {
        self.last.clone().filter(|_| self.last == self.last_own && occasion != Occasion::Request)
    }
}
