//! Decides which ids get a row, and works out the memory that an update needs.
//!
//! Sightings are counted exactly, in a second table with a cap on its rows. So no id is admitted
//! early, as it would be by a sketch, and the counts are copied and saved as any rows are.

use sateen_model::Purpose;
use sateen_rows::ABSENT;

use super::Shard;
use crate::Schema;
use crate::block::Block;
use crate::budget::Claim;
use crate::update::Update;

impl Shard {
    /// Counts a sighting of each id that has no row. Returns the keys and gradients to apply, or
    /// `None` if the table admits every id.
    pub(super) fn admit(&mut self, update: &Update<'_>) -> Option<(Vec<u64>, Vec<f32>)> {
        let Update { schema: Schema { parameter, .. }, keys, gradients, used, .. } = *update;
        let (id, needed) = (parameter.candidates_id()?, parameter.storage().admit_after as f32);
        let (places, unknown) = unknown(self.blocks.get(&parameter.id())?, keys);
        let candidates = self.blocks.get_mut(&id)?;
        let mut counts = sightings(candidates, &unknown).into_iter();

        let (mut applied, mut admitted) = ((Vec::new(), Vec::new()), Vec::new());
        let mut waiting = (Vec::new(), Vec::new());
        for ((&key, place), gradient) in
            keys.iter().zip(places).zip(gradients.chunks(parameter.width()))
        {
            if place == ABSENT {
                let count = counts.next()?;
                if count < needed {
                    waiting.extend([(key, count)]);
                    continue;
                }
                admitted.push(key);
            }
            applied.0.push(key);
            applied.1.extend_from_slice(gradient);
        }
        candidates.remove(&admitted, &mut self.memory, &mut self.changes_out);
        candidates.put_weights(waiting, used, &mut self.memory, &mut self.changes_out);
        Some(applied)
    }

    /// Claims memory for the step's results for `keys`, which stay in the log until the backups
    /// have them. Each key has one result, however many trainers push to it, so all claims together
    /// stay within the size of the block plus that of one part.
    pub(crate) fn claim_log(&mut self, schema: &Schema, keys: &[u64]) -> Option<Claim> {
        let (block, bytes) = (self.blocks.get_mut(&schema.parameter.id())?, schema.bytes_of(keys));
        let most = block.bytes + if schema.parameter.is_table() { bytes } else { 0 };
        Some(Claim::up_to(bytes as usize, most as usize, block.logged.get_or_insert_default()))
    }

    /// The memory that an update of `keys` adds. Its claims on rows are added to `claims`.
    pub(crate) fn growth(
        &self,
        Schema { parameter, .. }: &Schema,
        keys: &[u64],
        purpose: &Purpose,
        claims: &mut Vec<Claim>,
    ) -> u64 {
        let mut bytes = |block: &Block, ids: &[u64]| {
            block.table().map_or(0, |table| table.growth(ids, claims)) as u64
        };
        let Some(block) = self.blocks.get(&parameter.id()) else { return 0 };
        let (_, unknown) = unknown(block, keys);
        // An edit needs no admission.
        let candidates = parameter.candidates_id().filter(|_| purpose.edit().is_none());
        let Some(candidates) = candidates.and_then(|id| self.blocks.get(&id)) else {
            return bytes(block, &unknown);
        };
        let (counts, needed) = (sightings(candidates, &unknown), parameter.storage().admit_after);
        let seen = |is_wanted: &dyn Fn(f32) -> bool| {
            let ids = unknown.iter().zip(&counts).filter(|(_, count)| is_wanted(**count));
            Vec::from_iter(ids.map(|(&id, _)| id))
        };
        bytes(block, &seen(&|count| count >= needed as f32))
            + bytes(candidates, &seen(&|count| count == 1.0))
    }
}

/// The places of `keys`, and those keys that have none.
fn unknown(block: &Block, keys: &[u64]) -> (Vec<u32>, Vec<u64>) {
    let places = block.places(keys);
    let unknown = keys.iter().zip(&places).filter(|(_, place)| **place == ABSENT);
    let unknown = unknown.map(|(&key, _)| key).collect();
    (places, unknown)
}

/// How often each of `ids` has been seen, including this time.
fn sightings(candidates: &Block, ids: &[u64]) -> Vec<f32> {
    let mut counts = vec![0.0; ids.len()];
    candidates.pull(ids, &mut counts);
    counts.iter_mut().for_each(|count| *count += 1.0);
    counts
}
