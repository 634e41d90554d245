//! Which shard holds a key.

use crate::{Kind, Parameter, ShardId};

/// The most shards. Each costs an optimizer call for every push, and a file in every checkpoint.
pub const MAX_SHARDS: u32 = 4096;

/// SplitMix64's finalizer: one-to-one, and every input bit reaches every output bit.
#[inline]
pub fn mix(value: u64) -> u64 {
    let value = (value ^ (value >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let value = (value ^ (value >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    value ^ (value >> 31)
}

/// A job's fixed number of shards.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sharding(u32);

impl Sharding {
    /// `None` unless `shards` is from 1 to [`MAX_SHARDS`].
    pub fn new(shards: u32) -> Option<Self> {
        (1..=MAX_SHARDS).contains(&shards).then_some(Self(shards))
    }

    pub fn count(self) -> usize {
        self.0 as usize
    }

    pub fn shards(self) -> impl Iterator<Item = ShardId> {
        (0..self.0).map(ShardId)
    }

    /// The roster is placed, copied and moved as one more shard, after the others.
    pub fn roster(self) -> ShardId {
        ShardId(self.0)
    }

    /// A row's shard. It uses the hash's high bits, and leaves the low ones to the shard's index.
    #[inline]
    pub fn of_row(self, id: u64) -> ShardId {
        ShardId((((mix(id) >> 32) * u64::from(self.0)) >> 32) as u32)
    }

    /// The shard of a table's row id, or of a dense tensor's slice number.
    ///
    /// Slices are dealt out in turn from a hashed start, since they are too few for a hash of each
    /// to spread evenly.
    #[inline]
    pub fn of_key(self, parameter: &Parameter, key: u64) -> ShardId {
        match parameter.kind() {
            Kind::Table { .. } => self.of_row(key),
            Kind::Dense { .. } => {
                let first = u64::from(self.of_row(parameter.id().0).0);
                ShardId((first.wrapping_add(key) % u64::from(self.0)) as u32)
            }
        }
    }

    /// Whether all `keys` exist, and belong to `shard`.
    pub fn holds(self, shard: ShardId, parameter: &Parameter, keys: &[u64]) -> bool {
        let exist = parameter.is_table() || keys.iter().all(|&key| key < parameter.slices());
        exist && keys.iter().all(|&key| self.of_key(parameter, key) == shard)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn regular_ids_spread_evenly() {
        let sharding = Sharding::new(64).unwrap();
        for stride in [1, 64, 1 << 32, 1_000_000] {
            let mut counts = [0; 64];
            (0..64_000u64).for_each(|i| counts[sharding.of_row(i * stride).0 as usize] += 1);
            assert!(counts.iter().all(|count| (850..1150).contains(count)), "{counts:?}");
        }
    }
}
