//! A block: one shard's share of one parameter, which is a table or a dense tensor.

mod footprint;
mod frozen;
mod increment;
mod scan;
mod slots;

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;

use sateen_checkpoint::RowBatch;
use sateen_model::{Layout, Refusal, RowCounts, Slot, SlotId, VersionId};
use sateen_rows::{ABSENT, Row};
use serde::{Deserialize, Serialize};
use smallvec::{SmallVec, smallvec};

use crate::Schema;
use crate::budget::Reservation;
use crate::change_buffer::ChangeBuffer;
use crate::dense::Dense;
use crate::shard::Change;
use crate::table::Table;
pub(crate) use footprint::ALLOCATION_BYTES;
use frozen::Frozen;
use increment::Increment;

/// All that a small block needs in a step lies within it, so it can be prefetched as a whole.
pub(crate) struct Block {
    pub(crate) schema: Arc<Schema>,
    pub(crate) values: Values,
    /// The optimizer slots, which are the columns after the weights. Each has values for every key.
    pub(crate) slots: Vec<Slot>,
    pub(crate) ids: SmallVec<[SlotId; 2]>,
    pub(crate) counts: Counts,
    /// The switch of optimizers whose versions have all begun their counts here.
    counted_switch: Option<u64>,
    /// The block's copy-on-write snapshot, while it is being saved.
    pub(crate) frozen: Option<Box<Frozen>>,
    /// The changes since the last checkpoint, if the job saves increments.
    increment: Option<Box<Increment>>,
    /// The block's size and that of its next step of growth, as charged to the budget.
    pub(crate) bytes: u64,
    next_growth: u64,
    /// The bytes of the log that staged pushes have claimed for their results.
    pub(crate) logged: Option<Arc<AtomicUsize>>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Counts {
    /// The parameter's updates under all versions of its optimizer, as this shard knows them.
    pub(crate) updates: u64,
    /// For each [`Layout::origin`], the number of updates before its own count began.
    uncounted: SmallVec<[(VersionId, u64); 1]>,
    /// Whether the parameter got values from a checkpoint.
    pub(crate) is_restored: bool,
}

impl Counts {
    /// The number of updates before the update count of `layout` began, if it has begun.
    fn before(&self, layout: &Layout) -> Option<u64> {
        self.uncounted.iter().find(|(origin, _)| *origin == layout.origin).map(|it| it.1)
    }

    /// As [`Self::before`], but begins the count with the latest update if it has not begun.
    fn begin(&mut self, layout: &Layout) -> u64 {
        self.before(layout).unwrap_or_else(|| {
            let uncounted = self.updates.saturating_sub(1);
            self.uncounted.push((layout.origin, uncounted));
            uncounted
        })
    }
}

#[expect(clippy::large_enum_variant, reason = "a table behind a pointer costs a step a cache miss")]
pub(crate) enum Values {
    Table(Table),
    Dense(Dense),
}

impl Block {
    pub(crate) fn new(schema: &Arc<Schema>) -> Self {
        let Schema { parameter, versions_of, .. } = &**schema;
        let table = parameter.is_table().then(|| Values::Table(Table::new(parameter)));
        let values = table.unwrap_or_else(|| Values::Dense(Dense::default()));
        let layout = versions_of.top();
        let counts =
            Counts { updates: 0, uncounted: smallvec![(layout.origin, 0)], is_restored: false };
        let mut block = Self {
            schema: schema.clone(),
            values,
            slots: Vec::with_capacity(layout.slots.len()),
            ids: SmallVec::new(),
            counts,
            counted_switch: None,
            frozen: None,
            increment: None,
            bytes: 0,
            next_growth: 0,
            logged: None,
        };
        block.arrange(&layout.ids, &layout.slots);
        block
    }

    /// The update count that the version of `layout` has for update number `updates`.
    pub(crate) fn count(&mut self, layout: &Layout, updates: u64) -> u64 {
        let uncounted = self.counts.begin(layout);
        // In async mode, the rest of a push can come after a swap.
        updates.saturating_sub(uncounted).max(1)
    }

    /// Counts a sync step in which any trainer pushed to the parameter, and returns its number.
    pub(crate) fn count_step(&mut self) -> u64 {
        let Self { schema, counts, .. } = self;
        counts.updates += 1;
        // An update count begins in the same step on every shard, with or without a gradient
        // there, and also for a version that was replaced before it ever ran.
        let switch = schema.versions_of.switches();
        if self.counted_switch.replace(switch) != Some(switch) {
            schema.versions_of.each(|layout| _ = counts.begin(layout));
        }
        counts.updates
    }

    /// The update count that the version of `layout` has reached.
    pub(crate) fn counted(&self, layout: &Layout) -> u64 {
        self.counts.before(layout).map_or(0, |it| self.counts.updates.saturating_sub(it))
    }

    /// Takes the counts of the shard's owner.
    pub(crate) fn set_counts(&mut self, counts: Counts) {
        (self.counts, self.counted_switch) = (counts, None);
    }

    /// Sets the update count of `layout` to `updates`.
    pub(crate) fn set_counted(&mut self, layout: &Layout, updates: u64) {
        self.count(layout, self.counts.updates);
        self.counts.updates = self.counts.before(layout).unwrap_or(0).saturating_add(updates);
    }

    pub(crate) fn table(&self) -> Option<&Table> {
        match &self.values {
            Values::Table(table) => Some(table),
            Values::Dense(_) => None,
        }
    }

    pub(crate) fn row_counts(&mut self) -> Option<&mut RowCounts> {
        match &mut self.values {
            Values::Table(table) => Some(&mut table.counts),
            Values::Dense(_) => None,
        }
    }

