//! One shard's share of one parameter, of either kind.

mod frozen;
mod slots;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use sateen_model::{Layout, Parameter, Refusal, Slot, SlotId, VersionId};
use serde::{Deserialize, Serialize};

use crate::budget::Reservation;
use crate::dense::Dense;
use crate::index::{MAX_ROWS, Row};
use crate::journal::Journal;
use crate::schema::column_widths;
use crate::shard::Change;
use crate::table::Table;
use crate::worker::{Attempt, Halt, Kernel, Update};
use crate::{ApplyError, Schema};
use frozen::Frozen;
pub(crate) use frozen::run_keys;

pub(crate) struct Block {
    pub(crate) schema: Arc<Schema>,
    pub(crate) values: Values,
    /// What the columns after the weights hold. Each has values for every key.
    pub(crate) slots: Vec<Slot>,
    pub(crate) ids: Vec<SlotId>,
    pub(crate) counts: Counts,
    /// While it is saved.
    pub(crate) frozen: Option<Frozen>,
}

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Counts {
    /// The parameter's updates under all versions of its optimizer, as this shard knows them.
    pub(crate) updates: u64,
    /// Those before an update count began, by its origin.
    uncounted: BTreeMap<VersionId, u64>,
}

pub(crate) enum Values {
    Table(Table),
    Dense(Dense),
}

impl Block {
    pub(crate) fn new(schema: &Arc<Schema>) -> Self {
        let Schema { parameter, lineup, .. } = &**schema;
        let table = parameter.is_table().then(|| Values::Table(Table::new(parameter.width())));
        let values = table.unwrap_or_else(|| Values::Dense(Dense::default()));
        let (layout, (slots, ids, frozen)) = (lineup.top(), Default::default());
        let counts = Counts { updates: 0, uncounted: [(layout.origin, 0)].into() };
        let mut block = Self { schema: schema.clone(), values, slots, ids, counts, frozen };
        block.arrange(&layout.ids, &layout.slots);
        block
    }

    /// The update count that the version of `layout` has for update number `updates`.
    pub(crate) fn count(&mut self, layout: &Layout, updates: u64) -> u64 {
        let Counts { updates: all, uncounted } = &mut self.counts;
        let uncounted = uncounted.entry(layout.origin).or_insert(all.saturating_sub(1));
        // In async mode, the rest of a push can come after a swap.
        updates.saturating_sub(*uncounted).max(1)
    }

    /// The update count that the version of `layout` has reached.
    pub(crate) fn counted(&self, layout: &Layout) -> u64 {
        let Counts { updates, uncounted } = &self.counts;
        uncounted.get(&layout.origin).map_or(0, |&uncounted| updates.saturating_sub(uncounted))
    }

    /// The memory that storing `keys` takes.
    pub(crate) fn bytes_of(&self, parameter: &Parameter, keys: &[u64]) -> u64 {
        /// A row's share of an index that has just doubled.
        const INDEX_BYTES: usize = 32;

        let row = column_widths(parameter, &self.slots).sum::<usize>() * size_of::<f32>();
        let rows = parameter.values_of(keys) / parameter.width();
        (rows * row + keys.len() * INDEX_BYTES) as u64
    }

    /// The rows or slices that are stored.
    pub(crate) fn keys(&self) -> usize {
        match &self.values {
            Values::Table(table) => table.rows(),
            Values::Dense(dense) => dense.slices().len(),
        }
    }

    /// The keys, in the order of their places. A row keeps its place.
    pub(crate) fn list(&self) -> Vec<u64> {
        match &self.values {
            Values::Table(table) => table.ids(),
            Values::Dense(dense) => dense.slices().map(|(key, _)| key).collect(),
        }
    }

    /// One column of the keys at `places` of a [list](Self::list).
    pub(crate) fn read(&self, list: &[u64], places: Range<usize>, column: usize) -> Vec<f32> {
        let mut values = Vec::new();
        match &self.values {
            Values::Table(table) => {
                let column = &table.columns[column];
                values.reserve_exact(places.len() * column.width());
                places.for_each(|row| values.extend_from_slice(column.row(row as Row)));
            }
            Values::Dense(dense) => {
                list[places].iter().for_each(|key| values.extend_from_slice(&dense.0[key][column]));
            }
        }
        values
    }

    pub(crate) fn holds(&self, key: u64) -> bool {
        match &self.values {
            Values::Table(table) => table.holds(key),
            Values::Dense(dense) => dense.holds(key),
        }
    }

