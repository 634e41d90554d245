//! One shard's share of one parameter, of either kind.

use sateen_model::Refusal;

use crate::budget::Reservation;
use crate::dense::Dense;
use crate::index::MAX_ROWS;
use crate::table::Table;
use crate::worker::{Kernel, Update};
use crate::{ApplyError, Schema};

pub(crate) struct Block {
    pub(crate) values: Values,
    /// The parameter's update count, as this shard knows it.
    pub(crate) updates: u64,
}

pub(crate) enum Values {
    Table(Table),
    Dense(Dense),
}

impl Block {
    pub(crate) fn new(schema: &Schema) -> Self {
        let table = schema.parameter.is_table().then(|| Values::Table(Table::new(schema)));
        Self { values: table.unwrap_or_else(|| Values::Dense(Dense::default())), updates: 0 }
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
        memory.another(extra + schema.bytes_of(keys), parameter).or_else(|_| {
            let new: Vec<u64> = keys.iter().copied().filter(|&id| !table.holds(id)).collect();
            memory.another(extra + schema.bytes_of(&new), parameter)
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

    /// Counts any new rows in `memory`.
    pub(crate) fn apply(
        &mut self,
        update: Update<'_>,
        kernel: &mut Kernel,
        memory: &mut Reservation,
    ) -> Result<(), ApplyError> {
        match &mut self.values {
            Values::Dense(dense) => dense.apply(update, kernel),
            Values::Table(table) => {
                let before = table.rows();
                let applied = table.apply(update, kernel);
                memory.add(update.schema.bytes_of(&update.keys[..table.rows() - before]));
                applied
            }
        }
    }

    /// Stores whole rows, or one whole slice.
    pub(crate) fn insert(
        &mut self,
        schema: &Schema,
        keys: &[u64],
        columns: Vec<Vec<f32>>,
        memory: &mut Reservation,
    ) -> Result<(), Refusal> {
        let bytes = schema.bytes_of(keys);
        let _room = self.reserve(
            schema,
            keys,
            if schema.parameter.is_table() { 0 } else { bytes },
            memory,
        )?;
        match &mut self.values {
            Values::Table(table) => table.insert(keys, &columns),
            Values::Dense(dense) => dense.insert(keys[0], columns),
        }
        memory.add(bytes);
        Ok(())
    }
}
