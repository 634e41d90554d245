//! What a client can read from a server, apart from the values of keys that it knows.

use serde::{Deserialize, Serialize};

use crate::{ParameterRef, ShardId, Slot, Tuning};

/// A read-only request. `step` is a sync trainer's step, as in a pull.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Query {
    /// The answer is [`Answer::Count`], the number of rows or slices that these shards store.
    Count(ParameterRef, Vec<ShardId>),
    /// The answer is [`Answer::Keys`], with those of `keys` that are stored.
    Stored { parameter: ParameterRef, step: u64, keys: Vec<(ShardId, Vec<u64>)> },
    /// The answer is a [`Page`]. A shard's first page is `from` 0.
    Scan { parameter: ParameterRef, step: u64, shard: ShardId, from: u64, columns: Columns },
    /// Checks a tuning of the optimizer with this name. The answer is [`Answer::Optimizer`].
    Optimizer(String, Tuning),
}

/// What a scan reads of each key.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Columns {
    None,
    Weights,
    Slots,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Answer {
    Count(u64),
    Keys(Vec<u64>),
    Page(Page),
    Optimizer {
        /// The running [`crate::ActivePlugin`] as JSON, since a [`crate::Setting`] needs a
        /// self-describing format.
        plugin: String,
        slots: Vec<Slot>,
        /// The number of the last version switch that the server has made, of any optimizer.
        switch: u64,
    },
}

/// One page of a shard's keys. Their order depends only on the keys, so any copy can give the next.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Page {
    pub keys: Vec<u64>,
    /// One column with the weights, or a column for each of `slots`.
    pub columns: Vec<Vec<f32>>,
    pub slots: Vec<Slot>,
    /// The shard's update count.
    pub updates: u64,
    /// Where the next page begins, unless this is the last.
    pub next: Option<u64>,
}
