//! Turns a column's values into the ids of features.
//!
//! An id is a 64-bit hash of the column and the value. It depends on no vocabulary and no
//! statistics, so every trainer and every later run agrees on it. These hashes are part of every
//! saved model, and cannot change.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::examples::Examples;
use crate::value::{canonical, is_code, is_formatted, is_missing, is_no_number, number};

/// A number gets a bucket feature at each of these precisions, in bits after its leading one. The
/// coarse buckets generalize, and the fine ones tell values such as years apart.
const BUCKET_BITS: [u32; 3] = [1, 4, 10];
/// Below this, the finest bucket holds one integer, and would only repeat its exact value.
const FINEST_IS_EXACT_BELOW: f64 = 2048.0;

/// All the columns that a model has learnt from, by their normalized names.
pub(crate) type Columns = BTreeMap<String, Column>;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Column {
    /// The hash of the name under which the column was first read.
    seed: u64,
    /// Whether the column holds numbers. Guessed once, so that later files get the same features.
    pub(crate) is_numeric: bool,
    /// Whether no value has been seen to guess `is_numeric` from, so that the next file decides.
    pub(crate) is_undecided: bool,
    /// Whether the column is from a model saved without a record of its columns. Then the seed is
    /// the column's index, a value is hashed as it is spelled, and numbers have only buckets.
    pub(crate) is_by_place: bool,
    /// Whether the column came after the model's first file, so that older test files lack it.
    pub(crate) is_added: bool,
}

impl Column {
    pub(crate) fn new(key: &str, old_place: Option<usize>, is_added: bool) -> Self {
        let seed = old_place.map_or(xxh3_64(key.as_bytes()), |place| place as u64);
        Self {
            seed,
            is_numeric: false,
            is_undecided: true,
            is_by_place: old_place.is_some(),
            is_added,
        }
    }

    /// The column's sort key, so that the features' sum does not depend on a file's column order.
    pub(crate) fn rank(&self) -> u64 {
        self.seed
    }

    /// Adds the features of one value. Returns false for an ambiguously formatted number.
    pub(crate) fn add(&self, text: &[u8], into: &mut Examples) -> bool {
        let mut add = |bytes: &[u8], bits: u32| {
            into.add_feature(xxh3_64_with_seed(bytes, self.seed ^ (u64::from(bits) << 32)), 1.0);
        };
        match self.is_numeric.then(|| number(text)).flatten() {
            Some(number) => {
                let is_exact = !self.is_by_place && number.fract() == 0.0;
                let repeats = usize::from(is_exact && number.abs() < FINEST_IS_EXACT_BELOW);
                for &bits in &BUCKET_BITS[..BUCKET_BITS.len() - repeats] {
                    // Adding zero turns -0 into 0.
                    let bucket = (number + 0.0).to_bits() >> (f64::MANTISSA_DIGITS - 1 - bits);
                    add(&bucket.to_le_bytes(), bits);
                }
                if is_exact {
                    // Months and hours are written with a leading zero or without.
                    add(
                        &canonical(if matches!(text, [b'0', b'0'..=b'9']) {
                            &text[1..]
                        } else {
                            text
                        }),
                        0,
                    );
                }
            }
            None if self.is_by_place => add(text, 0),
            None if self.is_numeric && is_no_number(text) => add(b"", 0),
            None if self.is_numeric && is_formatted(text) => return false,
            None => add(&canonical(text), 0),
        }
        true
    }
}

/// Counts the kinds of value in a column, to tell a numeric column from a categorical one.
#[derive(Clone, Default)]
pub(crate) struct Counts {
    numbers: usize,
    formatted: usize,
    words: usize,
    /// Values such as `None`: missing in a numeric column, but a category in any other.
    marks: usize,
    has_code: bool,
}

impl Counts {
    pub(crate) fn add(&mut self, text: &[u8]) {
        // Two digits make no code, since months and hours have a leading zero too.
        self.has_code |= text.len() > 2 && is_code(text);
        match number(text) {
            Some(_) => self.numbers += 1,
            None if is_missing(text) => {}
            None if is_no_number(text) => self.marks += 1,
            None if is_formatted(text) => self.formatted += 1,
            None => self.words += 1,
        }
    }

    /// Whether nine in ten values are plain numbers, and none is a code such as `01234`.
    pub(crate) fn is_plain(&self) -> bool {
        self.numbers >= 9 * (self.formatted + self.words + self.marks) && !self.has_code
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.numbers + self.formatted + self.words == 0
    }

    /// As [`Self::is_plain`], but counts formatted numbers as numbers, and ignores `marks`.
    pub(crate) fn is_numeric(&self) -> bool {
        self.numbers + self.formatted >= 9 * self.words && !self.has_code
    }
}
