//! One shard's rows of one table.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use sateen_checkpoint::RowBatch;
use sateen_model::{Parameter, RowCounts, Slot};
use sateen_rows::{ABSENT, Column, Index, Row};
use smallvec::{SmallVec, smallvec};

use crate::Schema;
use crate::block::ALLOCATION_BYTES;
use crate::budget::Claim;
use crate::eviction::LastUses;

/// Saves keep a few bits for each row, which are less than one part in this many of the index.
const BITS_SHARE: usize = 32;

pub(crate) struct Table {
    pub(crate) index: Index,
    /// The weights, then each of the block's slots.
    pub(crate) columns: SmallVec<[Column; 3]>,
    /// The number of rows in the columns, and the free rows among them, which no id has.
    pub(crate) places: usize,
    pub(crate) free: Vec<Row>,
    /// How many free rows are promised to pushes, and how many new rows beyond `places`.
    claimed: Arc<AtomicUsize>,
    coming: Arc<AtomicUsize>,
    /// Each row's last use, if the table evicts rows.
    pub(crate) usage: Option<Box<LastUses>>,
    /// Since the last census. Only a shard's owner counts.
    pub(crate) counts: RowCounts,
}

impl Table {
    pub(crate) fn new(parameter: &Parameter) -> Self {
        let storage = parameter.storage();
        let columns = smallvec![Column::new(parameter.width(), storage.dtype)];
        let usage = storage.evicts().then(|| LastUses::new().into());
        let (places, free, claimed, coming, counts) = Default::default();
        Self { index: Index::default(), columns, places, free, claimed, coming, usage, counts }
    }

    pub(crate) fn bytes(&self) -> usize {
        let columns: usize = self.columns.iter().map(Column::bytes).sum();
        let usage = self.usage.as_deref().map_or(0, LastUses::bytes);
        let index = self.index.bytes() + self.index.bytes() / BITS_SHARE;
        let free = self.free.capacity() * size_of::<Row>();
        columns + usage + index + free + Self::bookkeeping(self.columns.len())
    }

    /// The fixed bytes of a table with `columns` columns, whatever rows it has.
    pub(crate) fn bookkeeping(columns: usize) -> usize {
        size_of::<LastUses>() + (8 + 6 * columns) * ALLOCATION_BYTES
    }

    /// The most bytes that a few more rows can take. The index can double at once, since all its
    /// segments fill up together.
    pub(crate) fn next_growth(&self) -> usize {
        let columns: usize = self.columns.iter().map(Column::next_growth).sum();
        columns + self.index.bytes() + self.usage.as_deref().map_or(0, LastUses::next_growth)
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

    /// Looks up the ids of several tables, and prefetches the first `columns` columns of their rows.
    pub(crate) fn find_all<'a>(
        runs: impl Iterator<Item = (&'a Self, &'a [u64])> + Clone,
        columns: usize,
        rows: &mut Vec<Row>,
    ) {
        Index::find_all(runs.clone().map(|(table, ids)| (&table.index, ids)), rows);
        let mut rest = &rows[..];
        for (table, ids) in runs {
            let own = rest.split_off(..ids.len()).unwrap_or_default();
            table.columns[..columns].iter().for_each(|column| column.prefetch_all(own));
        }
    }

    /// As [`Self::find_all`], for any number of this table's ids.
    pub(crate) fn find(&self, ids: &[u64], columns: usize) -> Vec<Row> {
        let (mut rows, columns) = (Vec::with_capacity(ids.len()), &self.columns[..columns]);
        self.index.find(ids, &mut rows, |row| columns.iter().for_each(|it| it.prefetch(row)));
        rows
    }

    /// Copies the weights of `ids`, which are at `rows`, and stores nothing.
    pub(crate) fn pull(&self, (ids, rows): (&[u64], &[Row]), schema: &Schema, to: &mut [f32]) {
        if !self.columns[0].gather(rows, to) {
            let initial = schema.initial();
            for (&id, to) in absent(ids, rows, to, self.columns[0].width()) {
                initial.fill(id, to);
            }
        }
    }

    /// Copies the weights of `ids` and their `slots` to `columns`, from the row `start` on. The
    /// slots are the block's first ones.
    pub(crate) fn gather(
        &self,
        (ids, rows): (&[u64], &[Row]),
        schema: &Schema,
        slots: &[Slot],
        columns: &mut [Vec<f32>],
        start: usize,
    ) {
        for (place, (column, to)) in self.columns.iter().zip(columns).enumerate() {
            let to = &mut to[start * column.width()..][..ids.len() * column.width()];
            if place == 0 {
                self.pull((ids, rows), schema, to);
            } else if !column.gather(rows, to) {
                let initial = slots[place - 1].initial;
                absent(ids, rows, to, column.width()).for_each(|(_, to)| to.fill(initial));
            }
        }
    }

    /// The steps to record as the last use of `ids`. Empty unless the table evicts.
    pub(crate) fn steps_for(&self, ids: &[u64], step: u64) -> Vec<u64> {
        self.usage.as_ref().map_or(Vec::new(), |_| vec![step; ids.len()])
    }

    /// Sets the first `columns` of `ids`, at `rows`. A new row's other `slots` get initial values.
    /// Returns whether the table's size may have changed.
    pub(crate) fn store<'a>(
        &mut self,
        (ids, rows): (&[u64], &mut [Row]),
        columns: impl Iterator<Item = &'a [f32]> + Clone,
        steps: &[u64],
        slots: &[Slot],
    ) -> bool {
        let untidy = self.usage.as_mut().map(|usage| {
            let present = rows.iter().filter(|&&row| row != ABSENT);
            present.clone().for_each(|&row| usage.steps.prefetch(row));
            Vec::from_iter(present.filter_map(|&row| usage.leave(row)))
        });
        let has_new = rows.contains(&ABSENT);
        if has_new {
            self.add(ids, rows, &slots[columns.clone().count() - 1..]);
        }
        self.columns.iter_mut().zip(columns).for_each(|(to, values)| to.scatter(rows, values));
        if let Some((usage, untidy)) = self.usage.as_mut().zip(untidy) {
            usage.enter(ids, rows, steps);
            usage.tidy(untidy, &self.index);
        }
        has_new || self.usage.is_some()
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
    /// of the block's slots. Returns the rows.
    pub(crate) fn put(
        &mut self,
        RowBatch { keys, columns, steps }: &RowBatch,
        slots: &[Slot],
    ) -> Vec<Row> {
        let mut rows = self.find(keys, columns.len());
        self.store((keys, &mut rows), columns.iter().map(Vec::as_slice), steps, slots);
        rows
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

/// The ids that have no row, each with its share of `values`.
fn absent<'a>(
    ids: &'a [u64],
    rows: &'a [Row],
    values: &'a mut [f32],
    width: usize,
) -> impl Iterator<Item = (&'a u64, &'a mut [f32])> {
    let all = ids.iter().zip(values.chunks_exact_mut(width)).zip(rows);
    all.filter(|(_, row)| **row == ABSENT).map(|(entry, _)| entry)
}
