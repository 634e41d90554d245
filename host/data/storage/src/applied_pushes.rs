//! A shard's record of the pushes that it applied on arrival, so that a retry changes nothing.

use std::collections::{BTreeMap, VecDeque};

use sateen_model::{MAX_PUSHES_IN_FLIGHT, Refusal, Stamp, TrainerId};
use serde::{Deserialize, Serialize};

use crate::safeguards::Safeguard;

/// The most parts of one push to one shard, which is enough for 16 GiB.
const MAX_PARTS: usize = 65_536;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct AppliedPushes(BTreeMap<TrainerId, Account>);

#[derive(Clone, Default, Serialize, Deserialize)]
struct Account {
    incarnation: u32,
    /// The trainer will never send a lower sequence number for the first time.
    settled: u64,
    /// The parts that are applied, in the order of their pushes and their indices.
    open: VecDeque<Applied>,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Applied {
    sequence: u64,
    part: u32,
    /// The update count that the push's first part got, which all its parts share.
    updates: u64,
}

/// The place in the record of a part that is not applied yet.
pub(crate) struct Vacancy<'a> {
    open: &'a mut VecDeque<Applied>,
    place: usize,
    sequence: u64,
    part: u32,
}

impl AppliedPushes {
    /// Returns `None` if this part is a duplicate.
    pub(crate) fn open(&mut self, stamp: Stamp, part: u32) -> Result<Option<Vacancy<'_>>, Refusal> {
        let (trainer, sequence) = (stamp.id.trainer, stamp.id.sequence);
        if Safeguard::Duplicates.is_off() {
            self.0.clear();
        }
        let account = self.0.entry(trainer.id).or_default();
        if trainer.incarnation < account.incarnation {
            return Err(Refusal::Fenced(format!("{} has joined again since", trainer.id)));
        }
        if trainer.incarnation > account.incarnation {
            *account = Account { incarnation: trainer.incarnation, ..Account::default() };
        }
        let Account { settled, open, .. } = account;
        *settled = stamp.settled.min(sequence).max(*settled);
        while open.pop_front_if(|old| old.sequence < *settled).is_some() {}
        let Some(ahead) = sequence.checked_sub(*settled) else { return Ok(None) };
        if ahead >= MAX_PUSHES_IN_FLIGHT as u64 || part as usize >= MAX_PARTS {
            return Err(Refusal::Invalid(format!(
                "a trainer can have {MAX_PUSHES_IN_FLIGHT} pushes in flight, of {MAX_PARTS} parts a shard"
            )));
        }
        let key = |it: &Applied| (it.sequence, it.part);
        let place = match open.back().is_none_or(|last| key(last) < (sequence, part)) {
            true => Err(open.len()),
            false => open.binary_search_by_key(&(sequence, part), key),
        };
        Ok(place.err().map(|place| Vacancy { open, place, sequence, part }))
    }
}

impl Vacancy<'_> {
    /// The update count of the push's other parts, if any is applied.
    pub(crate) fn updates(&self) -> Option<u64> {
        let neighbours = [self.place.wrapping_sub(1), self.place].map(|it| self.open.get(it));
        neighbours
            .into_iter()
            .flatten()
            .find(|it| it.sequence == self.sequence)
            .map(|it| it.updates)
    }

    pub(crate) fn fill(self, updates: u64) {
        let Self { open, place, sequence, part } = self;
        open.insert(place, Applied { sequence, part, updates });
    }
}
