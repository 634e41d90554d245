//! Lets a block be read as it was at one moment, while updates go on.
//!
//! A key's old values are set aside just before its first change, unless the reader has passed it.
//! So a save costs the memory of what changes meanwhile, and not that of a second copy.

use std::sync::Arc;

use sateen_model::{Layout, Parameter};

use super::{Block, Values};
use crate::budget::Reservation;
use crate::index::Row;

/// Weights in a full run of rows. It is part of the checkpoint format, and bounds a reader's memory.
const RUN_VALUES: usize = 16_384;

pub(crate) fn run_keys(parameter: &Parameter) -> usize {
    if parameter.is_table() { (RUN_VALUES / parameter.width()).max(1) } else { 1 }
}

pub(crate) struct Frozen {
    pub(crate) layout: Arc<Layout>,
    pub(crate) updates: u64,
    pub(crate) keys: usize,
    /// A table's is made when the reader comes to it.
    list: Vec<u64>,
    /// A bit for each place: whether its values are set aside.
    is_kept: Vec<u64>,
    runs: Vec<Kept>,
    /// The first run that is not read.
    next: usize,
    /// It has given up, for lack of memory.
    is_spoiled: bool,
}

/// Some of one run's keys.
#[derive(Default)]
struct Kept {
    places: Vec<usize>,
    columns: Vec<Vec<f32>>,
    room: Vec<Reservation>,
}

impl Block {
    pub(crate) fn freeze(&mut self, memory: &mut Reservation) {
        let (layout, keys, parameter) =
            (self.schema.lineup.top(), self.keys(), &self.schema.parameter);
        let runs = (0..keys.div_ceil(run_keys(parameter))).map(|_| Kept::default()).collect();
        let list = if parameter.is_table() { Vec::new() } else { self.list() };
        memory.add(self.arrange(&layout.ids, &layout.slots));
        let (updates, is_kept) = (self.counted(&layout), vec![0; keys.div_ceil(64)]);
        self.frozen =
            Some(Frozen { layout, updates, keys, list, is_kept, runs, next: 0, is_spoiled: false });
    }

    /// Where the weights and the slots of `layout` are now.
    fn columns_of(&self, layout: &Layout) -> Option<Vec<usize>> {
        let slots =
            layout.ids.iter().map(|id| Some(1 + self.ids.iter().position(|own| own == id)?));
        [Some(0)].into_iter().chain(slots).collect()
    }

    /// Call it before `keys` change.
    pub(super) fn preserve(&mut self, keys: &[u64], memory: &Reservation) {
        let Some(mut frozen) = self.frozen.take() else { return };
        if !frozen.is_spoiled && self.set_aside(&mut frozen, keys, memory).is_none() {
            (frozen.is_spoiled, frozen.runs) = (true, Vec::new());
        }
        self.frozen = Some(frozen);
    }

    fn set_aside(&self, frozen: &mut Frozen, keys: &[u64], memory: &Reservation) -> Option<()> {
        let (columns, parameter) = (self.columns_of(&frozen.layout)?, &self.schema.parameter);
        let places: Vec<usize> = match &self.values {
            Values::Table(table) => table.rows_of(keys).map(|row| row as usize).collect(),
            Values::Dense(_) => {
                keys.iter().flat_map(|key| frozen.list.binary_search(key)).collect()
            }
        };
        let (run, mut values, mut last) = (run_keys(parameter), 0, None);
        for place in places.into_iter().filter(|it| (frozen.next * run..frozen.keys).contains(it)) {
            let (word, bit) = (&mut frozen.is_kept[place / 64], 1 << (place % 64));
            if std::mem::replace(word, *word | bit) & bit != 0 {
                continue;
            }
            let kept = &mut frozen.runs[place / run];
            kept.places.push(place);
            kept.columns.resize(columns.len(), Vec::new());
            for (to, &column) in kept.columns.iter_mut().zip(&columns) {
                let old = match &self.values {
                    Values::Table(table) => table.columns[column].row(place as Row),
                    Values::Dense(dense) => &dense.0[&frozen.list[place]][column],
                };
                to.extend_from_slice(old);
                values += old.len();
            }
            last = last.max(Some(place / run));
        }
        if let Some(last) = last {
            let room = memory.another((values * size_of::<f32>()) as u64, parameter).ok()?;
            frozen.runs[last].room.push(room);
        }
        Some(())
    }

    /// The keys and columns of the next run, as they were frozen. Both are empty after the last.
    pub(crate) fn thaw_run(&mut self) -> Result<(Vec<u64>, Vec<Vec<f32>>), &'static str> {
        const RELEASED: &str = "the shard has moved, or its optimizer has changed";

        let mut frozen = self.frozen.take().ok_or(RELEASED)?;
        if frozen.is_spoiled {
            return Err("the rows that changed during the save do not fit in `servers.memory`");
        }
        let (run, sources) =
            (run_keys(&self.schema.parameter), self.columns_of(&frozen.layout).ok_or(RELEASED)?);
        let Some(kept) = frozen.runs.get_mut(frozen.next).map(std::mem::take) else {
            return Ok(Default::default());
        };
        if frozen.list.is_empty() {
            frozen.list = self.list();
        }
        let places = frozen.next * run..frozen.keys.min((frozen.next + 1) * run);
        let read = |column| self.read(&frozen.list, places.clone(), column);
        let mut columns = Vec::from_iter(sources.into_iter().map(read));
        for (column, old) in columns.iter_mut().zip(&kept.columns) {
            let width = column.len() / places.len();
            for (place, old) in kept.places.iter().zip(old.chunks(width)) {
                column[(place - places.start) * width..][..width].copy_from_slice(old);
            }
        }
        let keys = frozen.list[places].to_vec();
        frozen.next += 1;
        self.frozen = Some(frozen);
        Ok((keys, columns))
    }
}
