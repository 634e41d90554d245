//! Which shard holds a key.

use multiversion::multiversion;

use crate::{Kind, Parameter, ShardId};

/// The most shards. Each costs a lock in every step, and a file in every checkpoint.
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

    /// The number of each row's shard.
    pub fn of_rows(self, ids: &[u64]) -> Vec<u32> {
        of_rows(self, ids)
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

    /// The shards that can hold keys of `parameter`. The first depends only on its name.
    pub fn shards_of(self, parameter: &Parameter) -> impl Iterator<Item = ShardId> + use<> {
        let first = self.of_row(parameter.id().0).0;
        (0..self.spread(parameter)).map(move |turn| ShardId((first + turn) % self.0))
    }

    /// Whether `shard` is one of [`Self::shards_of`].
    pub fn has_share(self, shard: ShardId, parameter: &Parameter) -> bool {
        let first = self.of_row(parameter.id().0).0;
        (shard.0 + self.0 - first) % self.0 < self.spread(parameter)
    }

    fn spread(self, parameter: &Parameter) -> u32 {
        if parameter.is_table() { self.0 } else { parameter.slices().min(self.0.into()) as u32 }
    }

    /// Whether all `keys` exist, and belong to `shard`.
    pub fn holds(self, shard: ShardId, parameter: &Parameter, keys: &[u64]) -> bool {
        if parameter.is_table() {
            return holds_rows(self, shard, keys);
        }
        keys.iter().all(|&key| key < parameter.slices() && self.of_key(parameter, key) == shard)
    }
}

#[multiversion(targets("x86_64+avx512f+avx512dq", "x86_64+avx2"))]
fn holds_rows(sharding: Sharding, shard: ShardId, ids: &[u64]) -> bool {
    ids.iter().fold(0, |others, &id| others | (sharding.of_row(id).0 ^ shard.0)) == 0
}

#[multiversion(targets("x86_64+avx512f+avx512dq", "x86_64+avx2"))]
fn of_rows(sharding: Sharding, ids: &[u64]) -> Vec<u32> {
    let mut shards = vec![0; ids.len()];
    for (shard, &id) in shards.iter_mut().zip(ids) {
        *shard = sharding.of_row(id).0;
    }
    shards
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tensor_has_a_share_of_just_the_shards_that_its_slices_are_on() {
        let sharding = Sharding::new(7).unwrap();
        for slices in 1..10 {
            let kind = Kind::Dense { shape: vec![slices * 8192] };
            let tensor = Parameter::new(&format!("w{slices}"), "o", kind).unwrap();
            let used = Vec::from_iter((0..slices.min(7)).map(|key| sharding.of_key(&tensor, key)));
            assert_eq!(Vec::from_iter(sharding.shards_of(&tensor)), used);
            assert!(
                sharding.shards().all(|it| sharding.has_share(it, &tensor) == used.contains(&it))
            );
        }
    }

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
