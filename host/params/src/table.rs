//! One shard's rows of one table.

use sateen_model::{SLICE_VALUES, Slot};

use crate::Schema;
use crate::column::Column;
use crate::index::{Index, Row};
use crate::worker::{Attempt, Halt, Kernel, Stored, Update};

/// Values in one optimizer call: enough to hide its fixed cost, few enough to stay in the cache.
const BATCH_VALUES: usize = SLICE_VALUES;
/// How many lookups ahead an index cell is asked for.
const LOOKAHEAD: usize = 16;

pub(crate) struct Table {
    index: Index,
    /// The weights, then each of the block's slots.
    pub(crate) columns: Vec<Column>,
}

impl Table {
    pub(crate) fn new(width: usize) -> Self {
        Self { index: Index::new(), columns: vec![Column::new(width)] }
    }

    pub(crate) fn rows(&self) -> usize {
        self.index.rows()
    }

    pub(crate) fn holds(&self, id: u64) -> bool {
        self.index.find(id).is_some()
    }

    /// Looks up `ids`, and starts loading their rows of `columns`.
    fn find(&self, ids: &[u64], columns: &[Column], rows: &mut Vec<Option<Row>>) {
        ids.iter().take(LOOKAHEAD).for_each(|&id| self.index.prefetch(id));
        rows.clear();
        rows.extend(ids.iter().enumerate().map(|(place, &id)| {
            if let Some(&ahead) = ids.get(place + LOOKAHEAD) {
                self.index.prefetch(ahead);
            }
            let row = self.index.find(id)?;
            columns.iter().for_each(|column| column.prefetch(row));
            Some(row)
        }));
    }

    fn gather_weights(
        &self,
        schema: &Schema,
        ids: &[u64],
        rows: &[Option<Row>],
        to: &mut Vec<f32>,
    ) {
        for (&id, row) in ids.iter().zip(rows) {
            if let Some(row) = *row {
                to.extend_from_slice(self.columns[0].row(row));
            } else {
                let start = to.len();
                to.resize(start + schema.parameter.width(), 0.0);
                schema.initial_row(id, &mut to[start..]);
            }
        }
    }

    /// Appends the weights of `ids`, and stores nothing.
    pub(crate) fn pull(&self, schema: &Schema, ids: &[u64], to: &mut Vec<f32>) {
        let mut rows = Vec::new();
        for ids in ids.chunks(batch_rows(schema)) {
            self.find(ids, &self.columns[..1], &mut rows);
            self.gather_weights(schema, ids, &rows, to);
        }
    }

    /// A new row is stored only with the optimizer's checked result for it.
    ///
    /// `slots` are all of the block's, of which the attempt's come first.
    pub(crate) fn apply(
        &mut self,
        attempt: &Attempt<'_>,
        slots: &[Slot],
        kernel: &mut Kernel,
        stored: &mut Stored<'_>,
    ) -> Result<(), Halt> {
        let Update { schema, keys, gradients, .. } = attempt.update;
        let (width, used) = (schema.parameter.width(), 1 + attempt.layout.slots.len());
        let Kernel { optimizers, columns, rows, .. } = kernel;
        if columns.len() < used {
            columns.resize(used, Vec::new());
        }
        let columns = &mut columns[..used];

        let batch = batch_rows(schema);
        let batches = (0..).step_by(batch).zip(keys.chunks(batch));
        for ((start, ids), gradients) in batches.zip(gradients.chunks(batch * width)) {
            self.find(ids, &self.columns[..used], rows);
            columns.iter_mut().for_each(Vec::clear);
            self.gather_weights(schema, ids, rows, &mut columns[0]);
            for ((slot, stored), to) in
                attempt.layout.slots.iter().zip(&self.columns[1..]).zip(&mut columns[1..])
            {
                for row in rows.iter() {
                    match *row {
                        Some(row) => to.extend_from_slice(stored.row(row)),
                        None => to.resize(to.len() + slot.width(width), slot.initial),
                    }
                }
            }
            let result = attempt.run(optimizers, (start, ids), columns, gradients)?;
            self.store(ids, rows, result, slots);
            stored(ids, result);
        }
        Ok(())
    }

    /// Sets the first `columns` of `ids`, which are at `rows`. New rows begin any others afresh.
    fn store(
        &mut self,
        ids: &[u64],
        rows: &mut [Option<Row>],
        columns: &[Vec<f32>],
        slots: &[Slot],
    ) {
        let (before, used) = (self.rows(), columns.len());
        for (row, &id) in rows.iter_mut().zip(ids) {
            row.get_or_insert_with(|| self.index.insert(id));
        }
        self.scatter(rows, columns);
        for (idle, slot) in self.columns[used..].iter_mut().zip(&slots[used - 1..]) {
            idle.fill(before..self.index.rows(), slot.initial);
        }
    }

    fn scatter(&mut self, rows: &[Option<Row>], columns: &[Vec<f32>]) {
        for (stored, values) in self.columns.iter_mut().zip(columns) {
            for (row, values) in rows.iter().flatten().zip(values.chunks_exact(stored.width())) {
                stored.set(*row, values);
            }
        }
    }

    /// Sets the first `columns` of rows that it may or may not hold. `slots` are all of the block's.
    pub(crate) fn put(&mut self, ids: &[u64], columns: &[Vec<f32>], slots: &[Slot]) {
        let mut rows = Vec::with_capacity(ids.len());
        self.find(ids, &self.columns[..columns.len()], &mut rows);
        self.store(ids, &mut rows, columns, slots);
    }

    /// Those of `ids` that are stored.
    pub(crate) fn rows_of(&self, ids: &[u64]) -> impl Iterator<Item = Row> + use<> {
        let mut rows = Vec::with_capacity(ids.len());
        self.find(ids, &[], &mut rows);
        rows.into_iter().flatten()
    }

    /// By row.
    pub(crate) fn ids(&self) -> Vec<u64> {
        self.index.ids()
    }
}

fn batch_rows(schema: &Schema) -> usize {
    (BATCH_VALUES / schema.parameter.width()).max(1)
}
