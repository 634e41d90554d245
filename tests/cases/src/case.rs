//! Random values, and random damage.

use std::iter::repeat_with;
use std::ops::RangeBounds;

use derive_more::{Deref, DerefMut};
use fastrand::Rng;

/// Those at which sums and conversions go wrong.
const EXTREMES: [u64; 7] =
    [0, 1, i32::MAX as u64, u32::MAX as u64, 1 << 32, i64::MAX as u64, u64::MAX];
/// Separators, quotes, and letters of every length.
const LETTERS: &str = "abzAZ019 \t\r\n\0\x7f/\\.,:=@-+_'\"#()[]{}éß→\u{feff}🙂";

/// The source of one case's randomness.
#[derive(Deref, DerefMut)]
pub struct Case(Rng);

impl Case {
    pub(crate) fn new(seed: u64) -> Self {
        Self(Rng::with_seed(seed))
    }

    pub fn pick<T: Clone>(&mut self, choices: &[T]) -> T {
        choices[self.usize(..choices.len())].clone()
    }

    pub fn maybe<T>(&mut self, make: impl FnOnce(&mut Self) -> T) -> Option<T> {
        self.bool().then(|| make(self))
    }

    pub fn list<T>(
        &mut self,
        len: impl RangeBounds<usize>,
        mut make: impl FnMut(&mut Self) -> T,
    ) -> Vec<T> {
        let len = self.usize(len);
        repeat_with(|| make(self)).take(len).collect()
    }

    /// Of any magnitude, and often an extreme one.
    pub fn number(&mut self) -> u64 {
        if self.u8(..4) == 0 { self.pick(&EXTREMES) } else { self.u64(..) >> self.u32(..64) }
    }

    pub fn bytes(&mut self, len: impl RangeBounds<usize>) -> Vec<u8> {
        self.list(len, |case| case.u8(..))
    }

    pub fn text_of(&mut self, letters: &str, len: impl RangeBounds<usize>) -> String {
        let letters = Vec::from_iter(letters.chars());
        String::from_iter(self.list(len, |case| case.pick(&letters)))
    }

    /// Short, and awkward to parse.
    pub fn text(&mut self) -> String {
        self.text_of(LETTERS, ..12)
    }

    /// What a job file could call a group.
    pub fn name(&mut self) -> String {
        self.text_of("abZ7", 1..2) + &self.text_of("abZ7-_.", ..8)
    }

    /// Other bytes than `whole`: cut short, with bits flipped, with parts changed, or mere noise.
    pub fn damage(&mut self, whole: &[u8]) -> Vec<u8> {
        let mut bytes = whole.to_vec();
        while bytes == whole || self.u8(..4) == 0 {
            self.harm(&mut bytes);
        }
        bytes
    }

    pub fn damage_text(&mut self, whole: &str) -> String {
        String::from_utf8_lossy(&self.damage(whole.as_bytes())).into()
    }

    fn harm(&mut self, bytes: &mut Vec<u8>) {
        // Most of a format's structure is at its beginning.
        let (len, reach) = (bytes.len(), self.pick(&[64, usize::MAX, usize::MAX]));
        let (at, from) = (self.usize(..=len.min(reach)), self.usize(..=len));
        let span = |start: usize, most: usize| len.min(start)..len.min(start + most);
        let (old, new) = match self.u8(..12) {
            0 => (at..len, Vec::new()),
            1 => (0..len, self.bytes(..=2 * len.min(256) + 8)),
            2 => (span(at, self.usize(..16)), self.text().into_bytes()),
            3 => (at..at, bytes[span(from, self.usize(..200))].to_vec()),
            // One field in the place of its neighbor, or an extreme one: of 8 bytes, or a varint.
            4 => (span(at / 8 * 8 + 8, 8), bytes[span(at / 8 * 8, 8)].to_vec()),
            5 => (span(at / 4 * 4, 8), self.pick(&EXTREMES).to_le_bytes().into()),
            6 => (span(at, 1), [&[0xff; 9][..self.pick(&[4, 9])], &[1]].concat()),
            // The next number in a text.
            7 | 8 => {
                let start = at + bytes[at..].iter().take_while(|it| !it.is_ascii_digit()).count();
                let digits = bytes[start..].iter().take_while(|it| it.is_ascii_digit()).count();
                let (extreme, small) = (self.pick(&EXTREMES).to_string(), self.u8(..9).to_string());
                let odd = self.pick(&["-1", "1e999", "007", "99999999999999999999"]).into();
                (span(start, digits), self.pick(&[extreme, small, odd]).into_bytes())
            }
            _ => (span(at, 1), Vec::from_iter(bytes.get(at).map(|it| it ^ (1 << self.u8(..8))))),
        };
        bytes.splice(old, new);
    }
}
