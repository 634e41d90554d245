//! Verifies a checkpoint, and computes a digest that does not depend on sharding or row order.

use std::collections::BTreeMap;
use std::{panic, thread};

use sateen_model::{Kind, ParameterId, ShardId};
use sha2::{Digest, Sha256};
use xxhash_rust::xxh3::xxh3_128;

use crate::read::Item;
use crate::{Checkpoint, Result, RowBatch, SavedParameter};

impl Checkpoint {
    /// Reads and checks every file.
    pub fn verify(&self) -> Result<()> {
        self.verify_share(0, 1)
    }

    /// As [`Self::verify`], on all cores, for when nothing trains and something awaits the answer.
    pub fn verify_on_all_cores(&self) -> Result<()> {
        let shares = thread::available_parallelism().map_or(1, usize::from);
        thread::scope(|scope| {
            let start = |nth| scope.spawn(move || self.verify_share(nth, shares));
            let mut started = Vec::from_iter((0..shares).map(start)).into_iter();
            started.try_for_each(|it| it.join().unwrap_or_else(|panic| panic::resume_unwind(panic)))
        })
    }

    /// Does share `nth` of [`Self::verify`], whose work is split into `shares` parts.
    fn verify_share(&self, nth: usize, shares: usize) -> Result<()> {
        if nth == 0 {
            self.verify_plugins()?;
        }
        let mut shards = (0..self.manifest.shards()).skip(nth).step_by(shares);
        shards.try_for_each(|shard| self.read_shard(ShardId(shard), |_, _| Ok(())))
    }

    /// Visits the rows and slices of the model.
    pub(crate) fn read_all(
        &self,
        mut visit: impl FnMut(&SavedParameter, RowBatch) -> Result<()>,
    ) -> Result<()> {
        (0..self.manifest.shards()).try_for_each(|shard| {
            self.read_shard(ShardId(shard), |saved, item| match item {
                Item::Keys(records) if saved.parameter.is_of_model() => visit(saved, records),
                Item::Keys(_) | Item::Updates(_) | Item::Candidates(_) => Ok(()),
            })
        })
    }

    /// Verifies the checkpoint, and returns the digest of all its weights and slots.
    pub fn digest(&self) -> Result<String> {
        self.verify_plugins()?;
        // Adding the keys' hashes makes their order irrelevant, and needs no memory to sort them.
        let mut sums: BTreeMap<ParameterId, u128> = BTreeMap::new();
        let mut bytes = Vec::new();
        self.read_all(|saved, RowBatch { keys, columns, .. }| {
            let sum = sums.entry(saved.parameter.id()).or_default();
            for (place, key) in keys.iter().enumerate() {
                bytes.clear();
                bytes.extend(key.to_le_bytes());
                for column in &columns {
                    let len = column.len() / keys.len();
                    bytes.extend_from_slice(bytemuck::cast_slice(&column[place * len..][..len]));
                }
                *sum = sum.wrapping_add(xxh3_128(&bytes));
            }
            Ok(())
        })?;

        let mut digest = Sha256::new();
        for saved in self.manifest.model() {
            let parameter = &saved.parameter;
            let shape = match parameter.kind() {
                Kind::Table { dim, .. } => format!("table {dim}"),
                Kind::Dense { shape } => {
                    shape.iter().fold("dense".into(), |all, side| format!("{all} {side}"))
                }
            };
            let slots: String = saved.slots.iter().map(|slot| format!(" {}", slot.name)).collect();
            let (name, sum) = (parameter.name(), sums.get(&parameter.id()).unwrap_or(&0));
            digest.update(format!("{} {name} {shape}{slots} {sum:032x}\n", name.len()));
        }
        Ok(format!("sha256:{}", hex::encode(digest.finalize())))
    }
}
