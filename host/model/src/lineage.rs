//! A checkpoint's ancestry, which decides the checkpoints that a run may remove or go back to.

use serde::{Deserialize, Serialize};

/// The most runs in a lineage. Older ones are forgotten, so their checkpoints are never removed.
const MAX_RUNS: usize = 1024;

/// The history that has led to a checkpoint: each run, oldest first, up to the save from which the
/// next one went on. It is part of the checkpoint format.
///
/// It is empty for a checkpoint that does not say which run saved it, and no run continues that.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Lineage(Vec<Save>);

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
struct Save {
    /// The run's random id.
    run: u64,
    /// Counts that run's saves, from 1.
    number: u64,
}

impl Lineage {
    /// The lineage of a new run, which resumes from this one and has not saved yet.
    #[must_use]
    pub fn continued_by(&self, run: u64) -> Self {
        let earlier = &self.0[self.0.len().saturating_sub(MAX_RUNS - 1)..];
        Self([earlier, &[Save { run, number: 0 }]].concat())
    }

    /// The id of the last run.
    pub fn run(&self) -> Option<u64> {
        self.0.last().map(|last| last.run)
    }

    /// The lineage of the last run's save with this number.
    #[must_use]
    pub fn at(&self, number: u64) -> Self {
        let mut saves = self.0.clone();
        saves.last_mut().into_iter().for_each(|last| last.number = number);
        Self(saves)
    }

    /// Whether `other` is this save or one of its ancestors. A save that an earlier run made after
    /// the resumed checkpoint is no ancestor.
    pub fn continues(&self, other: &Self) -> bool {
        let has =
            |save: &Save| self.0.iter().any(|it| it.run == save.run && it.number >= save.number);
        other.0.last().is_some_and(has)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_run_continues_only_the_saves_on_its_own_way() {
        let (first, stranger) =
            (Lineage::default().continued_by(1), Lineage::default().continued_by(2));
        let resumed = first.at(5).continued_by(3);
        let continued = [first.at(4), first.at(5), resumed.at(1), resumed.at(2)];
        assert!(continued.iter().all(|it| resumed.at(2).continues(it)));
        let others = [first.at(6), stranger.at(1), resumed.at(3), Lineage::default()];
        assert!(!others.iter().any(|it| resumed.at(2).continues(it)));
    }
}
