//! Which rows a table keeps, and in what form.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::{Precision, ShardId, Sharding};

/// The limit of `admit_after`, since an id's sightings are counted in an `f32`.
const MAX_ADMIT_AFTER: u32 = 1_000_000;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Storage {
    /// The precision of the weights. Slots are always `f32`.
    pub dtype: Precision,
    /// An id gets its row once it has been in this many updates.
    pub admit_after: u32,
    /// The most ids without a row to count sightings of. The least recently seen are forgotten.
    pub max_candidates: u64,
    /// A row is evicted after this many steps without an update.
    pub evict_after: Option<u64>,
    /// Beyond this many rows, the least recently updated are evicted.
    pub max_rows: Option<u64>,
}

impl Default for Storage {
    fn default() -> Self {
        Self {
            dtype: Precision::Float32,
            admit_after: 1,
            max_candidates: 1 << 22,
            evict_after: None,
            max_rows: None,
        }
    }
}

impl Storage {
    pub fn evicts(&self) -> bool {
        self.evict_after.or(self.max_rows).is_some()
    }

    /// One shard's share of `max_rows`. The shares of all shards add up to it.
    pub fn max_rows_of(&self, shard: ShardId, sharding: Sharding) -> u64 {
        let shards = sharding.count() as u64;
        let share = |all: u64| all / shards + u64::from(u64::from(shard.0) < all % shards);
        self.max_rows.map_or(u64::MAX, share)
    }

    pub(crate) fn flaw(&self) -> Option<String> {
        if !(1..=MAX_ADMIT_AFTER).contains(&self.admit_after) {
            return Some(format!("`admit_after` must be from 1 to {MAX_ADMIT_AFTER}"));
        }
        let positive = [
            ("max_candidates", Some(self.max_candidates)),
            ("evict_after", self.evict_after),
            ("max_rows", self.max_rows),
        ];
        let (name, _) = positive.iter().find(|(_, value)| *value == Some(0))?;
        Some(format!("`{name}` must be at least 1"))
    }
}

/// Lists the options that differ from the defaults, each after a comma.
impl fmt::Display for Storage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { dtype, admit_after, max_candidates, evict_after, max_rows } = *self;
        let usual = Self::default();
        if dtype != usual.dtype {
            write!(f, ", dtype {dtype}")?;
        }
        let numbers = [
            ("admit_after", Some(admit_after.into()).filter(|_| admit_after != usual.admit_after)),
            ("max_candidates", Some(max_candidates).filter(|&it| it != usual.max_candidates)),
            ("evict_after", evict_after),
            ("max_rows", max_rows),
        ];
        let mut given = numbers.into_iter().filter_map(|(name, value)| Some((name, value?)));
        given.try_for_each(|(name, value)| write!(f, ", {name} {value}"))
    }
}
