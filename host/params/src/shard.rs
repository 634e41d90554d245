//! The unit of locking, copying and saving: one shard's share of every parameter, with its staged
//! pushes and its record of applied ones.

mod changes;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use sateen_model::{
    Closing, MAX_PART_VALUES, ParameterId, Part, PushId, Refusal, ShardId, Sharding, Stamp,
    all_finite,
};

use crate::block::Block;
use crate::budget::Reservation;
use crate::journal::Journal;
use crate::ledger::Ledger;
use crate::worker::Update;
use crate::{ApplyError, Budget, Schema, Worker, merge};
pub(crate) use changes::Change;
use changes::Copying;

/// A staged part's cost beyond its keys and values.
const STAGED_OVERHEAD_BYTES: usize = 256;

pub struct Shard {
    pub(crate) id: ShardId,
    /// In sync mode, the steps that are applied.
    pub(crate) step: u64,
    pub(crate) blocks: BTreeMap<ParameterId, Block>,
    pub(crate) memory: Reservation,
    pub(crate) ledger: Ledger,
    /// Those of the next step. The order of the keys is the order of summing.
    staged: BTreeMap<(ParameterId, PushId, u32), Staged>,
    journal: Journal,
    copying: Copying,
    /// The save that it is frozen for.
    pub(crate) frozen_for: Option<u64>,
}

struct Staged {
    part: Part,
    _room: Reservation,
}

fn staged_bytes(part: &Part) -> u64 {
    (size_of_val(&part.keys[..]) + size_of_val(&part.values[..]) + STAGED_OVERHEAD_BYTES) as u64
}

impl Shard {
    pub fn new(id: ShardId, budget: &Arc<Budget>) -> Self {
        let (step, blocks, ledger, staged, journal, copying, frozen_for) = Default::default();
        let memory = Reservation::empty(budget);
        Self { id, step, blocks, memory, ledger, staged, journal, copying, frozen_for }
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

    /// Makes room for a parameter. Returns its rows or slices that are stored.
    pub fn declare(&mut self, schema: &Arc<Schema>) -> usize {
        let block = self.blocks.entry(schema.parameter.id()).or_insert_with(|| {
            self.journal.add(|| Change::Declared(Cow::Borrowed(&schema.parameter)));
            Block::new(schema)
        });
        block.keys()
    }

    pub fn pull(&mut self, schema: &Schema, keys: &[u64]) -> Result<Vec<f32>, Refusal> {
        let block = block(&mut self.blocks, schema)?;
        block.check_present(keys)?;
        Ok(block.pull(schema, keys))
    }

    /// Stores the rows or slices that have no values yet.
    pub fn initialize(&mut self, schema: &Schema, part: &Part) -> Result<(), Refusal> {
        let (block, parameter) = (block(&mut self.blocks, schema)?, &schema.parameter);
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
                let columns = vec![weights];
                let copy = if self.journal.is_kept { columns.clone() } else { Vec::new() };
                block.insert(&keys, columns, &mut self.memory)?;
                self.journal.add(|| Change::stored(parameter, (&[], &[]), &keys, &copy));
            }
        }
        Ok(())
    }

    /// Applies a part now, unless it was applied before.
    pub fn apply(
        &mut self,
        schema: &Schema,
        stamp: Stamp,
        part: &Part,
        worker: &mut Worker,
    ) -> Result<(), ApplyError> {
        let Stamp { id, settled, step } = stamp;
        let Some(entry) = self.ledger.open(id, settled, part.index)? else { return Ok(()) };
        let block = block(&mut self.blocks, schema)?;
        block.check_present(&part.keys)?;
        let _room = block.reserve(schema, &part.keys, 0, &self.memory)?;
        let updates = *entry.updates.get_or_insert_with(|| {
            block.counts.updates += 1;
            block.counts.updates
        });
        // Recorded first: after a fault, a retry must not repeat the batches that were stored.
        entry.parts.push(part.index);
        self.journal.add(|| Change::Recorded { stamp, part: part.index, updates });
        let (shard, keys, gradients) = (self.id, &part.keys, &part.values);
        let update = Update { schema, shard, keys, gradients, step, updates };
        block.apply(update, &mut worker.kernel, &mut self.memory, &mut self.journal)?;
        self.journal.add(|| Change::counted(block));
        Ok(())
    }

    /// Only a copy that was superseded can be behind a trainer.
    pub(crate) fn check_reached(&self, step: u64) -> Result<(), Refusal> {
        if step <= self.step { Ok(()) } else { Err(Refusal::StaleMap) }
    }

    /// Keeps a part, and the memory that applying it needs, until its step closes. One that comes
    /// again, or after its step, is ignored.
    pub(crate) fn stage(
        &mut self,
        schema: &Schema,
        stamp: Stamp,
        part: Part,
    ) -> Result<(), Refusal> {
        self.check_reached(stamp.step)?;
        let block = block(&mut self.blocks, schema)?;
        block.check_present(&part.keys)?;
        let key = (schema.parameter.id(), stamp.id, part.index);
        if stamp.step == self.step && !self.staged.contains_key(&key) {
            let _room = block.reserve(schema, &part.keys, staged_bytes(&part), &self.memory)?;
            self.journal.add(|| Change::staged(key, &part));
            self.staged.insert(key, Staged { part, _room });
        }
        Ok(())
    }

    /// Applies the mean of what the closing trainers staged in this step, and drops all else.
    /// It does nothing if it has that step.
    pub(crate) fn close(
        &mut self,
        closing: &Closing,
        worker: &mut Worker,
    ) -> Result<(), ApplyError> {
        self.check_reached(closing.step)?;
        if closing.step < self.step {
            return Ok(());
        }
        let mut counted: BTreeMap<ParameterId, Vec<Staged>> = BTreeMap::new();
        for ((parameter, id, _), staged) in std::mem::take(&mut self.staged) {
            if closing.trainers.binary_search(&id.trainer).is_ok() {
                counted.entry(parameter).or_default().push(staged);
            }
        }
        for parameter in &closing.pushed {
            let Some(block) = self.blocks.get_mut(parameter) else { continue };
            let schema = &*block.schema.clone();
            block.counts.updates += 1;
            // A count begins in the same step on every shard, with or without a gradient there, and
            // also for a version that has been swapped over before it ever ran.
            schema.lineup.each(|layout| _ = block.count(layout, block.counts.updates));
            self.journal.add(|| Change::counted(block));
            let Some(staged) = counted.remove(parameter) else { continue };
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
            let (shard, step, updates) = (self.id, closing.step, block.counts.updates);
            let update = Update { schema, shard, keys, gradients, step, updates };
            block.apply(update, kernel, &mut self.memory, &mut self.journal)?;
        }
        self.step += 1;
        self.journal.add(|| Change::Stepped(self.step));
        Ok(())
    }
}

pub(crate) fn block<'a>(
    blocks: &'a mut BTreeMap<ParameterId, Block>,
    Schema { parameter, .. }: &Schema,
) -> Result<&'a mut Block, Refusal> {
    blocks.get_mut(&parameter.id()).ok_or_else(|| parameter.invalid("it was not declared"))
}

#[cfg(test)]
mod tests;
