//! One shard's rows of one table.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use sateen_checkpoint::RowBatch;
use sateen_model::{Parameter, Precision, SLICE_VALUES, Slot};

use crate::Schema;
use crate::block::ALLOCATION_BYTES;
use crate::budget::Claim;
use crate::column::Column;
use crate::eviction::LastUses;
use crate::index::{ABSENT, Index, Row};
use crate::worker::{Attempt, Halt, Kernel, Stored, Update};

/// Values in one optimizer call: enough to hide its fixed cost, few enough to stay in the cache.
const BATCH_VALUES: usize = SLICE_VALUES;
/// Saves keep a few bits for each row, which are less than one part in this many of the index.
const BITS_SHARE: usize = 32;

pub(crate) struct Table {
    pub(crate) index: Index,
    /// The weights, then each of the block's slots.
    pub(crate) columns: Vec<Column>,
    /// The number of rows in the columns, and the free rows among them, which no id has.
    pub(crate) places: usize,
    pub(crate) free: Vec<Row>,
    /// How many free rows are promised to pushes, and how many new rows beyond `places`.
    claimed: Arc<AtomicUsize>,
    coming: Arc<AtomicUsize>,
    /// Each row's last use, if the table evicts rows.
    pub(crate) usage: Option<LastUses>,
}

impl Table {
    pub(crate) fn new(parameter: &Parameter) -> Self {
        let storage = parameter.storage();
        let columns = vec![Column::new(parameter.width(), storage.dtype)];
        let usage = storage.evicts().then(LastUses::new);
        let (places, free, claimed, coming) = Default::default();
        Self { index: Index::new(), columns, places, free, claimed, coming, usage }
    }

    pub(crate) fn bytes(&self) -> usize {
        let columns: usize = self.columns.iter().map(Column::bytes).sum();
        let usage = self.usage.as_ref().map_or(0, LastUses::bytes);
        let index = self.index.bytes() + self.index.bytes() / BITS_SHARE;
        let free = self.free.capacity() * size_of::<Row>();
        columns + usage + index + free + Self::bookkeeping(self.columns.len())
    }

    /// The fixed bytes of a table with `columns` columns, whatever rows it has.
    pub(crate) fn bookkeeping(columns: usize) -> usize {
        size_of::<Self>()
            + 8 * ALLOCATION_BYTES
            + columns * (size_of::<Column>() + 6 * ALLOCATION_BYTES)
    }

    /// The most bytes that a few more rows can take. The index can double at once, since all its
    /// segments fill up together.
    pub(crate) fn next_growth(&self) -> usize {
        let columns: usize = self.columns.iter().map(Column::next_growth).sum();
        columns + self.index.bytes() + self.usage.as_ref().map_or(0, LastUses::next_growth)
    }

    /// The bytes that rows for the new `ids` add, after those that other messages have claimed.
    /// Evicted rows are used first. It adds its own claims to `claims`.
    pub(crate) fn growth(&self, ids: &[u64], claims: &mut Vec<Claim>) -> usize {
        let reused = Claim::up_to(ids.len(), self.free.len(), &self.claimed);
        let (ids, others) = (&ids[reused.amount..], self.coming.load(Relaxed));
        claims.extend([reused, Claim::up_to(ids.len(), usize::MAX, &self.coming)]);
        let (from, to) = (self.places + others, self.places + others + ids.len());
        let columns: usize = self.columns.iter().map(|column| column.growth(from, to)).sum();
        let usage = self.usage.as_ref().map_or(0, |usage| usage.growth(from, to));
        columns + usage + self.index.growth(ids, others)
    }

    /// Looks up `ids`, and prefetches the first `columns` columns of their rows.
    pub(crate) fn find(&self, ids: &[u64], columns: usize, rows: &mut Vec<Row>) {
        match &self.columns[..columns] {
            [] => self.index.find(ids, rows, drop),
            [weights] => self.index.find(ids, rows, |row| weights.prefetch(row)),
            all => self.index.find(ids, rows, |row| all.iter().for_each(|it| it.prefetch(row))),
        }
    }

    fn gather_weights(&self, schema: &Schema, ids: &[u64], rows: &[Row], to: &mut [f32]) {
        self.columns[0].gather(rows, to);
        if rows.contains(&ABSENT) {
            let initial = schema.initial();
            for ((&id, _), to) in absent(ids.iter().zip(rows), to, self.columns[0].width()) {
                initial.fill(id, to);
            }
        }
    }

    /// Copies the weights of `ids`, and stores nothing.
    pub(crate) fn pull(&self, schema: &Schema, ids: &[u64], to: &mut [f32]) {
        let (mut rows, batch) = (Vec::new(), batch_rows(schema));
        for (ids, to) in ids.chunks(batch).zip(to.chunks_mut(batch * schema.parameter.width())) {
            self.find(ids, 1, &mut rows);
            self.gather_weights(schema, ids, &rows, to);
        }
    }

