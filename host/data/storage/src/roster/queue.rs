//! The work queue of one set of pieces: which are left, and which trainers have the others.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use sateen_model::{Cursor, TrainerId};
use serde::{Deserialize, Serialize};

/// A piece is finished once it is in none of `cursor`, `held` and `finishing`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Queue {
    pub(super) cursor: Cursor,
    held: BTreeSet<(TrainerId, u64)>,
    /// The pieces that a trainer has moved on from, each with the step of its last push.
    finishing: BTreeMap<u64, (TrainerId, u64)>,
    /// Whether a piece was asked for, and whether one was handed out, since the shards were filled.
    pub(super) was_asked: bool,
    pub(super) has_handed_out: bool,
}

impl Queue {
    pub(super) fn new(cursor: Cursor) -> Self {
        let (held, finishing) = (BTreeSet::new(), BTreeMap::new());
        Self { cursor, held, finishing, was_asked: false, has_handed_out: false }
    }

    /// The trainer's lowest piece that is not among those that it `knows` it has.
    pub(super) fn held_by(&self, trainer: TrainerId, knows: &[u64]) -> Option<u64> {
        let knows = BTreeSet::from_iter(knows);
        self.held.range(all_of(trainer)).map(|it| it.1).find(|piece| !knows.contains(piece))
    }

    /// Finishes a piece: at once, or else when step `pushed_in` is applied. Returns false if the
    /// trainer does not have it.
    pub(super) fn move_on(
        &mut self,
        trainer: TrainerId,
        piece: u64,
        pushed_in: Option<u64>,
    ) -> bool {
        let was_held = self.held.remove(&(trainer, piece));
        self.finishing.extend(pushed_in.filter(|_| was_held).map(|step| (piece, (trainer, step))));
        was_held
    }

    /// Gives the trainer the lowest piece that is left, if its number is below `count`.
    pub(super) fn hand_out(&mut self, trainer: TrainerId, count: u64) -> Option<u64> {
        self.was_asked |= count > 0;
        let Cursor { next, again, .. } = &mut self.cursor;
        let piece = Some(again.first().copied().unwrap_or(*next)).filter(|&piece| piece < count)?;
        *next += u64::from(!again.remove(&piece));
        self.held.insert((trainer, piece));
        self.has_handed_out = true;
        Some(piece)
    }

    /// Whether none of the first `count` pieces is out, and so none can come back. A restarted
    /// trainer may ask for fewer passes than the others have reached.
    pub(super) fn is_at_rest(&self, count: u64) -> bool {
        let out = self.held.iter().map(|(_, piece)| piece).chain(self.finishing.keys());
        out.min().is_none_or(|&first| first >= count)
    }

    pub(super) fn applied(&mut self, steps: u64) {
        self.finishing.retain(|_, (_, step)| *step >= steps);
    }

    /// Takes back a trainer's pieces, and those whose last push is in a step that it has not ended.
    pub(super) fn take_back(&mut self, trainer: TrainerId, ended: u64) {
        let dropped =
            self.finishing.extract_if(.., |_, (own, step)| *own == trainer && *step >= ended);
        let held = self.held.extract_if(all_of(trainer), |_| true).map(|(_, piece)| piece);
        self.cursor.again.extend(dropped.map(|(piece, _)| piece).chain(held));
    }

    /// The cursor for a checkpoint, with all unfinished pieces put back as if every trainer died.
    pub(super) fn saved(&self) -> Cursor {
        let mut cursor = self.cursor.clone();
        cursor.again.extend(self.held.iter().map(|(_, piece)| piece).chain(self.finishing.keys()));
        cursor
    }
}

fn all_of(trainer: TrainerId) -> RangeInclusive<(TrainerId, u64)> {
    (trainer, 0)..=(trainer, u64::MAX)
}
