//! Measures how fast each server's memory grows.

use std::collections::{BTreeMap, VecDeque};

use sateen_model::ServerId;
use sateen_planner::Time;

/// The fewest and the most seconds over which growth is measured.
const SECONDS: (usize, usize) = (8, 60);

/// For each server, the least that it used in each of the last seconds. Staged pushes come and go.
#[derive(Default)]
pub(crate) struct MemoryTrends(BTreeMap<ServerId, VecDeque<(u64, u64)>>);

impl MemoryTrends {
    pub(crate) fn add(&mut self, server: ServerId, used: u64, now: Time) {
        let seconds = self.0.entry(server).or_default();
        match seconds.back_mut().filter(|last| last.0 == now.as_secs()) {
            Some(last) => last.1 = last.1.min(used),
            None => seconds.push_back((now.as_secs(), used)),
        }
        seconds.drain(..seconds.len().saturating_sub(SECONDS.1));
    }

    /// Call it while shards move, which is no growth. It also forgets the servers that have gone.
    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    /// In bytes a second. It is that of the slower half of the time, since a jump is no trend.
    pub(crate) fn growth(&self, server: ServerId) -> Option<f64> {
        // The last second is not over, so its least is not known.
        let (seconds, last) = self.0.get(&server).map(|it| (it, it.len().saturating_sub(2)))?;
        let rate = |from: usize, to: usize| {
            let ((began, before), (ended, after)) = (seconds[from], seconds[to]);
            after.saturating_sub(before) as f64 / (ended - began) as f64
        };
        (last >= SECONDS.0)
            .then(|| rate(0, last / 2).min(rate(last / 2, last)))
            .filter(|it| *it > 0.0)
    }
}
