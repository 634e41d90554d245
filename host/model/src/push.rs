//! How a pull or a push is split into parts, and how a push is identified.

use serde::{Deserialize, Serialize};

use crate::{ShardId, Trainer};

/// The most values in a [`Part`] (256 KiB), so that large transfers overlap with arithmetic.
pub const MAX_PART_VALUES: usize = 65_536;

/// The most unacknowledged pushes of one trainer. It bounds each shard's dedup record.
pub const MAX_PUSHES_IN_FLIGHT: usize = 256;

/// Identifies a push, however often it is resent.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PushId {
    pub trainer: Trainer,
    /// Counts this incarnation's pushes.
    pub sequence: u64,
}

/// What every message of a push carries.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Stamp {
    pub id: PushId,
    /// All of this trainer's pushes with a lower sequence number are acknowledged.
    pub settled: u64,
    /// The step that the trainer is in.
    pub step: u64,
}

/// Distinct keys of one parameter on one shard: the unit of sending, retrying and dedup.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Part<'a> {
    pub shard: ShardId,
    /// Tells apart the parts that one push has for one shard.
    pub index: u32,
    /// Row ids, or slice numbers.
    pub keys: &'a [u64],
    /// The keys' values, one key after another. Empty in a pull.
    pub values: &'a [f32],
}
