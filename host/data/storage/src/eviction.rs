//! The step in which each row was last updated, and the order of eviction.
//!
//! Rows are evicted by step and then by the id's hash. So the order depends only on the rows, and
//! is the same on every replica of a shard and after a restore.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use sateen_model::{Precision, mix};
use sateen_rows::{ABSENT, Column, Index, Row};

/// The rows that were updated in one step.
#[derive(Default)]
struct Cohort {
    /// The rows' ids. Some may be stale, but the list is tidied before half of them are.
    ids: Vec<u64>,
    live: usize,
    /// Whether `ids` is sorted, with the next id to evict at the end.
    is_sorted: bool,
}

/// A cohort's cost beyond its ids.
const COHORT_BYTES: usize = 96;
/// About how many list entries a row comes to take as it is updated. An update of a stored row is
/// never refused, so that memory is counted as soon as the row is stored.
const LISTINGS: usize = 2;

pub(crate) struct LastUses {
    /// The step of each row's last update, as a `u64`.
    pub(crate) steps: Column,
    cohorts: BTreeMap<u64, Cohort>,
    /// The total capacity of the cohorts' lists of ids.
    listed: usize,
}

impl LastUses {
    pub(crate) fn new() -> Self {
        Self { steps: Column::new(2, Precision::Float32), cohorts: BTreeMap::new(), listed: 0 }
    }

    pub(crate) fn bytes(&self) -> usize {
        let lists = self.listed * size_of::<u64>() + self.cohorts.len() * COHORT_BYTES;
        self.steps.bytes() + lists.max(LISTINGS * self.steps.bytes())
    }

    /// As [`Column::next_growth`].
    pub(crate) fn next_growth(&self) -> usize {
        (1 + LISTINGS) * self.steps.next_growth()
    }

    /// As [`Column::growth`].
    pub(crate) fn growth(&self, from: usize, to: usize) -> usize {
        (1 + LISTINGS) * self.steps.growth(from, to)
    }

    /// The number of rows that were last updated before `step`.
    pub(crate) fn older_than(&self, step: u64) -> usize {
        self.cohorts.range(..step).map(|(_, cohort)| cohort.live).sum()
    }

    pub(crate) fn step_of(&self, row: Row) -> u64 {
        step_of(&self.steps, row)
    }

    /// Notes the steps of rows that are in no cohort.
    pub(crate) fn enter(&mut self, ids: &[u64], rows: &[Row], steps: &[u64]) {
        for (&row, &step) in rows.iter().zip(steps) {
            let (to, place) = self.steps.chunk_mut(row);
            to[place] = step;
        }
        let mut rest = ids;
        for same in steps.chunk_by(|a, b| a == b) {
            let (cohort, ids);
            (cohort, (ids, rest)) =
                (self.cohorts.entry(same[0]).or_default(), rest.split_at(same.len()));
            self.listed -= cohort.ids.capacity();
            cohort.ids.extend_from_slice(ids);
            self.listed += cohort.ids.capacity();
            (cohort.live, cohort.is_sorted) = (cohort.live + ids.len(), false);
        }
    }

    /// Takes a row out of its cohort. Returns the cohort's step if that is now due to be tidied.
    pub(crate) fn leave(&mut self, row: Row) -> Option<u64> {
        let step = self.step_of(row);
        let cohort = self.cohorts.get_mut(&step)?;
        cohort.live = cohort.live.saturating_sub(1);
        (cohort.live * 2 <= cohort.ids.len()).then_some(step)
    }

    /// Drops from the cohorts of `steps` the ids that have left them.
    pub(crate) fn tidy(&mut self, mut steps: Vec<u64>, index: &Index) {
        steps.sort_unstable();
        steps.dedup();
        let mut rows = Vec::new();
        for step in steps {
            let Some(cohort) = self.cohorts.get_mut(&step) else { continue };
            self.listed -= cohort.ids.capacity();
            if cohort.live == 0 {
                self.cohorts.remove(&step);
                continue;
            }
            index.find(&cohort.ids, &mut rows, |row| self.steps.prefetch(row));
            let mut stay =
                rows.iter().map(|&row| row != ABSENT && step_of(&self.steps, row) == step);
            cohort.ids.retain(|_| stay.next() == Some(true));
            if cohort.ids.len() > cohort.live {
                cohort.sort();
            }
            cohort.ids.shrink_to_fit();
            self.listed += cohort.ids.capacity();
        }
    }

    /// The ids to evict: all that were last updated before `step`, and at least the oldest
    /// `excess`. The caller must remove them next.
    pub(crate) fn victims(&mut self, step: u64, excess: usize, index: &Index) -> Vec<u64> {
        let (mut victims, mut rows) = (Vec::new(), Vec::new());
        for (&used, cohort) in &mut self.cohorts {
            let wanted = if used < step { usize::MAX } else { excess };
            if victims.len() >= wanted {
                break;
            }
            cohort.sort();
            while victims.len() < wanted && !cohort.ids.is_empty() {
                let start = cohort.ids.len().saturating_sub(wanted - victims.len());
                index.find(&cohort.ids[start..], &mut rows, |row| self.steps.prefetch(row));
                let is_live = |&(_, &row): &_| row != ABSENT && step_of(&self.steps, row) == used;
                victims.extend(cohort.ids.drain(start..).zip(&rows).filter(is_live).map(|it| it.0));
            }
        }
        victims
    }
}

impl Cohort {
    /// Sorts for eviction, and dedups: an id that left and came back in one step is listed twice.
    fn sort(&mut self) {
        if !std::mem::replace(&mut self.is_sorted, true) {
            self.ids.sort_by_key(|&id| Reverse(mix(id)));
            self.ids.dedup();
        }
    }
}

fn step_of(steps: &Column, row: Row) -> u64 {
    let (steps, place) = steps.chunk(row);
    steps[place]
}
