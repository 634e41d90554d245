//! One shard's share of one parameter, of either kind.

mod slots;

use std::collections::BTreeMap;

use sateen_model::{Parameter, Refusal, Slot, VersionId};

use crate::budget::Reservation;
use crate::dense::Dense;
use crate::index::MAX_ROWS;
use crate::lineup::SlotId;
use crate::schema::column_widths;
use crate::table::Table;
use crate::worker::{Attempt, Halt, Kernel, Update};
use crate::{ApplyError, Layout, Schema};

pub(crate) struct Block {
    pub(crate) values: Values,
    /// What the columns after the weights hold. Each has values for every key.
    slots: Vec<Slot>,
    ids: Vec<SlotId>,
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
    pub(crate) fn new(Schema { parameter, lineup, .. }: &Schema) -> Self {
        let table = parameter.is_table().then(|| Values::Table(Table::new(parameter.width())));
        let values = table.unwrap_or_else(|| Values::Dense(Dense::default()));
        let (layout, (slots, ids)) = (lineup.top(), Default::default());
        let uncounted = [(layout.origin, 0)].into();
        let mut block = Self { values, slots, ids, updates: 0, uncounted };
        block.arrange(parameter, &layout);
        block
    }

    /// The update count that the version of `layout` has for update number `updates`.
    pub(crate) fn count(&mut self, layout: &Layout, updates: u64) -> u64 {
        let uncounted = self.uncounted.entry(layout.origin).or_insert(self.updates - 1);
        // In async mode, the rest of a push can come after a swap.
        updates.saturating_sub(*uncounted).max(1)
    }

    /// The update count that the version of `layout` has reached.
    pub(crate) fn counted(&self, layout: &Layout) -> u64 {
        self.uncounted.get(&layout.origin).map_or(0, |uncounted| self.updates - uncounted)
    }

    /// The memory that storing `keys` takes.
    fn bytes_of(&self, parameter: &Parameter, keys: &[u64]) -> u64 {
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

    pub(crate) fn holds(&self, key: u64) -> bool {
        match &self.values {
            Values::Table(table) => table.holds(key),
            Values::Dense(dense) => dense.holds(key),
        }
    }

    /// Any row can be read and updated, but a slice only once it has initial values.
    pub(crate) fn check_present(&self, schema: &Schema, keys: &[u64]) -> Result<(), Refusal> {
        match &self.values {
            Values::Dense(dense) if !keys.iter().all(|&key| dense.holds(key)) => {
                Err(schema.parameter.invalid("it has no initial values yet"))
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
    ) -> Result<(), ApplyError> {
        let Schema { parameter, lineup, .. } = update.schema;
        loop {
            let (layout, sampler) = lineup.running();
            memory.add(self.arrange(parameter, &layout));
            let (count, before) = (self.count(&layout, update.updates), self.keys());
            let attempt = Attempt { update, layout: &layout, sampler: sampler.as_deref(), count };
            let applied = match &mut self.values {
                Values::Dense(dense) => dense.apply(&attempt, kernel),
                Values::Table(table) => table.apply(&attempt, &self.slots, kernel),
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

    /// Stores whole rows, or one whole slice. Slots beyond `columns` start fresh.
    pub(crate) fn insert(
        &mut self,
        schema: &Schema,
        keys: &[u64],
        mut columns: Vec<Vec<f32>>,
        memory: &mut Reservation,
    ) -> Result<(), Refusal> {
        let (parameter, width) = (&schema.parameter, schema.parameter.width());
        let (bytes, rows) = (self.bytes_of(parameter, keys), columns[0].len() / width);
        let _room =
            self.reserve(schema, keys, if parameter.is_table() { 0 } else { bytes }, memory)?;
        let fresh = self.slots[columns.len() - 1..].iter();
        columns.extend(fresh.map(|slot| vec![slot.initial; rows * slot.width(width)]));
        match &mut self.values {
            Values::Table(table) => table.insert(keys, &columns),
            Values::Dense(dense) => dense.insert(keys[0], columns),
        }
        memory.add(bytes);
        Ok(())
    }
}
