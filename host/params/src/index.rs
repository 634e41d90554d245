//! Finds a row by its id: open addressing with linear probing.
//!
//! A standard hash map cannot start loading a cell ahead of its lookup, and that is where the time
//! goes in a table larger than the cache.

use sateen_model::{mix, prefetch};

/// Rows are numbered from 0 in the order of their arrival.
pub(crate) type Row = u32;
pub(crate) const MAX_ROWS: usize = Row::MAX as usize - 1;

const FIRST_CELLS: usize = 8;

/// Twelve bytes, because every id is valid and so none can mark an empty cell.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
struct Cell {
    id: u64,
    /// The row plus one, or zero.
    taken: u32,
}

pub(crate) struct Index {
    /// A power of two of them, at most three quarters taken.
    cells: Vec<Cell>,
    rows: usize,
}

impl Index {
    pub(crate) fn new() -> Self {
        Self { cells: vec![Cell::default(); FIRST_CELLS], rows: 0 }
    }

    pub(crate) fn rows(&self) -> usize {
        self.rows
    }

    #[inline]
    fn home(&self, id: u64) -> usize {
        mix(id) as usize & (self.cells.len() - 1)
    }

    /// The cell that holds `id`, or the empty one where it belongs.
    #[inline]
    fn probe(&self, id: u64) -> usize {
        let mut place = self.home(id);
        while self.cells[place].taken != 0 && { self.cells[place].id } != id {
            place = (place + 1) & (self.cells.len() - 1);
        }
        place
    }

    #[inline]
    pub(crate) fn prefetch(&self, id: u64) {
        prefetch(&self.cells[self.home(id)]);
    }

    #[inline]
    pub(crate) fn find(&self, id: u64) -> Option<Row> {
        self.cells[self.probe(id)].taken.checked_sub(1)
    }

    /// The row of `id`, which is the next free one if the id is new.
    pub(crate) fn insert(&mut self, id: u64) -> Row {
        if (self.rows + 1) * 4 > self.cells.len() * 3 {
            self.grow();
        }
        let place = self.probe(id);
        if self.cells[place].taken == 0 {
            assert!(self.rows < MAX_ROWS, "a push is refused before a table is full");
            self.rows += 1;
            self.cells[place] = Cell { id, taken: self.rows as u32 };
        }
        self.cells[place].taken - 1
    }

    fn grow(&mut self) {
        let doubled = vec![Cell::default(); self.cells.len() * 2];
        for cell in std::mem::replace(&mut self.cells, doubled) {
            if cell.taken != 0 {
                let place = self.probe(cell.id);
                self.cells[place] = cell;
            }
        }
    }

    /// By row.
    pub(crate) fn ids(&self) -> Vec<u64> {
        let mut ids = vec![0; self.rows];
        for cell in self.cells.iter().filter(|cell| cell.taken != 0) {
            ids[cell.taken as usize - 1] = cell.id;
        }
        ids
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashMap;

    use super::*;

    #[test]
    fn it_agrees_with_a_standard_map() {
        let mut random = fastrand::Rng::with_seed(3);
        let (mut index, mut map) = (Index::new(), HashMap::new());
        for _ in 0..50_000 {
            // Includes 0 and u64::MAX, which careless indexes take for "empty".
            let id = random.u64(..20_000).wrapping_sub(10_000);
            assert_eq!(index.find(id), map.get(&id).copied());
            let next = map.len() as Row;
            assert_eq!(index.insert(id), *map.entry(id).or_insert(next));
        }
        assert_eq!(index.rows(), map.len());
        assert!(index.ids().iter().zip(0..).all(|(id, row)| map[id] == row));
    }
}