    /// Runs the optimizer in batches. A new row is stored only with its checked result.
    ///
    /// `slots` are all of the block's slots, and those of the attempt's version come first.
    pub(crate) fn apply(
        &mut self,
        attempt: &Attempt<'_>,
        slots: &[Slot],
        kernel: &mut Kernel,
        stored: &mut Stored<'_>,
    ) -> Result<(), Halt> {
        let Update { schema, keys, gradients, used: step, moment, .. } = attempt.update;
        let (width, used) = (schema.parameter.width(), 1 + attempt.layout.slots.len());
        let Kernel { optimizers, columns, rows, .. } = kernel;
        if columns.len() < used {
            columns.resize(used, Vec::new());
        }
        let columns = &mut columns[..used];

        let (batch, dtype) = (batch_rows(schema), schema.parameter.storage().dtype);
        let batches = (0..).step_by(batch).zip(keys.chunks(batch));
        for ((start, ids), gradients) in batches.zip(gradients.chunks(batch * width)) {
            self.find(ids, used, rows);
            for (column, to) in self.columns.iter().zip(columns.iter_mut()) {
                to.resize(ids.len() * column.width(), 0.0);
            }
            self.gather_weights(schema, ids, rows, &mut columns[0]);
            let own = self.columns[1..].iter().zip(&attempt.layout.slots);
            for ((column, slot), to) in own.zip(&mut columns[1..]) {
                column.gather(rows, to);
                if rows.contains(&ABSENT) {
                    let fresh = absent(ids.iter().zip(&*rows), to, column.width());
                    fresh.for_each(|(_, to)| to.fill(slot.initial));
                }
            }
            let result = attempt.run(optimizers, (start, ids), columns, gradients)?;
            if dtype != Precision::Float32 {
                dtype.round_randomly(&mut result[0], width, &schema.noise(ids, moment));
            }
            let steps = self.steps_for(ids, step);
            self.store((ids, rows), result, &steps, slots);
            stored(ids, result, &steps);
        }
        Ok(())
    }

    /// The steps to record as the last use of `ids`. Empty unless the table evicts.
    pub(crate) fn steps_for(&self, ids: &[u64], step: u64) -> Vec<u64> {
        self.usage.as_ref().map_or(Vec::new(), |_| vec![step; ids.len()])
    }

    /// Sets the first `columns` of `ids`, at `rows`. A new row's other slots get initial values.
    fn store(
        &mut self,
        (ids, rows): (&[u64], &mut [Row]),
        columns: &[Vec<f32>],
        steps: &[u64],
        slots: &[Slot],
    ) {
        let untidy = self.usage.as_mut().map(|usage| {
            let present = rows.iter().filter(|&&row| row != ABSENT);
            present.clone().for_each(|&row| usage.steps.prefetch(row));
            Vec::from_iter(present.filter_map(|&row| usage.leave(row)))
        });
        if rows.contains(&ABSENT) {
            self.add(ids, rows, &slots[columns.len() - 1..]);
        }
        self.columns.iter_mut().zip(columns).for_each(|(to, values)| to.scatter(rows, values));
        if let Some((usage, untidy)) = self.usage.as_mut().zip(untidy) {
            usage.enter(ids, rows, steps);
            usage.tidy(untidy, &self.index);
        }
    }

    /// Gives a row to each of `ids` that has none. `idle` are the last slots, which start fresh.
    fn add(&mut self, ids: &[u64], rows: &mut [Row], idle: &[Slot]) {
        let mut added = Vec::with_capacity(if idle.is_empty() { 0 } else { ids.len() });
        for (&id, row) in ids.iter().zip(rows).filter(|(_, row)| **row == ABSENT) {
            *row = self.free.pop().unwrap_or_else(|| {
                self.places += 1;
                self.places as Row - 1
            });
            self.index.insert(id, *row);
            added.extend((!idle.is_empty()).then_some(*row));
        }
        let steps = self.usage.iter_mut().map(|usage| &mut usage.steps);
        self.columns.iter_mut().chain(steps).for_each(|column| column.make_room(self.places));
        for (column, slot) in self.columns.iter_mut().rev().zip(idle.iter().rev()) {
            column.fill(added.iter().copied(), slot.initial);
        }
    }

    /// Sets the first columns of distinct rows, and adds any row that is missing. `slots` are all
    /// of the block's slots.
    pub(crate) fn put(&mut self, RowBatch { keys, columns, steps }: &RowBatch, slots: &[Slot]) {
        let mut rows = Vec::new();
        self.find(keys, columns.len(), &mut rows);
        self.store((keys, &mut rows), columns, steps, slots);
    }

    /// Removes `ids`, and frees their rows for the next new ids.
    pub(crate) fn remove(&mut self, ids: &[u64]) {
        let kept = self.free.len();
        self.free.extend(ids.iter().filter_map(|&id| self.index.remove(id)));
        if let Some(usage) = &mut self.usage {
            let untidy = self.free[kept..].iter().filter_map(|&row| usage.leave(row)).collect();
            usage.tidy(untidy, &self.index);
        }
    }
}

/// The entries that have no row, each with its share of `values`.
fn absent<'a>(
    entries: impl Iterator<Item = (&'a u64, &'a Row)>,
    values: &mut [f32],
    width: usize,
) -> impl Iterator<Item = ((&'a u64, &'a Row), &mut [f32])> {
    entries.zip(values.chunks_exact_mut(width)).filter(|((_, row), _)| **row == ABSENT)
}

fn batch_rows(schema: &Schema) -> usize {
    (BATCH_VALUES / schema.parameter.width()).max(1)
}
