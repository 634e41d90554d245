//! Pieces: ranges of data records that are handed out to trainers on demand.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::Refusal;

const MAX_NAME_BYTES: usize = 256;

/// `epochs` passes over `size` records. Pieces are numbered from 0, through all epochs.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pieces {
    pub name: String,
    pub size: u64,
    /// The number of records in each piece but an epoch's last.
    pub piece: u64,
    pub epochs: u64,
}

impl Pieces {
    /// The number of pieces in all epochs.
    pub fn count(&self) -> Result<u64, Refusal> {
        let invalid = |why: &str| Refusal::Invalid(format!("pieces `{}`: {why}", self.name));
        if !(1..=MAX_NAME_BYTES).contains(&self.name.len()) {
            return Err(Refusal::Invalid(format!(
                "pieces need a name of 1 to {MAX_NAME_BYTES} bytes"
            )));
        }
        if self.piece == 0 {
            return Err(invalid("`piece` must be at least 1"));
        }
        let count = self.size.div_ceil(self.piece).checked_mul(self.epochs);
        count.ok_or_else(|| invalid("there must be fewer than 2^64 in all epochs"))
    }

    /// The epoch and the records of a piece, whose `number` is below the [count](Self::count).
    pub fn locate(&self, number: u64) -> (u64, Range<u64>) {
        let in_epoch = self.size.div_ceil(self.piece);
        let start = number % in_epoch * self.piece;
        (number / in_epoch, start..start.saturating_add(self.piece).min(self.size))
    }
}

/// What a trainer does with its pieces in one request.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Hand {
    /// The piece that it has just finished.
    pub done: Option<u64>,
    /// Those that it still works on. While it has any, it does not wait for another.
    pub kept: Vec<u64>,
    pub wants_more: bool,
    /// Whether a trainer that is scaled away leaves at once, and hands the kept ones on.
    pub may_leave: bool,
}

impl Hand {
    /// The most pieces that a trainer can work on.
    pub const MAX_KEPT: usize = 4096;

    /// Of a trainer that has nothing left to do.
    pub fn after(done: Option<u64>) -> Self {
        Self { done, kept: Vec::new(), wants_more: true, may_leave: false }
    }
}

/// How far one set of [`Pieces`] has come. It is part of the checkpoint format.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    pub size: u64,
    pub piece: u64,
    /// The first piece that was never handed out.
    pub next: u64,
    /// Earlier pieces that must be handed out again.
    pub again: BTreeSet<u64>,
}
