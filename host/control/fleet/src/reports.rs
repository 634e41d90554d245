//! Each server's latest report, and its age in ticks.

use std::collections::BTreeMap;

use sateen_model::{Report, ServerId};

use crate::View;

/// The failover time-out in ticks. With ticks, a master that was paused or starved blames nobody.
pub const TICKS: u32 = 8;

#[derive(Clone, Debug, Default)]
pub(crate) struct Reports(BTreeMap<ServerId, (Option<Report>, u32)>);

impl Reports {
    pub(crate) fn mind(&mut self, view: &View) {
        self.0.retain(|server, _| view.servers.contains_key(server));
        view.servers.keys().for_each(|&server| _ = self.0.entry(server).or_default());
    }

    pub(crate) fn heard(&mut self, from: ServerId, report: Report) {
        self.0.insert(from, (Some(report), 0));
    }

    pub(crate) fn tick(&mut self) -> bool {
        self.0.values_mut().for_each(|(_, ticks)| *ticks = ticks.saturating_add(1));
        self.0.keys().any(|&server| self.is_silent(server))
    }

    pub(crate) fn of(&self, server: ServerId) -> Option<&Report> {
        self.0.get(&server)?.0.as_ref()
    }

    pub(crate) fn used(&self, server: ServerId) -> u64 {
        self.of(server).map_or(0, |report| report.memory_used)
    }

    /// The size of the largest reported shard, in bytes.
    pub(crate) fn largest_shard(&self) -> u64 {
        let reports = self.0.values().filter_map(|(report, _)| report.as_ref());
        reports.flat_map(|report| report.sizes.values().copied()).max().unwrap_or(0)
    }

    pub(crate) fn is_silent(&self, server: ServerId) -> bool {
        self.0.get(&server).is_some_and(|(_, ticks)| *ticks > TICKS)
    }
}
