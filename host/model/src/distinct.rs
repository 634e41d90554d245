//! Finding the duplicates in a batch of keys.

use crate::mix;

/// Numbers keys in the order of their first appearance. Reusing one saves its allocations.
#[derive(Debug, Default)]
pub struct Distinct {
    /// Open addressing, at most a quarter full: a key's number plus one, or zero.
    cells: Vec<u32>,
    keys: Vec<u64>,
    room: usize,
}

impl Distinct {
    /// Forgets all keys, and makes room for `room` distinct ones.
    pub fn reset(&mut self, room: usize) {
        assert!(room < u32::MAX as usize);
        self.cells.clear();
        self.cells.resize((room * 4).next_power_of_two(), 0);
        self.keys.clear();
        self.keys.reserve(room);
        self.room = room;
    }

    /// The key's number, and whether it is new.
    #[inline]
    pub fn insert(&mut self, key: u64) -> (usize, bool) {
        let mask = self.cells.len() - 1;
        let mut cell = mix(key) as usize & mask;
        loop {
            match self.cells[cell] as usize {
                0 => {
                    assert!(self.keys.len() < self.room);
                    self.keys.push(key);
                    self.cells[cell] = self.keys.len() as u32;
                    return (self.keys.len() - 1, true);
                }
                taken if self.keys[taken - 1] == key => return (taken - 1, false),
                _ => cell = (cell + 1) & mask,
            }
        }
    }

    /// By number.
    pub fn keys(&self) -> &[u64] {
        &self.keys
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_numbered_by_first_appearance() {
        let mut distinct = Distinct::default();
        let mut random = fastrand::Rng::with_seed(1);
        for len in [1, 2, 500, 3] {
            distinct.reset(len);
            let mut seen = Vec::new();
            for key in (0..len).map(|_| random.u64(..100).wrapping_neg()) {
                let known = seen.iter().position(|&other| other == key);
                assert_eq!(distinct.insert(key), (known.unwrap_or(seen.len()), known.is_none()));
                seen.extend(known.is_none().then_some(key));
            }
            assert_eq!(distinct.keys(), seen);
        }
    }
}
