//! The keys that have lately changed in a shard, from which followers catch up.
//!
//! One journal serves all followers, and holds no values. So a follower costs nothing while it does
//! not ask, and one that asks late gets each changed row once. A journal begins when a follower
//! first asks, and ends when it has filled up since any last did.
//!
//! Each replica keeps its own, with offsets of its own. The owner logs a *bookmark* whenever it
//! answers, by which a later owner translates a cursor. So a failover or a move needs no new copy.

use std::collections::VecDeque;

use sateen_model::{Epoch, FeedCursor, ParameterId};
use serde::{Deserialize, Serialize};

use crate::budget::Reservation;

/// The bookkeeping of a run of keys, or a bookmark, takes about the memory of this many keys.
const KEYS_AN_ENTRY: usize = 4;

/// The end of the journal of the owner of `term`, as it answered a follower.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub(crate) struct Bookmark {
    pub(crate) term: Epoch,
    pub(crate) offset: u64,
}

#[derive(Default)]
pub(crate) struct Journal {
    /// The offset of the first key.
    start: u64,
    keys: VecDeque<u64>,
    /// The parameter of each run of keys, and the offset at which the run ends.
    runs: VecDeque<(ParameterId, u64)>,
    /// Each bookmark, with this journal's own offset at the time.
    bookmarks: VecDeque<(Bookmark, u64)>,
    /// The offset after the last change to the shard's parameters.
    declared: u64,
    /// The most keys, and the memory for them. `None` while nobody follows.
    room: Option<(usize, Reservation)>,
    /// Whether the changes that are replayed only copy the shard to this learner.
    pub(crate) is_muted: bool,
}

impl Journal {
    pub(crate) fn end(&self) -> u64 {
        self.start + self.keys.len() as u64
    }

    #[inline]
    pub(crate) fn note(&mut self, parameter: ParameterId, keys: &[u64]) {
        if self.room.is_some() && !self.is_muted && !keys.is_empty() {
            self.append(parameter, keys);
        }
    }

    /// Notes that a parameter has come or gone, as a key of no parameter.
    pub(crate) fn note_declared(&mut self) {
        self.note(ParameterId::default(), &[0]);
        self.declared = self.end();
    }

    fn append(&mut self, parameter: ParameterId, keys: &[u64]) {
        let most = self.room.as_ref().map_or(0, |(most, _)| *most);
        while self.keys.len() + keys.len() + self.entries() * KEYS_AN_ENTRY > most {
            let last_asked = self.bookmarks.back().map_or(0, |(_, own)| *own);
            let Some((_, end)) = self.runs.pop_front().filter(|(_, end)| *end <= last_asked) else {
                // No cursor that was given out is within the next journal.
                *self = Self { start: self.end() + 1, ..Self::default() };
                return;
            };
            self.keys.drain(..(end - self.start) as usize);
            self.start = end;
            while self.bookmarks.pop_front_if(|(_, own)| *own < end).is_some() {}
        }
        if self.keys.len() + keys.len() > self.keys.capacity() {
            let wanted = (2 * (self.keys.len() + keys.len())).min(most);
            self.keys.reserve_exact(wanted - self.keys.len());
            let bytes = (self.keys.capacity() * size_of::<u64>()) as u64;
            self.room.iter_mut().for_each(|(_, memory)| memory.resize(memory.bytes(), bytes));
        }
        self.keys.extend(keys);
        self.runs.push_back((parameter, self.end()));
    }

    fn entries(&self) -> usize {
        self.runs.len() + self.bookmarks.len()
    }

    /// The last bookmark, if nothing has changed since.
    pub(crate) fn current_bookmark(&self) -> Option<Bookmark> {
        self.bookmarks.back().filter(|(_, own)| *own == self.end()).map(|(last, _)| *last)
    }

    /// Adds a bookmark at the end, and keeps up to `most` keys from now on. Returns whether it is new.
    pub(crate) fn add_bookmark(
        &mut self,
        bookmark: Bookmark,
        most: usize,
        memory: impl FnOnce() -> Reservation,
    ) -> bool {
        self.room.get_or_insert_with(|| (most, memory())).0 = most;
        let is_new = self.bookmarks.back().is_none_or(|(last, _)| *last != bookmark);
        self.bookmarks.extend(is_new.then_some((bookmark, self.end())));
        is_new
    }

    /// The offset from which a follower lacks changes, for the owner of `term`. `None` if the
    /// journal does not reach back that far.
    pub(crate) fn locate(&self, cursor: &FeedCursor, term: Epoch) -> Option<u64> {
        let is_before = |it: &Bookmark| it.term == cursor.term && it.offset <= cursor.offset;
        let own = match cursor.term == term {
            true => cursor.offset,
            false => self.bookmarks.iter().rfind(|(it, _)| is_before(it))?.1,
        };
        (self.room.is_some() && (self.start..=self.end()).contains(&own)).then_some(own)
    }

    pub(crate) fn has_declared_since(&self, offset: u64) -> bool {
        offset < self.declared
    }

    /// The keys from `offset` on, in runs of one parameter.
    pub(crate) fn since(&self, mut offset: u64) -> impl Iterator<Item = (ParameterId, &[u64])> {
        let (first, (front, back)) =
            (self.runs.partition_point(|(_, end)| *end <= offset), self.keys.as_slices());
        self.runs.range(first..).flat_map(move |&(parameter, end)| {
            let [from, to] =
                [std::mem::replace(&mut offset, end), end].map(|it| (it - self.start) as usize);
            let wrapped = from.saturating_sub(front.len())..to.saturating_sub(front.len());
            let halves = [&front[from.min(front.len())..to.min(front.len())], &back[wrapped]];
            halves.into_iter().filter(|keys| !keys.is_empty()).map(move |keys| (parameter, keys))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Budget;

    #[test]
    fn it_wraps_around_while_a_follower_asks_and_frees_its_memory_once_none_does() {
        let (budget, mut journal, term) = (Budget::new(1 << 30), Journal::default(), Epoch(1));
        let ask = |journal: &mut Journal| {
            let offset = journal.end();
            journal.add_bookmark(Bookmark { term, offset }, 100, || budget.for_followers(0));
            FeedCursor { term, offset, copy: None }
        };
        let first = ask(&mut journal);
        for round in 0..50 {
            let (cursor, keys) = (ask(&mut journal), Vec::from_iter(round..round + 7));
            journal.note(ParameterId(1), &keys);
            let lacked = journal.since(journal.locate(&cursor, term).unwrap());
            assert!(lacked.flat_map(|(_, keys)| keys).eq(&keys));
            assert!((1..=800).contains(&budget.used()));
        }
        assert_eq!(journal.locate(&first, term), None);

        let last = ask(&mut journal);
        (0..50).for_each(|key| journal.note(ParameterId(1), &[key; 7]));
        assert_eq!((budget.used(), journal.locate(&last, term)), (0, None));
        ask(&mut journal);
        assert_eq!(journal.locate(&last, term), None);
    }
}