    /// The number of stored rows or slices.
    pub(crate) fn keys(&self) -> usize {
        match &self.values {
            Values::Table(table) => table.index.len(),
            Values::Dense(dense) => dense.slices().len(),
        }
    }

    /// Each key's row or slice number, or [`ABSENT`]. A key keeps its place while it is stored.
    pub(crate) fn places(&self, keys: &[u64]) -> Vec<Row> {
        match &self.values {
            Values::Table(table) => table.find(keys, 0),
            Values::Dense(dense) => {
                let place = |key| if dense.0.contains_key(key) { *key as Row } else { ABSENT };
                keys.iter().map(place).collect()
            }
        }
    }

    /// One stage of a walk, as keys and places. Stages from 0 up visit every key that stays.
    pub(crate) fn walk(&self, stage: usize) -> Option<Vec<(u64, Row)>> {
        match &self.values {
            Values::Table(table) => table.index.entries(stage),
            Values::Dense(dense) => {
                (stage == 0).then(|| dense.0.keys().map(|&key| (key, key as Row)).collect())
            }
        }
    }

    /// Reads `columns` of some stored rows, or of one slice.
    pub(crate) fn read(&self, entries: &[(u64, Row)], columns: &[usize]) -> RowBatch {
        let (keys, rows): (Vec<_>, Vec<_>) = entries.iter().copied().unzip();
        let read = |&column: &usize| match &self.values {
            Values::Table(table) => {
                let column = &table.columns[column];
                rows.iter().for_each(|&row| column.prefetch(row));
                let mut values = vec![0.0; rows.len() * column.width()];
                column.gather(&rows, &mut values);
                values
            }
            Values::Dense(dense) => dense.0[&keys[0]][column].clone(),
        };
        let usage = self.table().and_then(|table| table.usage.as_ref());
        let steps = usage.iter().flat_map(|it| rows.iter().map(|&row| it.step_of(row))).collect();
        RowBatch { columns: columns.iter().map(read).collect(), keys, steps }
    }

    /// Refuses a slice that has no initial values; any row is usable. A client waits for initial
    /// values, so a replica that lacks them was superseded before they came.
    pub(crate) fn check_present(&self, keys: &[u64]) -> Result<(), Refusal> {
        match &self.values {
            Values::Dense(dense) if !keys.iter().all(|key| dense.0.contains_key(key)) => {
                Err(Refusal::StaleMap)
            }
            _ => Ok(()),
        }
    }

    /// Copies the weights of `keys` into `to`, which must have room for them.
    pub(crate) fn pull(&self, keys: &[u64], to: &mut [f32]) {
        match &self.values {
            Values::Table(table) => table.pull((keys, &table.find(keys, 1)), &self.schema, to),
            Values::Dense(dense) => dense.pull(keys, to),
        }
    }

    /// Sets the first columns of rows or of one slice. A new key's other slots get initial values.
    pub(crate) fn put(&mut self, records: RowBatch, memory: &mut Reservation) {
        self.preserve(&records.keys, memory);
        let places = match &mut self.values {
            Values::Table(table) => table.put(&records, &self.slots),
            Values::Dense(dense) => {
                dense.put(records.keys[0], records.columns, &self.slots);
                vec![records.keys[0] as Row]
            }
        };
        self.note_changed(places);
        self.recount(memory);
    }

    /// Stores weights without slots, as last used in `step`.
    pub(crate) fn put_weights(
        &mut self,
        (keys, weights): (Vec<u64>, Vec<f32>),
        step: u64,
        memory: &mut Reservation,
        changes_out: &mut ChangeBuffer,
    ) {
        if !keys.is_empty() {
            let steps = self.table().map_or(Vec::new(), |table| table.steps_for(&keys, step));
            let (parameter, columns) = (&self.schema.parameter, vec![weights]);
            changes_out
                .add(|| Change::stored(parameter, (&[], &[]), &keys, [&columns[0][..]], &steps));
            changes_out.journal.note(parameter.id(), &keys);
            self.put(RowBatch { keys, columns, steps }, memory);
        }
    }

    /// Removes the rows of `ids`, skipping ids that have none.
    pub(crate) fn remove(
        &mut self,
        ids: &[u64],
        memory: &mut Reservation,
        changes_out: &mut ChangeBuffer,
    ) {
        if ids.is_empty() {
            return;
        }
        changes_out.add(|| Change::removed(&self.schema.parameter, ids));
        changes_out.journal.note(self.schema.parameter.id(), ids);
        self.preserve(ids, memory);
        self.note_removed(ids, memory.budget());
        if let Values::Table(table) = &mut self.values {
            table.remove(ids);
        }
        self.recount(memory);
    }

    /// Drops the rows that are too old once `steps` are over, and the oldest beyond `max_rows`.
    /// Returns their ids.
    pub(crate) fn evict(
        &mut self,
        (steps, max_rows): (u64, u64),
        memory: &mut Reservation,
        changes_out: &mut ChangeBuffer,
    ) -> Vec<u64> {
        let Values::Table(Table { index, usage: Some(usage), counts, .. }) = &mut self.values
        else {
            return Vec::new();
        };
        let lifetime = self.schema.parameter.storage().evict_after;
        let oldest = lifetime.map_or(0, |lifetime| steps.saturating_sub(lifetime));
        let excess = (index.len() as u64).saturating_sub(max_rows) as usize;
        let victims = usage.victims(oldest, excess, index);
        counts.evicted += victims.len() as u64;
        self.remove(&victims, memory, changes_out);
        victims
    }
}
