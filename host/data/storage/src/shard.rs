//! The unit of locking, copying and saving: one shard's share of every parameter, with its staged
//! pushes and its record of applied ones.

mod admission;
mod changes;
mod edits;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use sateen_model::{
    Closing, Edit, MAX_PART_VALUES, Moment, Parameter, ParameterId, Part, PushId, Refusal, ShardId,
    Sharding, Stamp, Tuning, all_finite, mix,
};

use crate::applied_pushes::AppliedPushes;
use crate::block::Block;
use crate::budget::Reservation;
use crate::change_buffer::ChangeBuffer;
use crate::index::{ABSENT, MAX_ROWS};
use crate::saving::series::Saving;
use crate::schema::dropped;
use crate::worker::{Kernel, Update};
use crate::{ApplyError, Budget, Room, Schema, Worker, merge};
pub(crate) use changes::Change;
use changes::Copying;

/// A staged part's cost beyond its keys and values.
const STAGED_OVERHEAD_BYTES: usize = 256;

pub struct Shard {
    pub(crate) id: ShardId,
    pub(crate) sharding: Sharding,
    /// In sync mode, the number of applied steps.
    pub(crate) step: u64,
    /// Outside sync mode, the fastest trainer's step, by which rows age.
    pub(crate) latest: u64,
    /// The number of the last amendment that is applied.
    pub(crate) amendments: u64,
    pub(crate) blocks: BTreeMap<ParameterId, Block>,
    pub(crate) memory: Reservation,
    pub(crate) applied_pushes: AppliedPushes,
    /// The staged parts of the next step. They are summed in the order of their keys.
    staged: BTreeMap<StagedKey, Staged>,
    changes_out: ChangeBuffer,
    copying: Copying,
    pub(crate) saving: Saving,
}

/// A staged part's parameter, its push, and its index in the push.
type StagedKey = (ParameterId, PushId, u32);

struct Staged {
    part: Part,
    /// The edit that the part makes, or `None` for a gradient.
    edit: Option<Edit>,
    _room: Room,
}

pub(crate) fn staged_bytes(keys: &[u64], values: usize) -> u64 {
    (size_of_val(keys) + values * size_of::<f32>() + STAGED_OVERHEAD_BYTES) as u64
}

