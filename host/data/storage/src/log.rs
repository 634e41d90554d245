//! Replication of one shard, as one of its holders sees it.
//!
//! The owner appends each change to a log of bytes, and acknowledges it once every backup has it.
//! A learner joins that log at its end, and the shard's contents follow as further entries.
//!
//! A holder refuses appends of any term but its own. In a new term, each backup first gives the
//! owner whatever it has beyond the owner's log, and the owner serves only once it has heard from
//! all. So every holder has a prefix of one log, and a handover is no different from a failover.

mod learner;

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sateen_model::{Append, Epoch, Extent, Holders, Refusal, ServerId, ShardId, Sharding};

use crate::budget::{Budget, Reservation};
use crate::safeguards::Safeguard;
use learner::LearnerCopy;

/// The size of an entry's header: its length, and whether it is only for a learner.
const HEAD_BYTES: usize = 9;
/// A learner that is still being sent the shard holds up updates only once it is this far behind.
const LEARNER_SLACK: u64 = 16 << 20;
/// A log shrinks back to this capacity after a burst. All logs together keep at most one part in
/// `KEPT_SHARE` of the server's memory limit.
const KEPT_CAPACITY: u64 = 1 << 20;
const KEPT_SHARE: u64 = 64;

/// A position in a shard's log. It covers all that the owner had done when it was issued.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Receipt {
    pub shard: ShardId,
    pub term: Epoch,
    pub end: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum LogRole {
    #[default]
    None,
    Owner,
    /// A backup. If it began as a learner, it has the epoch of that attempt.
    Backup(Option<Epoch>),
    Learner {
        since: Epoch,
        has_begun: bool,
    },
}

#[derive(Default)]
pub(crate) struct Log {
    shard: ShardId,
    term: Epoch,
    pub(crate) role: LogRole,
    /// The log from offset `base` on: whole entries up to `end`, and then any partial entry.
    bytes: Vec<u8>,
    base: u64,
    end: u64,
    /// The peers that this holder sends to, and how much of the log each has. An owner sends to its
    /// backups and its learner. A backup sends to a new owner until that has caught up.
    peers: BTreeMap<ServerId, Option<Extent>>,
    /// The backups that a new owner has not heard from.
    awaited: BTreeSet<ServerId>,
    learner_copy: Option<LearnerCopy>,
    /// The reservation for the capacity of `bytes`, and the number of the job's shards.
    memory: Option<(Reservation, u64)>,
}

impl Log {
    pub(crate) fn new(shard: ShardId) -> Self {
        Self { shard, ..Self::default() }
    }

    pub(crate) fn counted_in(self, budget: &Arc<Budget>, sharding: Sharding) -> Self {
        Self { memory: Some((Reservation::empty(budget), sharding.count() as u64)), ..self }
    }

    fn recount(&mut self) {
        let bytes = self.bytes.capacity() as u64;
        if let Some((memory, _)) = self.memory.as_mut().filter(|(it, _)| it.bytes() != bytes) {
            memory.resize(memory.bytes(), bytes);
        }
    }

    /// Takes the role that `holders` give to `own`. Returns whether the contents must be dropped.
    pub(crate) fn follow(&mut self, own: ServerId, holders: &Holders) -> bool {
        let role = match (holders.copies.iter().position(|&it| it == own), holders.learner) {
            (Some(0), _) => LogRole::Owner,
            (Some(_), _) => match self.role {
                LogRole::Learner { since, .. } => LogRole::Backup(Some(since)),
                LogRole::Backup(_) => self.role,
                LogRole::Owner | LogRole::None => LogRole::Backup(None),
            },
            (None, Some(learner)) if learner.server == own => match self.role {
                LogRole::Learner { since, .. } if since == learner.since => self.role,
                _ => LogRole::Learner { since: learner.since, has_begun: false },
            },
            (None, _) => LogRole::None,
        };
        let is_other = role != self.role || self.term == Epoch::default();
        let is_void = is_other && matches!(role, LogRole::None | LogRole::Learner { .. });
        if is_void {
            *self = Self { memory: self.memory.take(), ..Self::new(self.shard) };
            self.recount();
        }
        self.role = role;
        if std::mem::replace(&mut self.term, holders.term) != holders.term {
            self.begin_term(holders);
        }
        if role == LogRole::Owner {
            self.mind_holders(holders);
        }
        is_void
    }

