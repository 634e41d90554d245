//! Loads a shard from a checkpoint, for optimizers that may differ from the saved ones.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::{iter, mem};

use sateen_model::{Mode, ParameterId, Slot};

use super::shard_file::Run;
use super::{Checkpoint, CheckpointError, Result, SavedParameter};
use crate::shard::block;
use crate::{Schema, Shard};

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
    /// Fills an empty shard. `schemas` holds each of the checkpoint's parameters.
    pub fn restore(
        &mut self,
        checkpoint: &Checkpoint,
        schemas: &BTreeMap<ParameterId, Arc<Schema>>,
        mode: Mode,
    ) -> Result<()> {
        let updates_of = |saved: &SavedParameter, own: u64| {
            // An update count starts with its slots. In sync mode all shards must share one.
            let layout = schemas[&saved.parameter.id()].lineup.top();
            let fresh = saved.fresh(&layout.slots).next().is_some();
            if fresh {
                0
            } else if mode == Mode::Sync {
                saved.updates
            } else {
                own
            }
        };
        for saved in checkpoint.manifest.parameters() {
            block(&mut self.blocks, &schemas[&saved.parameter.id()]).updates = updates_of(saved, 0);
        }
        checkpoint.read_shard(self.id, |Run { saved, updates, keys, mut columns }| {
            let schema = &schemas[&saved.parameter.id()];
            let block = block(&mut self.blocks, schema);
            block.updates = updates_of(saved, updates);
            if keys.is_empty() {
                return Ok(());
            }
            let (weights, width) = (mem::take(&mut columns[0]), saved.parameter.width());
            let rows = weights.len() / width;
            let layout = schema.lineup.top();
            let slots = layout.slots.iter().map(|slot| match saved.column_of(slot) {
                Some(column) => mem::take(&mut columns[column]),
                None => vec![slot.initial; rows * slot.width(width)],
            });
            block
                .insert(schema, &keys, iter::once(weights).chain(slots).collect(), &mut self.memory)
                .map_err(|refusal| CheckpointError::new(&checkpoint.path, refusal))
        })
    }
}
