//! The unit of locking and saving: one shard's share of every parameter, with its staged pushes
//! and its record of applied ones.

use std::collections::BTreeMap;
use std::sync::Arc;

use sateen_model::{
    MAX_PART_VALUES, ParameterId, Part, PushId, Refusal, ShardId, Sharding, Stamp, all_finite,
};

use crate::block::Block;
use crate::budget::Reservation;
use crate::ledger::Ledger;
use crate::worker::Update;
use crate::{ApplyError, Budget, Closing, Schema, Worker, merge};

pub struct Shard {
    pub(crate) id: ShardId,
    pub(crate) blocks: BTreeMap<ParameterId, Block>,
    pub(crate) memory: Reservation,
    ledger: Ledger,
    /// The order of the keys is the order of summing. A part that comes again is ignored.
    staged: BTreeMap<(ParameterId, PushId, u32), Staged>,
}

struct Staged {
    step: u64,
    part: Part,
    _room: Reservation,
}

impl Shard {
    pub fn new(id: ShardId, budget: &Arc<Budget>) -> Self {
        let memory = Reservation::empty(budget);
        Self {
            id,
            blocks: BTreeMap::new(),
            memory,
            ledger: Ledger::default(),
            staged: BTreeMap::new(),
        }
    }

    /// Checks a pull's part. It needs no shard, and must pass before the part reaches one.
    pub fn check_keys(sharding: Sharding, schema: &Schema, part: &Part) -> Result<(), Refusal> {
        let parameter = &schema.parameter;
        if !sharding.holds(part.shard, parameter, &part.keys) {
            return Err(parameter.invalid(format!("a key does not belong to shard {}", part.shard)));
        }
        if parameter.values_of(&part.keys) > MAX_PART_VALUES {
            return Err(
                parameter.invalid(format!("a part can hold at most {MAX_PART_VALUES} values"))
            );
        }
        Ok(())
    }

    /// As [`Self::check_keys`], for a part with values.
    pub fn check_values(
        sharding: Sharding,
        schema: &Schema,
        part: &Part,
        worker: &mut Worker,
    ) -> Result<(), Refusal> {
        Self::check_keys(sharding, schema, part)?;
        let parameter = &schema.parameter;
        let (given, expected) = (part.values.len(), parameter.values_of(&part.keys));
        if given != expected {
            return Err(parameter.invalid(format!("expected {expected} values, got {given}")));
        }
        if !all_finite(&part.values) {
            return Err(parameter.invalid("the values hold NaN or infinity"));
        }
        worker.distinct.reset(part.keys.len());
        if !part.keys.iter().all(|&key| worker.distinct.insert(key).1) {
            return Err(parameter.invalid("a part holds a key twice"));
        }
        Ok(())
    }

    /// The rows or slices of `parameter` that are stored.
    pub fn keys(&self, parameter: ParameterId) -> usize {
        self.blocks.get(&parameter).map_or(0, Block::keys)
    }

    pub fn pull(&mut self, schema: &Schema, keys: &[u64]) -> Result<Vec<f32>, Refusal> {
        let block = block(&mut self.blocks, schema);
        block.check_present(schema, keys)?;
        Ok(block.pull(schema, keys))
    }

    /// Stores the rows or slices that have no values yet.
    pub fn initialize(&mut self, schema: &Schema, part: &Part) -> Result<(), Refusal> {
        let (block, parameter) = (block(&mut self.blocks, schema), &schema.parameter);
        let mut rest = part.values.as_slice();
        // A slice is stored alone, and rows together.
        for run in part.keys.chunks(if parameter.is_table() { usize::MAX } else { 1 }) {
            let (mut keys, mut weights) = (Vec::new(), Vec::new());
            for &key in run {
                let values;
                (values, rest) = rest.split_at(parameter.values_of(&[key]));
                if !block.holds(key) {
                    keys.push(key);
                    weights.extend_from_slice(values);
                }
            }
            if !keys.is_empty() {
                block.insert(schema, &keys, vec![weights], &mut self.memory)?;
            }
        }
        Ok(())
    }