    fn begin_term(&mut self, holders: &Holders) {
        // The new owner may write another entry in the place of one that came only in part.
        self.drop_partial();
        (self.peers, self.awaited, self.learner_copy) = Default::default();
        match self.role {
            LogRole::Owner => self.awaited.extend(&holders.copies[1..]),
            LogRole::Backup(_) => _ = self.peers.insert(holders.owner(), None),
            LogRole::Learner { .. } | LogRole::None => {}
        }
    }

    fn mind_holders(&mut self, holders: &Holders) {
        let learner_copy = self.learner_copy.take();
        self.learner_copy = holders.learner.map(|learner| {
            learner_copy.filter(|it| it.since == learner.since).unwrap_or_else(|| {
                self.peers.remove(&learner.server);
                LearnerCopy {
                    learner: learner.server,
                    since: learner.since,
                    start: None,
                    end: None,
                }
            })
        });
        self.peers.retain(|&peer, _| holders.all().any(|it| it == peer));
        self.awaited.retain(|peer| holders.copies.contains(peer));
        self.trim(self.shared(None));
    }

    pub(crate) fn term(&self) -> Epoch {
        self.term
    }

    /// Whether this owner serves: not while it waits for its backups. Other holders refuse.
    pub(crate) fn is_serving(&self) -> Result<bool, Refusal> {
        (self.role == LogRole::Owner).then_some(self.awaited.is_empty()).ok_or(Refusal::StaleMap)
    }

    pub(crate) fn has_peers(&self) -> bool {
        !self.peers.is_empty()
    }

    pub(crate) fn receipt(&self) -> Receipt {
        Receipt { shard: self.shard, term: self.term, end: self.end }
    }

    /// Whether every holder that may take over has the log up to `receipt`.
    pub(crate) fn is_safe(&self, receipt: &Receipt) -> Result<bool, Refusal> {
        if self.role != LogRole::Owner || self.term != receipt.term {
            return Err(Refusal::StaleMap);
        }
        let learner = self.learner_copy.as_ref().filter(|it| it.end.is_none()).map(|it| it.learner);
        Ok(self.peers.iter().all(|(&peer, has)| {
            let slack = if learner == Some(peer) { LEARNER_SLACK } else { 0 };
            has.is_some_and(|has| has.whole + slack >= receipt.end)
        }))
    }

    pub(crate) fn append(&mut self, entry: &[u8], is_for_learner: bool) {
        if self.has_peers() {
            // The start of an entry may be left from a backup that has died since.
            self.drop_partial();
            self.bytes.extend((entry.len() as u64).to_le_bytes());
            self.bytes.push(is_for_learner.into());
            self.bytes.extend_from_slice(entry);
            self.end = self.received();
            self.recount();
        }
    }

    fn drop_partial(&mut self) {
        self.bytes.truncate((self.end - self.base) as usize);
    }

    fn received(&self) -> u64 {
        self.base + self.bytes.len() as u64
    }

    /// The offset up to which all peers but `apart` have the log.
    fn shared(&self, apart: Option<ServerId>) -> u64 {
        if !self.awaited.is_empty() || self.role != LogRole::Owner {
            return self.base;
        }
        let others = self.peers.iter().filter(|(peer, _)| Some(**peer) != apart);
        others.map(|(_, has)| has.unwrap_or_default().whole).fold(self.end, u64::min)
    }

    fn trim(&mut self, to: u64) {
        let to = to.clamp(self.base, self.end);
        self.bytes.drain(..(to - self.base) as usize);
        self.base = to;
        let share =
            self.memory.as_ref().map(|(it, shards)| it.budget().limit() / KEPT_SHARE / shards);
        let kept = share.map_or(KEPT_CAPACITY, |share| share.min(KEPT_CAPACITY)) as usize;
        if self.bytes.len() <= self.bytes.capacity() / 4 {
            self.bytes.shrink_to(kept.max(2 * self.bytes.len()));
            self.recount();
        }
    }

