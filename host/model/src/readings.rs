//! What trainers, followers and servers tell the master of where time and memory go.

use std::time::Duration;

use serde::{Deserialize, Serialize};

/// How often a trainer or a follower sends a [`Reading`].
pub const READ_EVERY: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Reading {
    /// What a trainer has done since its last reading. `pushes` includes the ends of its steps.
    Trainer {
        elapsed: Duration,
        pulls: Duration,
        pushes: Duration,
        /// The time in which it has waited for other trainers outside the job's calls.
        others: Duration,
        steps: u64,
    },
    /// The trainer takes no more steps.
    Finished,
    Follower {
        name: String,
        step: u64,
        age: Duration,
    },
}

/// What has happened to a table's rows.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct RowCounts {
    /// The rows that gradients have added, and those that were evicted.
    pub admitted: u64,
    pub evicted: u64,
    /// The ids that were pulled, and those of them that had no row.
    pub lookups: u64,
    pub misses: u64,
}

/// A table on some shards: its size, and its counts since the last census.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TableCensus {
    pub optimizer: String,
    pub generation: u64,
    pub rows: u64,
    pub bytes: u64,
    pub counts: RowCounts,
}

impl RowCounts {
    pub fn add(&mut self, other: Self) {
        self.admitted += other.admitted;
        self.evicted += other.evicted;
        self.lookups += other.lookups;
        self.misses += other.misses;
    }
}
