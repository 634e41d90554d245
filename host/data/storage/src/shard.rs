//! The unit of locking, copying and saving: one shard's share of every parameter, with its staged
//! pushes and its record of applied ones.

mod admission;
mod arrivals;
mod changes;
mod checks;
mod closing;
mod edits;
mod feeding;
mod preserving;
mod pulls;
mod staging;

use std::borrow::Cow;
use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use sateen_model::{ParameterId, Part, Refusal, ShardId, Sharding};
use sateen_rows::{ABSENT, MAX_ROWS};

use crate::applied_pushes::AppliedPushes;
use crate::block::Block;
use crate::blocks::Blocks;
use crate::budget::Reservation;
use crate::change_buffer::ChangeBuffer;
use crate::push::Place;
use crate::saving::series::Saving;
use crate::touched::Tracker;
use crate::{Budget, Push, Schema};
pub(crate) use changes::Change;
use changes::Copying;
use feeding::Appointment;
pub use feeding::Delivery;
pub(crate) use staging::{Held, staged_bytes};
use staging::{Staged, StagedKey};

pub struct Shard {
    pub(crate) id: ShardId,
    pub(crate) sharding: Sharding,
    /// In sync mode, the number of applied steps.
    pub(crate) step: u64,
    /// Outside sync mode, the fastest trainer's step, by which rows age.
    pub(crate) latest: u64,
    /// The number of the last amendment that is applied.
    pub(crate) amendments: u64,
    pub(crate) blocks: Blocks,
    /// The blocks that evict rows.
    evicting: BTreeSet<ParameterId>,
    pub(crate) memory: Reservation,
    pub(crate) applied_pushes: AppliedPushes,
    /// The staged parts of the next step, as they have arrived, and their keys.
    staged: Vec<Staged>,
    staged_keys: HashSet<StagedKey>,
    pub(crate) changes_out: ChangeBuffer,
    pub(crate) tracker: Tracker,
    /// The followers' requests that wait for a later revision.
    appointments: Vec<Appointment>,
    /// Whether a step is half applied. It stays so after an optimizer's fault.
    is_torn: bool,
    copying: Copying,
    pub(crate) saving: Saving,
}

impl Shard {
    pub fn new(id: ShardId, sharding: Sharding, budget: &Arc<Budget>) -> Self {
        Self {
            id,
            sharding,
            step: 0,
            latest: 0,
            amendments: 0,
            blocks: Blocks::default(),
            evicting: BTreeSet::new(),
            memory: Reservation::empty(budget),
            applied_pushes: AppliedPushes::default(),
            staged: Vec::new(),
            staged_keys: HashSet::new(),
            changes_out: ChangeBuffer::default(),
            tracker: Tracker::default(),
            appointments: Vec::new(),
            is_torn: false,
            copying: Copying::default(),
            saving: Saving::default(),
        }
    }

    /// Adds a block for a parameter that has none, if the shard can hold any of its keys. Returns
    /// the number of its stored rows or slices.
    pub fn declare(&mut self, schema: &Arc<Schema>) -> usize {
        let id = schema.parameter.id();
        if self.blocks.get(&id).is_none() && self.sharding.has_share(self.id, &schema.parameter) {
            self.changes_out.add(|| Change::Declared(Cow::Borrowed(&schema.parameter)));
            self.changes_out.journal.note_declared();
            for schema in schema.candidates().iter().chain([schema]) {
                let (mut block, parameter) = (Block::new(schema), &schema.parameter);
                block.recount(&mut self.memory);
                self.blocks.insert(block);
                self.evicting.extend(parameter.storage().evicts().then(|| parameter.id()));
            }
        }
        self.blocks.get(&id).map_or(0, Block::keys)
    }

    /// Stores the rows or slices that have no values yet. They need no admission.
    pub fn initialize(&mut self, schema: &Schema, part: Part<'_>) -> Result<(), Refusal> {
        let (block, parameter) = (self.blocks.of(schema)?, &schema.parameter);
        let now = self.step.max(self.latest);
        self.tracker.disturb();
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

    /// Keeps a table and its candidates within their limits, once `steps` are over.
    fn evict(&mut self, Schema { parameter, .. }: &Schema, steps: u64) {
        let own = parameter.storage().evicts().then(|| parameter.id());
        for id in own.into_iter().chain(parameter.candidates_id()) {
            self.evict_block(id, steps);
        }
    }

    fn evict_all(&mut self, steps: u64) {
        for id in self.evicting.clone() {
            self.evict_block(id, steps);
        }
    }

    fn evict_block(&mut self, id: ParameterId, steps: u64) {
        if let Some(block) = self.blocks.get_mut(&id) {
            let max_rows = block.schema.parameter.storage().max_rows_of(self.id, self.sharding);
            let gone = block.evict((steps, max_rows), &mut self.memory, &mut self.changes_out);
            self.tracker.note([(id, &gone[..])]);
        }
    }

    /// Refuses a step that this shard has not reached. Only a superseded replica lags a trainer.
    pub(crate) fn check_reached(&self, step: u64) -> Result<(), Refusal> {
        if step <= self.step { Ok(()) } else { Err(Refusal::StaleMap) }
    }

    pub(crate) fn prefetch(&self, pushes: &[Push<'_>], places: &[Place]) {
        places.iter().for_each(|it| self.blocks.prefetch(it.of(pushes).0.schema.parameter.id()));
    }

    /// The place of the block that `keys` of a push go to, if it can take them.
    fn block_for(&self, schema: &Schema, keys: &[u64]) -> Result<usize, Refusal> {
        let place = self.blocks.place_of(schema)?;
        self.blocks[place].check_present(keys)?;
        check_count(&self.blocks[place], keys).map(|()| place)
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

#[cfg(test)]
mod tests;
