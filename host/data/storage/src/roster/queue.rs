//! The work queue of one set of pieces: which are left, and which trainers have the others.

use std::collections::BTreeMap;

use sateen_model::{Cursor, TrainerId};
use serde::{Deserialize, Serialize};

/// A piece is finished once it is in none of `cursor`, `held` and `finishing`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Queue {
    pub(super) cursor: Cursor,
    held: BTreeMap<TrainerId, u64>,
    /// The pieces that a trainer has moved on from, each with the step of its last push.
    finishing: BTreeMap<u64, (TrainerId, u64)>,
    /// Whether a piece was asked for, and whether one was handed out, since the shards were filled.
    pub(super) was_asked: bool,
    pub(super) has_handed_out: bool,
}

impl Queue {
    pub(super) fn new(cursor: Cursor) -> Self {
        let (held, finishing) = (BTreeMap::new(), BTreeMap::new());
        Self { cursor, held, finishing, was_asked: false, has_handed_out: false }
    }

    pub(super) fn held_by(&self, trainer: TrainerId) -> Option<u64> {
        self.held.get(&trainer).copied()
    }

    /// Finishes the trainer's piece: at once, or else when step `pushed_in` is applied.
    pub(super) fn move_on(&mut self, trainer: TrainerId, pushed_in: Option<u64>) {
        let piece = self.held.remove(&trainer).zip(pushed_in);
        self.finishing.extend(piece.map(|(piece, step)| (piece, (trainer, step))));
    }

    /// Gives the trainer the lowest piece that is left, if its number is below `count`.
    pub(super) fn hand_out(&mut self, trainer: TrainerId, count: u64) -> Option<u64> {
        self.was_asked |= count > 0;
        let Cursor { next, again, .. } = &mut self.cursor;
        let piece = Some(again.first().copied().unwrap_or(*next)).filter(|&piece| piece < count)?;
        *next += u64::from(!again.remove(&piece));
        self.held.insert(trainer, piece);
        self.has_handed_out = true;
        Some(piece)
    }

    /// Whether no piece is out, and so none can come back.
    pub(super) fn is_at_rest(&self) -> bool {
        self.held.is_empty() && self.finishing.is_empty()
    }

    pub(super) fn applied(&mut self, steps: u64) {
        self.finishing.retain(|_, (_, step)| *step >= steps);
    }

    /// Takes back a trainer's piece, and those whose last push is in a step that it has not ended.
    pub(super) fn take_back(&mut self, trainer: TrainerId, ended: u64) {
        let dropped =
            self.finishing.extract_if(.., |_, (own, step)| *own == trainer && *step >= ended);
        self.cursor.again.extend(dropped.map(|(piece, _)| piece).chain(self.held.remove(&trainer)));
    }

    /// The cursor for a checkpoint, with all unfinished pieces put back as if every trainer died.
    pub(super) fn saved(&self) -> Cursor {
        let mut cursor = self.cursor.clone();
        cursor.again.extend(self.held.values().chain(self.finishing.keys()));
        cursor
    }
}
