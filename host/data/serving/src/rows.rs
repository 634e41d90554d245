//! One shard's rows of one table, as the bytes of their `Dtype`.

use std::collections::HashSet;

use sateen_rows::{ABSENT, Column, Index, Row};

pub(crate) struct Rows {
    pub(crate) index: Index,
    pub(crate) column: Column,
    /// The number of rows in the column, and those among them that no id has.
    places: usize,
    free: Vec<Row>,
}

impl Rows {
    pub(crate) fn new(row_bytes: usize) -> Self {
        let column = Column::of_bytes(row_bytes);
        Self { index: Index::default(), column, places: 0, free: Vec::new() }
    }

    fn find(&self, ids: &[u64]) -> Vec<Row> {
        let mut rows = Vec::new();
        self.index.find(ids, &mut rows, |row| self.column.prefetch(row));
        rows
    }

    pub(crate) fn get(&self, ids: &[u64]) -> impl Iterator<Item = Option<&[u8]>> + use<'_> {
        self.find(ids).into_iter().map(|row| (row != ABSENT).then(|| self.column.row(row)))
    }

    pub(crate) fn one(&self, id: u64) -> Option<&[u8]> {
        self.index.get(id).map(|row| self.column.row(row))
    }

    /// Gives each of the distinct `ids` a row, which `write` fills. It gets the id's place.
    pub(crate) fn put(&mut self, ids: &[u64], mut write: impl FnMut(usize, &mut [u8])) {
        for (place, mut row) in self.find(ids).into_iter().enumerate() {
            if row == ABSENT {
                row = self.free.pop().unwrap_or_else(|| {
                    self.places += 1;
                    self.column.make_room(self.places);
                    self.places as Row - 1
                });
                self.index.insert(ids[place], row);
            }
            write(place, self.column.row_mut(row));
        }
    }

    /// Stores the rows of distinct ids.
    pub(crate) fn extend<'a>(&mut self, rows: impl Iterator<Item = (u64, &'a [u8])>) {
        let (ids, rows): (Vec<_>, Vec<_>) = rows.unzip();
        self.put(&ids, |place, to| to.copy_from_slice(rows[place]));
    }

    pub(crate) fn remove(&mut self, ids: &[u64]) {
        self.free.extend(ids.iter().filter_map(|&id| self.index.remove(id)));
    }

    /// All ids and their rows, a few thousand at a time.
    pub(crate) fn batches(&self) -> impl Iterator<Item = (Vec<u64>, Vec<&[u8]>)> {
        let segments = (0..).map_while(|segment| self.index.entries(segment));
        segments.map(|it| it.into_iter().map(|(id, row)| (id, self.column.row(row))).unzip())
    }
}

/// How some rows differ from others. No id is in both parts.
pub(crate) struct Overlay {
    pub(crate) rows: Rows,
    pub(crate) absent: HashSet<u64>,
}

impl Overlay {
    pub(crate) fn new(row_bytes: usize) -> Self {
        Self { rows: Rows::new(row_bytes), absent: HashSet::new() }
    }

    /// What turns `old` into `new`, unless that is over half of `new`.
    pub(crate) fn between(old: &Rows, new: &Rows, row_bytes: usize) -> Option<Self> {
        let (mut overlay, most) = (Self::new(row_bytes), new.index.len() / 2);
        if old.index.len() < most {
            return None;
        }
        for (ids, rows) in new.batches() {
            let all = ids.iter().copied().zip(rows).zip(old.get(&ids));
            overlay.rows.extend(all.filter(|((_, new), old)| Some(*new) != *old).map(|it| it.0));
            if overlay.rows.index.len() > most {
                return None;
            }
        }
        for (ids, _) in old.batches() {
            let gone = ids.iter().zip(new.get(&ids)).filter(|(_, new)| new.is_none());
            overlay.absent.extend(gone.map(|(&id, _)| id));
        }
        (overlay.rows.index.len() + overlay.absent.len() <= most).then_some(overlay)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.rows.index.is_empty() && self.absent.is_empty()
    }

    /// Notes what `from` has for those of the distinct `ids` that this overlay says nothing of yet.
    pub(crate) fn preserve(&mut self, ids: &[u64], from: &Rows) {
        let mut new = Vec::with_capacity(ids.len());
        for ((&id, old), noted) in ids.iter().zip(from.get(ids)).zip(self.rows.get(ids)) {
            match old {
                _ if noted.is_some() || self.absent.contains(&id) => {}
                Some(old) => new.push((id, old)),
                None => _ = self.absent.insert(id),
            }
        }
        self.rows.extend(new.into_iter());
    }
}
