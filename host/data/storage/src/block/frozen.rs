//! A copy-on-write snapshot of a block, which a save reads while updates go on.
//!
//! A key's old values are set aside just before its first change, unless the save has read them.
//! The save writes those copies first, so it costs only the memory of what changes between two
//! reads. If the server lacks that memory, updates wait for the save.

use std::sync::Arc;

use fixedbitset::FixedBitSet;
use sateen_checkpoint::{RowBatch, column_widths, run_keys};
use sateen_model::Layout;
use sateen_rows::Row;

use super::{ALLOCATION_BYTES, Block, Values};
use crate::budget::Reservation;

const RELEASED: &str = "the shard has moved, or its optimizer has changed";

pub(crate) struct Frozen {
    pub(crate) layout: Arc<Layout>,
    pub(crate) updates: u64,
    pub(crate) keys: usize,
    /// The ids removed since the checkpoint to which this increment adds.
    pub(crate) removed: Vec<u64>,
    /// The places that are neither read nor set aside, and their number.
    unread: FixedBitSet,
    left: usize,
    aside: Vec<(RowBatch, Reservation)>,
    /// The next stage of the save's walk, and the entries that are left of the previous stage.
    stage: usize,
    met: Vec<(u64, Row)>,
}

impl Frozen {
    /// Marks `place` as read. Returns true only once for each place that is to be saved.
    fn claim(&mut self, place: Row) -> bool {
        let is_unread = self.unread.contains(place as usize);
        if is_unread {
            self.unread.remove(place as usize);
            self.left -= 1;
        }
        is_unread
    }

    /// Whether any key is still to be written.
    pub(crate) fn has_keys_left(&self) -> bool {
        self.left > 0 || !self.aside.is_empty()
    }
}

impl Block {
    /// Takes a snapshot for a save. With `is_tracked`, the next save can be an increment to this
    /// one, and this one holds only the changed keys unless `is_whole` is set.
    pub(crate) fn freeze(&mut self, is_tracked: bool, is_whole: bool, memory: &mut Reservation) {
        let layout = self.schema.versions_of.top();
        self.arrange(&layout.ids, &layout.slots);
        let increment = is_tracked.then(|| self.next_increment()).flatten().filter(|_| !is_whole);
        let (unread, removed) =
            increment.map_or_else(|| (self.taken(), Vec::new()), |it| (it.changed, it.removed));
        let (updates, keys) = (self.counted(&layout), self.keys());
        self.frozen = Some(Box::new(Frozen {
            layout,
            updates,
            keys,
            removed,
            left: unread.count_ones(..),
            unread,
            aside: Vec::new(),
            stage: 0,
            met: Vec::new(),
        }));
        self.recount(memory);
    }

    fn taken(&self) -> FixedBitSet {
        match &self.values {
            Values::Table(table) => {
                let mut taken = FixedBitSet::with_capacity(table.places);
                taken.insert_range(..);
                table.free.iter().for_each(|&row| taken.remove(row as usize));
                taken
            }
            Values::Dense(dense) => dense.slices().map(|(key, _)| key as usize).collect(),
        }
    }

    /// The current columns of the weights and of the slots of `layout`. `None` if a slot is gone.
    fn columns_of(&self, layout: &Layout) -> Option<Vec<usize>> {
        let slots =
            layout.ids.iter().map(|id| Some(1 + self.ids.iter().position(|own| own == id)?));
        [Some(0)].into_iter().chain(slots).collect()
    }

    /// Estimates the most bytes that are set aside by an update of `keys` keys, and by the eviction
    /// that follows once `steps` steps are over.
    pub(crate) fn bytes_to_preserve(&self, keys: usize, steps: u64) -> u64 {
        let Some(frozen) = &self.frozen else { return 0 };
        let parameter = &self.schema.parameter;
        let evicted = self.table().and_then(|table| table.usage.as_ref()).map_or(0, |usage| {
            let lifetime = parameter.storage().evict_after;
            keys + lifetime.map_or(0, |it| usage.older_than(steps.saturating_sub(it)))
        });
        let rows = parameter.most_values_of_a_key() / parameter.width();
        let values = rows * column_widths(parameter, &frozen.layout.slots).sum::<usize>();
        let bytes = values * size_of::<f32>() + size_of::<(u64, Row)>();
        ((keys + evicted).min(frozen.left) * bytes) as u64
    }

    /// Sets `keys` aside before they change or go. The save fails if its slots are gone.
    pub(crate) fn preserve(&mut self, keys: &[u64], memory: &Reservation) {
        let Some(mut frozen) = self.frozen.take_if(|it| it.left > 0) else { return };
        let Some(columns) = self.columns_of(&frozen.layout) else { return };
        let entries = keys.iter().copied().zip(self.places(keys));
        let entries = Vec::from_iter(entries.filter(|&(_, place)| frozen.claim(place)));
        for run in entries.chunks(run_keys(&self.schema.parameter)) {
            let records = self.read(run, &columns);
            let values = records.columns.iter().map(|it| size_of_val(&it[..]) + ALLOCATION_BYTES);
            let bytes = values.sum::<usize>() + size_of_val(run) + size_of::<RowBatch>();
            frozen.aside.push((records, memory.budget().set_aside(bytes as u64)));
        }
        self.frozen = Some(frozen);
    }

    /// Takes the runs that were set aside, each with the memory that it takes until it is written.
    pub(crate) fn take_aside(&mut self) -> Result<Vec<(RowBatch, Reservation)>, &'static str> {
        Ok(std::mem::take(&mut self.frozen.as_mut().ok_or(RELEASED)?.aside))
    }

    /// The next run of keys that have not changed since the snapshot. A run may be empty. Once this
    /// returns `None`, nothing more is set aside.
    pub(crate) fn next_run(&mut self) -> Result<Option<RowBatch>, &'static str> {
        let mut frozen = self.frozen.take().ok_or(RELEASED)?;
        let columns = self.columns_of(&frozen.layout).ok_or(RELEASED)?;
        let mut is_over = false;
        if frozen.met.is_empty() {
            let met = self.walk(frozen.stage);
            is_over = met.is_none();
            frozen.stage += usize::from(!is_over);
            frozen.met = met.unwrap_or_default();
        }
        let mut run = Vec::new();
        while run.len() < run_keys(&self.schema.parameter)
            && let Some((key, place)) = frozen.met.pop()
        {
            run.extend(frozen.claim(place).then_some((key, place)));
        }
        self.frozen = Some(frozen);
        let read = || if run.is_empty() { RowBatch::default() } else { self.read(&run, &columns) };
        Ok((!is_over).then(read))
    }
}
