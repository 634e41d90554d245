//! Loads a shard from a checkpoint, for optimizers that may differ from the saved ones.

use std::{iter, mem};

use sateen_checkpoint::{Checkpoint, CheckpointError, Item, Result, SavedParameter};
use sateen_model::{Mode, Refusal};

use crate::Shard;
use crate::block::Block;
use crate::schema::Schemas;

impl Shard {
    /// Fills an empty shard from `checkpoint`.
    pub(crate) fn restore(
        &mut self,
        checkpoint: &Checkpoint,
        schemas: &Schemas,
        mode: Mode,
    ) -> Result<()> {
        let refused = |refusal: Refusal| CheckpointError::new(checkpoint.path(), refusal);
        let set_updates = |block: &mut Block, saved: &SavedParameter, own: u64| {
            block.counts.is_restored = saved.keys > 0;
            // A fresh slot restarts the update count. In sync mode all shards must share one count.
            block.counts.updates = match saved.fresh(&block.slots).next() {
                Some(_) => 0,
                None if mode == Mode::Sync => saved.updates,
                None => own,
            };
        };
        for saved in checkpoint.manifest().parameters() {
            if !self.sharding.has_share(self.id, &saved.parameter) {
                continue;
            }
            let schema = schemas.declare(&saved.parameter).map_err(refused)?;
            self.declare(&schema);
            self.blocks.of(&schema).into_iter().for_each(|block| set_updates(block, saved, 0));
        }
        checkpoint.read_shard(self.id, |saved, item| {
            let candidates =
                saved.parameter.candidates_id().filter(|_| matches!(item, Item::Candidates(_)));
            let id = candidates.unwrap_or(saved.parameter.id());
            // A file can have the update count of a dense tensor that has no slice on its shard.
            let Some(block) = self.blocks.get_mut(&id) else { return Ok(()) };
            let (Item::Keys(mut records) | Item::Candidates(mut records)) = item else {
                if let Item::Updates(updates) = item {
                    set_updates(block, saved, updates);
                }
                return Ok(());
            };
            let (columns, width) = (&mut records.columns, saved.parameter.width());
            let weights = mem::take(&mut columns[0]);
            let rows = weights.len() / width;
            let slots = block.slots.iter().map(|slot| match saved.column_of(slot) {
                Some(column) => mem::take(&mut columns[column]),
                None => vec![slot.initial; rows * slot.width(width)],
            });
            records.columns = iter::once(weights).chain(slots).collect();
            self.latest = records.steps.iter().fold(self.latest, |latest, &it| latest.max(it));
            let room = self
                .memory
                .budget()
                .overdraw(block.schema.bytes_of(&records.keys), &saved.parameter);
            room.map(|_room| block.put(records, &mut self.memory)).map_err(refused)
        })
    }
}
