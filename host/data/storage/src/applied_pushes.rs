//! A shard's record of the pushes that it applied on arrival, so that a retry changes nothing.

use std::collections::BTreeMap;

use sateen_model::{MAX_PUSHES_IN_FLIGHT, PushId, Refusal, TrainerId};
use serde::{Deserialize, Serialize};

/// The most parts of one push to one shard, which is enough for 16 GiB.
const MAX_PARTS: usize = 65_536;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct AppliedPushes(BTreeMap<TrainerId, Account>);

#[derive(Clone, Default, Serialize, Deserialize)]
struct Account {
    incarnation: u32,
    /// The trainer will never send a lower sequence number for the first time.
    settled: u64,
    open: BTreeMap<u64, Entry>,
}

/// The parts of one push that are applied.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Entry {
    /// The update count that the push's first part got, which all its parts share.
    pub(crate) updates: Option<u64>,
    pub(crate) parts: Vec<u32>,
}

impl AppliedPushes {
    /// Returns the push's entry, or `None` if this part is a duplicate.
    pub(crate) fn open(
        &mut self,
        id: PushId,
        settled: u64,
        part: u32,
    ) -> Result<Option<&mut Entry>, Refusal> {
        let account = self.0.entry(id.trainer.id).or_default();
        if id.trainer.incarnation < account.incarnation {
            return Err(Refusal::Fenced(format!("{} has joined again since", id.trainer.id)));
        }
        if id.trainer.incarnation > account.incarnation {
            *account = Account { incarnation: id.trainer.incarnation, ..Account::default() };
        }
        account.settled = account.settled.max(settled.min(id.sequence));
        while let Some(old) = account.open.first_entry().filter(|old| *old.key() < account.settled)
        {
            old.remove();
        }
        let Some(ahead) = id.sequence.checked_sub(account.settled) else { return Ok(None) };
        if ahead >= MAX_PUSHES_IN_FLIGHT as u64 || part as usize >= MAX_PARTS {
            return Err(Refusal::Invalid(format!(
                "a trainer can have {MAX_PUSHES_IN_FLIGHT} pushes in flight, of {MAX_PARTS} parts a shard"
            )));
        }
        let entry = account.open.entry(id.sequence).or_default();
        Ok((!entry.parts.contains(&part)).then_some(entry))
    }
}
