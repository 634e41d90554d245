//! Loads a shard from a checkpoint, for optimizers that may differ from the saved ones.

use std::{iter, mem};

use sateen_model::{Mode, Refusal, Slot};

use super::shard_file::Run;
use super::{Checkpoint, CheckpointError, Result, SavedParameter};
use crate::Shard;
use crate::block::Block;
use crate::schema::Schemas;

impl SavedParameter {
    /// The column that holds a slot of the same name and shape.
    fn column_of(&self, slot: &Slot) -> Option<usize> {
        self.slots.iter().position(|saved| saved.is_like(slot)).map(|place| place + 1)
    }

    /// Those of `slots` that the checkpoint has no values for.
    pub fn fresh<'a>(&self, slots: &'a [Slot]) -> impl Iterator<Item = &'a Slot> {
        slots.iter().filter(|slot| self.column_of(slot).is_none())
    }
}

impl Shard {
    /// Fills an empty shard.
    pub(crate) fn restore(
        &mut self,
        checkpoint: &Checkpoint,
        schemas: &Schemas,
        mode: Mode,
    ) -> Result<()> {
        let refused = |refusal: Refusal| CheckpointError::new(&checkpoint.path, refusal);
        let set_updates = |block: &mut Block, saved: &SavedParameter, own: u64| {
            // An update count starts with its slots. In sync mode all shards must share one.
            block.counts.updates = match saved.fresh(&block.slots).next() {
                Some(_) => 0,
                None if mode == Mode::Sync => saved.updates,
                None => own,
            };
        };
        for saved in checkpoint.manifest.parameters() {
            let mut block = Block::new(&schemas.declare(&saved.parameter).map_err(refused)?);
            set_updates(&mut block, saved, 0);
            self.blocks.insert(saved.parameter.id(), block);
        }
        checkpoint.read_shard(self.id, |Run { saved, updates, keys, mut columns }| {
            let block = self.blocks.get_mut(&saved.parameter.id()).expect("each has a block");
            set_updates(block, saved, updates);
            if keys.is_empty() {
                return Ok(());
            }
            let (weights, width) = (mem::take(&mut columns[0]), saved.parameter.width());
            let rows = weights.len() / width;
            let slots = block.slots.iter().map(|slot| match saved.column_of(slot) {
                Some(column) => mem::take(&mut columns[column]),
                None => vec![slot.initial; rows * slot.width(width)],
            });
            let columns = iter::once(weights).chain(slots).collect();
            block.insert(&keys, columns, &mut self.memory).map_err(refused)
        })
    }
}