    /// The next append for `peer`: at most `limit` bytes of the log that it lacks.
    pub(crate) fn outgoing(&self, peer: ServerId, limit: usize) -> Option<Append> {
        let has = self.peers.get(&peer).filter(|_| self.awaited.is_empty())?;
        if has.is_some_and(|has| has.received >= self.end) {
            return None;
        }
        let at = has.map_or(self.end, |has| has.received.max(self.base));
        let lacked = &self.bytes[(at - self.base) as usize..(self.end - self.base) as usize];
        let learner_copy =
            self.learner_copy.as_ref().filter(|learner_copy| learner_copy.learner == peer);
        Some(Append {
            shard: self.shard,
            term: self.term,
            at,
            end: self.end,
            shared: self.shared(Some(peer)),
            start: learner_copy
                .and_then(|learner_copy| Some((learner_copy.since, learner_copy.start?))),
            bytes: lacked[..lacked.len().min(limit)].to_vec(),
        })
    }

    /// Records the answer of `peer` to an append of `term`.
    pub(crate) fn acknowledged(&mut self, peer: ServerId, term: Epoch, extent: Extent) {
        if term == self.term && self.peers.contains_key(&peer) {
            self.note(peer, extent);
        }
    }

    fn note(&mut self, peer: ServerId, extent: Extent) {
        let has = self.peers.entry(peer).or_default().get_or_insert(extent);
        (has.whole, has.received) =
            (has.whole.max(extent.whole), has.received.max(extent.received));
        self.trim(self.shared(None));
    }

    /// Takes in an append. Its whole entries then come from [`Self::unread`].
    pub(crate) fn receive(
        &mut self,
        from: ServerId,
        append: &Append<&[u8]>,
    ) -> Result<(), Refusal> {
        match (&mut self.role, append.start) {
            _ if append.term != self.term => return Err(Refusal::StaleMap),
            (LogRole::Learner { since, has_begun }, Some((attempt, start)))
                if *since == attempt =>
            {
                if !std::mem::replace(has_begun, true) {
                    (self.base, self.end) =
                        (start.min(i64::MAX as u64), start.min(i64::MAX as u64));
                }
            }
            (LogRole::Learner { has_begun: true, .. }, None) => {}
            // This backup was dropped and missed updates. It needs the map that makes it a learner.
            (LogRole::Backup(learned), Some((attempt, _))) if *learned != Some(attempt) => {
                return Err(Refusal::StaleMap);
            }
            // The owner sends nothing until it has caught up, so the backup stops sending to it.
            (LogRole::Backup(_), _) => self.peers.clear(),
            (LogRole::Owner, _) if self.awaited.contains(&from) => {}
            (LogRole::Owner, _) => return Ok(()),
            (LogRole::Learner { .. } | LogRole::None, _) => return Err(Refusal::StaleMap),
        }
        let known = self.received().checked_sub(append.at);
        self.bytes.extend_from_slice(
            known.and_then(|known| append.bytes.get(known as usize..)).unwrap_or_default(),
        );
        self.recount();
        Ok(())
    }

    /// The entries that have become whole, and are meant for this holder. Those that lie
    /// within the last `append` are lent from there.
    pub(crate) fn unread<'a>(&mut self, append: &Append<&'a [u8]>) -> Vec<Cow<'a, [u8]>> {
        let mut entries = Vec::new();
        while let Some((&[length @ .., is_for_learner], rest)) =
            self.bytes[(self.end - self.base) as usize..].split_first_chunk::<HEAD_BYTES>()
            && let Some(entry) = rest.get(..u64::from_le_bytes(length) as usize)
        {
            let is_learner = matches!(self.role, LogRole::Learner { .. });
            let skips_updates = is_learner && Safeguard::CatchUp.is_off();
            if if is_for_learner == 0 { !skips_updates } else { is_learner } {
                let start = (self.end + HEAD_BYTES as u64).checked_sub(append.at);
                let lent =
                    start.and_then(|start| append.bytes.get(start as usize..)?.get(..entry.len()));
                entries.push(lent.map_or_else(|| entry.to_vec().into(), Cow::Borrowed));
            }
            self.end += (HEAD_BYTES + entry.len()) as u64;
        }
        entries
    }

    /// The answer to `append`. Call it once the append's entries are replayed.
    pub(crate) fn answer(&mut self, from: ServerId, append: &Append<&[u8]>) -> Extent {
        if self.role != LogRole::Owner {
            self.trim(append.shared);
        } else if self.end >= append.end && self.awaited.remove(&from) {
            self.note(from, Extent { whole: append.end, received: append.end });
        }
        Extent { whole: self.end, received: self.received() }
    }
}

#[cfg(test)]
mod tests;

#[cfg(test)]
mod properties;