    /// Applies a part now, unless it was applied before.
    pub fn apply(
        &mut self,
        schema: &Schema,
        Stamp { id, settled, step }: Stamp,
        part: &Part,
        worker: &mut Worker,
    ) -> Result<(), ApplyError> {
        let Some(entry) = self.ledger.open(id, settled, part.index)? else { return Ok(()) };
        let block = block(&mut self.blocks, schema);
        block.check_present(schema, &part.keys)?;
        let _room = block.reserve(schema, &part.keys, 0, &self.memory)?;
        let updates = *entry.updates.get_or_insert_with(|| {
            block.updates += 1;
            block.updates
        });
        // Recorded first: after a fault, a retry must not repeat the batches that were stored.
        entry.parts.push(part.index);
        let (shard, keys, gradients) = (self.id, &part.keys, &part.values);
        let update = Update { schema, shard, keys, gradients, step, updates };
        block.apply(update, &mut worker.kernel, &mut self.memory)
    }

    /// Keeps a part, and the memory that applying it needs, until its step closes.
    pub fn stage(
        &mut self,
        schema: &Schema,
        id: PushId,
        step: u64,
        part: Part,
    ) -> Result<(), Refusal> {
        /// A staged part's cost beyond its keys and values.
        const OVERHEAD_BYTES: usize = 256;

        let block = block(&mut self.blocks, schema);
        block.check_present(schema, &part.keys)?;
        let own = size_of_val(&part.keys[..]) + size_of_val(&part.values[..]) + OVERHEAD_BYTES;
        let key = (schema.parameter.id(), id, part.index);
        if !self.staged.contains_key(&key) {
            let _room = block.reserve(schema, &part.keys, own as u64, &self.memory)?;
            self.staged.insert(key, Staged { step, part, _room });
        }
        Ok(())
    }

    /// Applies the mean of what the closing trainers staged in this step, and drops all else.
    ///
    /// `pushed` holds the schemas of `closing.pushed`.
    pub fn close(
        &mut self,
        closing: &Closing,
        pushed: &[Arc<Schema>],
        worker: &mut Worker,
    ) -> Result<(), ApplyError> {
        let mut counted: BTreeMap<ParameterId, Vec<Staged>> = BTreeMap::new();
        for ((parameter, id, _), staged) in std::mem::take(&mut self.staged) {
            if staged.step == closing.step && closing.trainers.binary_search(&id.trainer).is_ok() {
                counted.entry(parameter).or_default().push(staged);
            }
        }
        for schema in pushed {
            let block = block(&mut self.blocks, schema);
            block.updates += 1;
            // A count begins in the same step on every shard, with or without a gradient there.
            block.count(&schema.lineup.top(), block.updates);
            let Some(staged) = counted.remove(&schema.parameter.id()) else { continue };
            let Worker { kernel, distinct, sums } = worker;
            let (keys, gradients) = match (&staged[..], closing.trainers.len()) {
                ([Staged { part, .. }], 1) => (&part.keys[..], &part.values[..]),
                (_, trainers) => {
                    let parts = staged.iter().map(|staged| &staged.part);
                    merge::mean(&schema.parameter, parts, trainers, distinct, sums);
                    if !all_finite(sums) {
                        let (parameter, step) = (&schema.parameter, closing.step);
                        return Err(ApplyError::Fault(format!(
                            "the gradients of {parameter} in step {step} add up to infinity"
                        )));
                    }
                    (distinct.keys(), &sums[..])
                }
            };
            let (shard, step, updates) = (self.id, closing.step, block.updates);
            let update = Update { schema, shard, keys, gradients, step, updates };
            block.apply(update, kernel, &mut self.memory)?;
        }
        Ok(())
    }
}

pub(crate) fn block<'a>(
    blocks: &'a mut BTreeMap<ParameterId, Block>,
    schema: &Schema,
) -> &'a mut Block {
    blocks.entry(schema.parameter.id()).or_insert_with(|| Block::new(schema))
}

#[cfg(test)]
mod tests;