    /// Any row can be read and updated, but a slice only once it has initial values. A client
    /// waits for those, so a copy that lacks them was superseded before they came.
    pub(crate) fn check_present(&self, keys: &[u64]) -> Result<(), Refusal> {
        match &self.values {
            Values::Dense(dense) if !keys.iter().all(|&key| dense.holds(key)) => {
                Err(Refusal::StaleMap)
            }
            _ => Ok(()),
        }
    }

    /// Reserves `extra` bytes, and room for the rows that updating `keys` would add.
    pub(crate) fn reserve(
        &self,
        schema: &Schema,
        keys: &[u64],
        extra: u64,
        memory: &Reservation,
    ) -> Result<Reservation, Refusal> {
        let parameter = &schema.parameter;
        let Values::Table(table) = &self.values else { return memory.another(extra, parameter) };
        // Half, because other staged parts may add rows too.
        if table.rows() + keys.len() > MAX_ROWS / 2 {
            return Err(Refusal::Failed(format!(
                "{parameter} has too many rows; raise `servers.shards`"
            )));
        }
        // Counting the new rows costs a lookup each, so do it only when memory is short.
        memory.another(extra + self.bytes_of(parameter, keys), parameter).or_else(|_| {
            let new: Vec<u64> = keys.iter().copied().filter(|&id| !table.holds(id)).collect();
            memory.another(extra + self.bytes_of(parameter, &new), parameter)
        })
    }

    pub(crate) fn pull(&self, schema: &Schema, keys: &[u64]) -> Vec<f32> {
        let mut values = Vec::with_capacity(schema.parameter.values_of(keys));
        match &self.values {
            Values::Table(table) => table.pull(schema, keys, &mut values),
            Values::Dense(dense) => dense.pull(keys, &mut values),
        }
        values
    }

    /// Counts any new rows in `memory`. If a version faults, the one before it applies the rest.
    pub(crate) fn apply(
        &mut self,
        mut update: Update<'_>,
        kernel: &mut Kernel,
        memory: &mut Reservation,
        journal: &mut Journal,
    ) -> Result<(), ApplyError> {
        let Schema { parameter, lineup, .. } = update.schema;
        self.preserve(update.keys, memory);
        loop {
            let (layout, sampler) = lineup.running();
            memory.add(self.arrange(&layout.ids, &layout.slots));
            let (count, before) = (self.count(&layout, update.updates), self.keys());
            let attempt = Attempt { update, layout: &layout, sampler: sampler.as_deref(), count };
            let stored = &mut |keys: &[u64], columns: &[Vec<f32>]| {
                journal
                    .add(|| Change::stored(parameter, (&layout.ids, &layout.slots), keys, columns));
            };
            let applied = match &mut self.values {
                Values::Dense(dense) => dense.apply(&attempt, kernel, stored),
                Values::Table(table) => table.apply(&attempt, &self.slots, kernel, stored),
            };
            memory.add(self.bytes_of(parameter, &update.keys[..self.keys() - before]));
            let Err(Halt { stored, fault }) = applied else { return Ok(()) };
            if !lineup.fall_back(layout.version, &fault) {
                return Err(ApplyError::Fault(fault));
            }
            kernel.has_fallen_back = true;
            update.gradients = &update.gradients[parameter.values_of(&update.keys[..stored])..];
            update.keys = &update.keys[stored..];
        }
    }

    /// Stores new rows, or one new slice, if they fit. Slots beyond `columns` start fresh.
    pub(crate) fn insert(
        &mut self,
        keys: &[u64],
        columns: Vec<Vec<f32>>,
        memory: &mut Reservation,
    ) -> Result<(), Refusal> {
        let parameter = &self.schema.parameter;
        let extra = if parameter.is_table() { 0 } else { self.bytes_of(parameter, keys) };
        let _room = self.reserve(&self.schema, keys, extra, memory)?;
        self.put(keys, columns, memory);
        Ok(())
    }

    /// Sets the first `columns` of some rows, or of one slice.
    pub(crate) fn put(&mut self, keys: &[u64], columns: Vec<Vec<f32>>, memory: &mut Reservation) {
        self.preserve(keys, memory);
        let before = self.keys();
        match &mut self.values {
            Values::Table(table) => table.put(keys, &columns, &self.slots),
            Values::Dense(dense) => dense.put(keys[0], columns, &self.slots),
        }
        memory.add(self.bytes_of(&self.schema.parameter, &keys[..self.keys() - before]));
    }
}