impl Shard {
    pub fn new(id: ShardId, sharding: Sharding, budget: &Arc<Budget>) -> Self {
        let (step, latest, blocks, applied_pushes, staged, changes_out, copying, saving) =
            Default::default();
        let memory = Reservation::empty(budget);
        Self {
            id,
            sharding,
            step,
            latest,
            amendments: 0,
            blocks,
            memory,
            applied_pushes,
            staged,
            changes_out,
            copying,
            saving,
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
        if parameter.is_trained() && !all_finite(&part.values) {
            return Err(parameter.invalid("the values hold NaN or infinity"));
        }
        if worker.distinct.repeated(&part.keys).is_some() {
            return Err(parameter.invalid("a part holds a key twice"));
        }
        Ok(())
    }

    /// Adds a block for a parameter that has none. Returns the number of its stored rows or slices.
    pub fn declare(&mut self, schema: &Arc<Schema>) -> usize {
        let id = schema.parameter.id();
        if !self.blocks.contains_key(&id) {
            self.changes_out.add(|| Change::Declared(Cow::Borrowed(&schema.parameter)));
            for schema in schema.candidates().iter().chain([schema]) {
                let mut block = Block::new(schema);
                block.recount(&mut self.memory);
                self.blocks.insert(schema.parameter.id(), block);
            }
        }
        self.blocks[&id].keys()
    }

    /// Copies the weights of `keys` into `to`, which must have room for them.
    pub fn pull(&mut self, schema: &Schema, keys: &[u64], to: &mut [f32]) -> Result<(), Refusal> {
        let block = block(&mut self.blocks, schema)?;
        block.check_present(keys).map(|()| block.pull(keys, to))
    }

    /// Stores the rows or slices that have no values yet. They need no admission.
    pub fn initialize(&mut self, schema: &Schema, part: &Part) -> Result<(), Refusal> {
        let (block, parameter) = (block(&mut self.blocks, schema)?, &schema.parameter);
        let now = self.step.max(self.latest);
        // A trainer repeats its warm start after a restart, which must not undo an eviction.
        let step = if block.counts.updates > 0 || block.counts.is_restored { 0 } else { now };
        for (run, mut rest) in edits::runs(parameter, part) {
            let (mut keys, mut weights) = (Vec::new(), Vec::new());
            for (&key, place) in run.iter().zip(block.places(run)) {
                let values;
                (values, rest) = rest.split_at(parameter.values_of(&[key]));
                if place == ABSENT {
                    keys.push(key);
                    weights.extend_from_slice(values);
                }
            }
            check_count(block, &keys)?;
            let _room = self.memory.budget().grant(schema.bytes_of(&keys), parameter)?;
            block.put_weights((keys, weights), step, &mut self.memory, &mut self.changes_out);
        }
        self.evict(schema, now);
        Ok(())
    }

    /// Applies a part on arrival, unless it is a duplicate. An empty part only advances the step.
    pub fn apply(
        &mut self,
        schema: &Schema,
        stamp: Stamp,
        tuning: Option<&Tuning>,
        part: &Part,
        worker: &mut Worker,
    ) -> Result<(), ApplyError> {
        let Stamp { id, settled, step } = stamp;
        let Some(entry) = self.applied_pushes.open(id, settled, part.index)? else { return Ok(()) };
        let block = block(&mut self.blocks, schema)?;
        block.check_present(&part.keys)?;
        check_count(block, &part.keys)?;
        if step > self.latest {
            self.latest = step;
            self.changes_out.add(|| Change::Told(step));
        }
        if !part.keys.is_empty() {
            let updates = *entry.updates.get_or_insert_with(|| {
                block.counts.updates += 1;
                block.counts.updates
            });
            // Recorded first: after a fault, a retry must not repeat the batches that were stored.
            entry.parts.push(part.index);
            self.changes_out.add(|| Change::Recorded { stamp, part: part.index, updates });
            let (shard, keys, gradients) = (self.id, &part.keys, &part.values);
            // Outside sync mode, a row can be updated many times in one step.
            let (moment, used) = (step ^ mix(updates), self.latest);
            let update =
                Update { schema, shard, keys, gradients, step, used, moment, updates, tuning };
            self.update(update, &mut worker.kernel)?;
        }
        self.evict(schema, step);
        Ok(())
    }

    fn update(&mut self, update: Update<'_>, kernel: &mut Kernel) -> Result<(), ApplyError> {
        let admitted = self.admit(&update);
        let update = match &admitted {
            Some((keys, gradients)) => Update { keys, gradients, ..update },
            None => update,
        };
        let block = block(&mut self.blocks, update.schema)?;
        block.apply(update, kernel, &mut self.memory, &mut self.changes_out)?;
        self.changes_out.add(|| Change::counted(block));
        Ok(())
    }

    /// Keeps a table and its candidates within their limits, once `steps` are over.
    fn evict(&mut self, Schema { parameter, .. }: &Schema, steps: u64) {
        let own = parameter.storage().evicts().then(|| parameter.id());
        for id in own.into_iter().chain(parameter.candidates_id()) {
            self.evict_block(id, steps);
        }
    }

    fn evict_all(&mut self, steps: u64) {
        let evicting = self.blocks.iter().filter(|(_, it)| it.schema.parameter.storage().evicts());
        for id in Vec::from_iter(evicting.map(|(&id, _)| id)) {
            self.evict_block(id, steps);
        }
    }

    fn evict_block(&mut self, id: ParameterId, steps: u64) {
        if let Some(block) = self.blocks.get_mut(&id) {
            let max_rows = block.schema.parameter.storage().max_rows_of(self.id, self.sharding);
            block.evict((steps, max_rows), &mut self.memory, &mut self.changes_out);
        }
    }

    /// Estimates the most bytes that closing this step sets aside for a save under way.
    pub(crate) fn bytes_to_close(&self) -> u64 {
        if !self.saving.is_under_way() {
            return 0;
        }
        let mut keys = BTreeMap::<ParameterId, usize>::new();
        for ((id, ..), staged) in &self.staged {
            let candidates = self.blocks.get(id).and_then(|it| it.schema.parameter.candidates_id());
            for id in candidates.into_iter().chain([*id]) {
                *keys.entry(id).or_default() += staged.part.keys.len();
            }
        }
        let bytes = |(id, block): (&ParameterId, &Block)| {
            block.bytes_to_preserve(keys.get(id).map_or(0, |keys| *keys), self.step + 1)
        };
        self.blocks.iter().map(bytes).sum()
    }

    /// As [`Self::bytes_to_close`], for a part of a push from `step` that is applied on arrival.
    pub(crate) fn bytes_to_apply(&self, parameter: &Parameter, part: &Part, step: u64) -> u64 {
        let ids = parameter.candidates_id().into_iter().chain([parameter.id()]);
        let blocks = ids.filter_map(|id| self.blocks.get(&id));
        blocks.map(|block| block.bytes_to_preserve(part.keys.len(), step)).sum()
    }

    /// Refuses a step that this shard has not reached. Only a superseded replica lags a trainer.
    pub(crate) fn check_reached(&self, step: u64) -> Result<(), Refusal> {
        if step <= self.step { Ok(()) } else { Err(Refusal::StaleMap) }
    }

    /// Keeps a part, and the memory that applying it needs, until its step closes. A part that is a
    /// duplicate, or comes after its step, is ignored.
    pub(crate) fn stage(
        &mut self,
        schema: &Schema,
        stamp: Stamp,
        edit: Option<&Edit>,
        part: Part,
        room: &Room,
    ) -> Result<(), Refusal> {
        self.check_reached(stamp.step)?;
        let block = block(&mut self.blocks, schema)?;
        block.check_present(&part.keys)?;
        let key = (schema.parameter.id(), stamp.id, part.index);
        if stamp.step == self.step && !self.staged.contains_key(&key) {
            check_count(block, &part.keys)?;
            let staged = Staged { part, edit: edit.cloned(), _room: room.clone() };
            self.changes_out.add(|| Change::staged(key, &staged));
            self.staged.insert(key, staged);
        }
        Ok(())
    }

    /// Applies the edits and the mean gradient that the closing trainers staged in this step, and
    /// drops all other staged parts. It does nothing if the step is applied already.
    pub(crate) fn close(
        &mut self,
        closing: &Closing,
        worker: &mut Worker,
    ) -> Result<(), ApplyError> {
        self.check_reached(closing.step)?;
        if closing.step < self.step {
            return Ok(());
        }
        let counts = |id: PushId| closing.trainers.binary_search(&id.trainer).is_ok();
        let [earlier, later] =
            [Moment::BeforeGradients, Moment::AfterGradients].map(|it| self.take_edits(it, counts));
        self.edit_all(earlier);
        let mut counted: BTreeMap<ParameterId, Vec<Staged>> = BTreeMap::new();
        for ((parameter, id, _), staged) in std::mem::take(&mut self.staged) {
            if staged.edit.is_none() && counts(id) {
                counted.entry(parameter).or_default().push(staged);
            }
        }
        for parameter in &closing.pushed {
            let Some(block) = self.blocks.get_mut(parameter) else { continue };
            let schema = &*block.schema.clone();
            block.counts.updates += 1;
            // An update count begins in the same step on every shard, with or without a gradient
            // there, and also for a version that was replaced before it ever ran.
            schema.versions_of.each(|layout| _ = block.count(layout, block.counts.updates));
            self.changes_out.add(|| Change::counted(block));
            let Some(staged) = counted.remove(parameter) else { continue };
            let Worker { kernel, distinct, sums } = worker;
            let (keys, gradients) = match (&staged[..], closing.trainers.len()) {
                ([Staged { part, .. }], 1) => (&part.keys[..], &part.values[..]),
                (_, trainers) => {
                    let parts = staged.iter().map(|staged| &staged.part);
                    merge::mean(&schema.parameter, parts, trainers, distinct, sums);
                    if !all_finite(sums) {
                        let (parameter, step) = (&schema.parameter, closing.step);
                        let rows = sums.chunks_mut(parameter.width());
                        rows.filter(|row| !all_finite(row)).for_each(|row| row.fill(0.0));
                        kernel.optimizers.overflow.get_or_insert_with(|| {
                            format!("gradients of {parameter} in step {step} add up to infinity")
                        });
                    }
                    (distinct.keys(), &sums[..])
                }
            };
            let (shard, step, updates) = (self.id, closing.step, block.counts.updates);
            let (used, moment, tuning) = (step, step, closing.tunings.get(*parameter));
            let update =
                Update { schema, shard, keys, gradients, step, used, moment, updates, tuning };
            self.update(update, kernel)?;
        }
        self.edit_all(later);
        self.step += 1;
        self.evict_all(self.step);
        self.changes_out.add(|| Change::Stepped(self.step));
        Ok(())
    }
}

fn check_count(block: &Block, keys: &[u64]) -> Result<(), Refusal> {
    // The limit is half of `MAX_ROWS`, because staged parts may add rows too.
    if block.keys() + keys.len() <= MAX_ROWS / 2 {
        return Ok(());
    }
    let (parameter, most) = (&block.schema.parameter, MAX_ROWS / 2);
    Err(Refusal::Failed(format!(
        "{parameter} can have {most} rows in a shard; raise `servers.shards`"
    )))
}

pub(crate) fn block<'a>(
    blocks: &'a mut BTreeMap<ParameterId, Block>,
    Schema { parameter, .. }: &Schema,
) -> Result<&'a mut Block, Refusal> {
    let block = blocks.get_mut(&parameter.id());
    let block = block.ok_or_else(|| parameter.invalid("it was dropped, or not declared"))?;
    let is_same = block.schema.parameter.generation() == parameter.generation();
    if is_same { Ok(block) } else { Err(dropped(parameter)) }
}

#[cfg(test)]
mod tests;
