//! A table's rows, and each snapshot's view of them.
//!
//! All snapshots share one set of rows, which is changed in place. Before a row changes, each
//! snapshot that is still in use gets its old value. A reader looks at the shared rows first and
//! at its own old values second, so it is right whenever the change comes, and holds no lock
//! between two lookups.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::RwLock;
use sateen_model::{Dtype, Initial, Parameter, ShardId, Sharding};
use sateen_rows::{ABSENT, Index, LOOKUP_IDS};

use crate::rows::{Overlay, Rows};

pub(crate) struct Table {
    pub(crate) parameter: Arc<Parameter>,
    pub(crate) dtype: Dtype,
    sharding: Sharding,
    /// The rows of each shard. Only a snapshot's old ones are shared.
    shards: RwLock<Vec<Arc<Rows>>>,
}

/// What is to become of one shard's rows.
pub(crate) enum Pending {
    Changed(Overlay),
    Replaced(Rows),
}

/// What a snapshot has kept of one shard.
struct Kept {
    old_values: Overlay,
    /// The rows that `old_values` refer to, if others have replaced them since.
    replaced: Option<Arc<Rows>>,
}

/// One table, as it is in one snapshot.
pub struct TableView {
    pub(crate) table: Arc<Table>,
    initial: Initial,
    len: usize,
    kept: RwLock<BTreeMap<ShardId, Kept>>,
}

impl Table {
    pub(crate) fn new(parameter: Arc<Parameter>, dtype: Dtype, sharding: Sharding) -> Self {
        let empty = |_| Rows::new(dtype.row_bytes(parameter.width())).into();
        let shards = Vec::from_iter(sharding.shards().map(empty)).into();
        Self { parameter, dtype, sharding, shards }
    }

    pub(crate) fn row_bytes(&self) -> usize {
        self.dtype.row_bytes(self.parameter.width())
    }

    /// How `new` differs from the shard's present rows, unless it differs in most.
    pub(crate) fn difference(&self, shard: ShardId, new: &Rows) -> Option<Overlay> {
        Overlay::between(&self.shards.read()[shard.0 as usize], new, self.row_bytes())
    }

    /// Changes a shard, while `views` stay as they are. Only one thread may call at a time.
    pub(crate) fn apply(&self, shard: ShardId, pending: Pending, views: &[&TableView]) {
        let place = shard.0 as usize;
        let keep = |work: &dyn Fn(&mut Kept, &Arc<Rows>)| {
            let shards = self.shards.read();
            for view in views {
                let (all, old_values) =
                    (&mut *view.kept.write(), || Overlay::new(self.row_bytes()));
                let kept = all
                    .entry(shard)
                    .or_insert_with(|| Kept { old_values: old_values(), replaced: None });
                if kept.replaced.is_none() {
                    work(kept, &shards[place]);
                }
            }
        };
        let change = |ids: &[u64], work: &dyn Fn(&mut Rows)| {
            keep(&|kept, rows| kept.old_values.preserve(ids, rows));
            work(Arc::get_mut(&mut self.shards.write()[place]).expect("only old rows are shared"));
        };
        match pending {
            Pending::Replaced(new) => {
                keep(&|kept, rows| kept.replaced = Some(rows.clone()));
                let _freed_without_the_lock =
                    std::mem::replace(&mut self.shards.write()[place], new.into());
            }
            Pending::Changed(Overlay { rows: new, absent }) => {
                for ids in Vec::from_iter(absent).chunks(LOOKUP_IDS) {
                    change(ids, &|rows| rows.remove(ids));
                }
                for (ids, new) in new.batches() {
                    change(&ids, &|rows| {
                        rows.put(&ids, |place, to| to.copy_from_slice(new[place]))
                    });
                }
            }
        }
    }
}

impl TableView {
    pub(crate) fn new(table: &Arc<Table>, seed: u64) -> Self {
        Self {
            table: table.clone(),
            initial: Initial::of(&table.parameter, seed),
            len: table.shards.read().iter().map(|rows| rows.index.len()).sum(),
            kept: RwLock::default(),
        }
    }

    pub fn parameter(&self) -> &Parameter {
        &self.table.parameter
    }

    pub fn initial(&self) -> Initial {
        self.initial
    }

    /// The number of stored rows.
    pub fn rows(&self) -> usize {
        self.len
    }

    /// Calls `found` with the place and the row of each id. A second call for an id corrects the first.
    #[inline(always)]
    fn look_up(&self, ids: &[u64], mut found: impl FnMut(usize, Option<&[u8]>)) {
        let mut rows = Vec::new();
        for (ids, first) in ids.chunks(LOOKUP_IDS).zip((0..).step_by(LOOKUP_IDS)) {
            let shards = self.table.sharding.of_rows(ids);
            {
                let all = self.table.shards.read();
                let homes = || shards.iter().map(|&shard| &*all[shard as usize]);
                Index::find_each(homes().map(|it| &it.index).zip(ids.iter().copied()), &mut rows);
                let stored = homes().zip(&rows).filter(|(_, row)| **row != ABSENT);
                stored.for_each(|(home, &row)| home.column.prefetch(row));
                for (place, (home, &row)) in homes().zip(&rows).enumerate() {
                    found(first + place, (row != ABSENT).then(|| home.column.row(row)));
                }
            }
            let kept = self.kept.read();
            for (place, id) in ids.iter().enumerate().take_while(|_| !kept.is_empty()) {
                let Some(Kept { old_values, replaced }) = kept.get(&ShardId(shards[place])) else {
                    continue;
                };
                match (old_values.rows.one(*id), replaced) {
                    (Some(row), _) => found(first + place, Some(row)),
                    _ if old_values.absent.contains(id) => found(first + place, None),
                    (None, Some(rows)) => found(first + place, rows.one(*id)),
                    (None, None) => {}
                }
            }
        }
    }

    /// Fills `to`, which has a row for each id. An id that is not stored gets its initial values.
    pub fn pull(&self, ids: &[u64], to: &mut [f32]) {
        let (width, dtype) = (self.parameter().width(), self.table.dtype);
        self.look_up(
            ids,
            #[inline(always)]
            |place, row| match (row, &mut to[place * width..][..width]) {
                (Some(row), to) => dtype.decode(row, to),
                (None, to) => self.initial.fill(ids[place], to),
            },
        );
    }

    pub fn contains(&self, ids: &[u64]) -> Vec<bool> {
        let mut are_stored = vec![false; ids.len()];
        self.look_up(ids, |place, row| are_stored[place] = row.is_some());
        are_stored
    }

    /// The ids of one shard's stored rows, or `None` past the last shard.
    pub fn ids(&self, shard: ShardId) -> Option<Vec<u64>> {
        let all = |rows: &Rows| Vec::from_iter(rows.batches().flat_map(|(ids, _)| ids));
        let mut ids = all(self.table.shards.read().get(shard.0 as usize)?);
        if let Some(Kept { old_values, replaced }) = self.kept.read().get(&shard) {
            ids = replaced.as_deref().map_or(ids, all);
            ids.retain(|id| !old_values.absent.contains(id) && old_values.rows.one(*id).is_none());
            ids.extend(all(&old_values.rows));
        }
        Some(ids)
    }
}
