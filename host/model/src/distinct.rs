//! Finding the duplicates in a batch of keys.

use std::hint::select_unpredictable;

use crate::mix;

/// Numbers keys in the order of their first appearance. Reusing a `Distinct` saves allocations.
#[derive(Debug, Default)]
pub struct Distinct {
    /// An open-addressing table, at most a quarter full. A cell is a key's number plus one, or 0.
    cells: Vec<u32>,
    /// The keys, indexed by cell value. Entry 0 is a sentinel, the key being looked up, so an empty
    /// cell ends a probe as a match does, and whether a key is new costs no branch.
    keys: Vec<u64>,
    len: usize,
}

impl Distinct {
    /// Forgets all keys, and makes room for `room` more.
    pub fn reset(&mut self, room: usize) {
        assert!(room < u32::MAX as usize);
        self.cells.clear();
        self.cells.resize((room * 4).next_power_of_two(), 0);
        self.keys.resize(room + 1, 0);
        self.len = 0;
    }

    /// Adds `keys`, and calls `numbered` with the number of each.
    #[inline]
    pub fn extend(&mut self, keys: &[u64], mut numbered: impl FnMut(u32)) {
        let (cells, known, mut len) = (&mut self.cells[..], &mut self.keys[..], self.len);
        let mask = cells.len() - 1;
        for &key in keys {
            known[0] = key;
            let mut cell = mix(key) as usize & mask;
            while known[cells[cell] as usize] != key {
                cell = (cell + 1) & mask;
            }
            let is_new = cells[cell] == 0;
            known[len + 1] = key;
            len += usize::from(is_new);
            cells[cell] = select_unpredictable(is_new, len as u32, cells[cell]);
            numbered(cells[cell] - 1);
        }
        self.len = len;
    }

    /// Whether any key comes twice. It is several times as fast as [`Self::repeated`], since no
    /// store waits for a load. The keys of earlier calls are forgotten.
    pub fn has_repeated(&mut self, keys: &[u64]) -> bool {
        let bits = (keys.len() * 8).max(2).next_power_of_two().ilog2();
        let cell = |key: u64| (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (64 - bits)) as usize;
        if self.cells.len() < 1 << bits {
            self.cells.resize(1 << bits, 0);
        }
        keys.iter().zip(0..).for_each(|(&key, place)| self.cells[cell(key)] = place);
        // Only the few keys that have lost their cell to another can equal any.
        let mut losers = Vec::new();
        for (&key, place) in keys.iter().zip(0..) {
            let winner = self.cells[cell(key)];
            if winner != place {
                if keys[winner as usize] == key {
                    return true;
                }
                losers.push(key);
            }
        }
        losers.len() > 1 && self.repeated(&losers).is_some()
    }

    /// The first duplicate in `keys`. The keys of earlier calls are forgotten.
    pub fn repeated(&mut self, keys: &[u64]) -> Option<u64> {
        self.reset(keys.len());
        self.extend(keys, drop);
        let first = keys.iter().zip(self.keys()).take_while(|(key, distinct)| key == distinct);
        keys.get(if self.len == keys.len() { self.len } else { first.count() }).copied()
    }

    /// The distinct keys, indexed by their numbers.
    pub fn keys(&self) -> &[u64] {
        self.keys.get(1..=self.len).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_are_numbered_by_first_appearance() {
        let mut distinct = Distinct::default();
        let mut random = fastrand::Rng::with_seed(1);
        for len in [1, 2, 500, 0, 3] {
            distinct.reset(len);
            let mut seen = Vec::new();
            for key in (0..len).map(|_| random.u64(..100).wrapping_neg()) {
                let known = seen.iter().position(|&other| other == key);
                let mut numbers = Vec::new();
                distinct.extend(&[key], |number| numbers.push(number as usize));
                assert_eq!(numbers, [known.unwrap_or(seen.len())]);
                seen.extend(known.is_none().then_some(key));
            }
            assert_eq!(distinct.keys(), seen);
        }
    }

    #[test]
    fn the_quick_check_finds_just_what_the_other_does() {
        let (mut distinct, mut random) = (Distinct::default(), fastrand::Rng::with_seed(2));
        for _ in 0..20_000 {
            let keys = Vec::from_iter((0..random.usize(..40)).map(|_| mix(random.u64(..900))));
            assert_eq!(distinct.has_repeated(&keys), distinct.repeated(&keys).is_some());
        }
    }

    #[test]
    fn the_first_repetition_is_found() {
        let repeated = |keys: &[u64]| Distinct::default().repeated(keys);
        assert_eq!([&[][..], &[0, 1, 2]].map(repeated), [None; 2]);
        assert_eq!([&[5, 0, 0, 5][..], &[1, 2, 1, 3]].map(repeated), [Some(0), Some(1)]);
    }
}
