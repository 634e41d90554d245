//! Fetches from a job's servers what a draft lacks, until all shards have given one revision.
//!
//! The follower first asks all shards for their latest rows. If a step has closed between two of
//! them, it names a revision, at which each shard then reads itself. If training has passed that
//! before the request arrives, it names one further ahead. So the servers keep no old values, and
//! no step waits.

use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use sateen_model::{
    Epoch, Feed, FeedCursor, Mode, Refusal, Request, Revision, ServerId, ShardChanges, ShardId,
    ShardMap, Sharding,
};
use sateen_protocol::{Attempts, Driver, Link, Router};

use crate::{Draft, Snapshot};

/// The least and the most room that is asked for in an answer. It grows until the changes fit.
const ROOM: (u64, u64) = (1 << 20, 1 << 34);

/// Follows one run of a job. Use it with one draft, and only while nothing else changes that.
pub struct Follower {
    mode: Mode,
    shards: Vec<Known>,
    room: u64,
    /// The steps by which a revision that it names is ahead of the latest that it has seen.
    lead: u64,
    /// The latest map by which any shard began a copy. A rewind makes every shard do so, and
    /// nothing that was asked by an earlier map may be shown together with that.
    floor: Epoch,
    /// The number of requests so far, by which the shards take turns at being first.
    turns: usize,
}

#[derive(Clone, Copy, Default)]
struct Known {
    cursor: Option<FeedCursor>,
    /// The revision that the draft has whole, and the map by which it was asked for.
    whole: Option<(Revision, Epoch)>,
}

pub struct Caught {
    pub snapshot: Arc<Snapshot>,
    /// The snapshot has all that the job had done by this time of the driver's.
    pub as_of: Duration,
    /// The number of shards that were copied anew, and whether a revision had to be named.
    pub copies: usize,
    pub was_appointed: bool,
}

impl Known {
    fn is_copied(&self) -> bool {
        self.cursor.is_some_and(|it| it.copy.is_none())
    }
}

impl Follower {
    pub fn new(mode: Mode, sharding: Sharding, seed: u64, draft: &mut Draft) -> Self {
        draft.begin(sharding, seed);
        let shards = vec![Known::default(); sharding.count()];
        Self { mode, shards, room: ROOM.0, lead: 0, floor: Epoch::default(), turns: 0 }
    }

    /// Publishes the job's latest state. If the future is dropped, the next call goes on from there.
    pub async fn catch_up<D: Driver>(
        &mut self,
        router: &Router<D>,
        draft: &mut Draft,
    ) -> Result<Caught, Refusal> {
        let (mut attempts, mut at, mut copies) = (Attempts::default(), None, 0);
        let mut as_of = Duration::ZERO;
        loop {
            let map = router.map()?;
            if at.is_none() {
                as_of = router.driver().now();
            }
            // Outside sync mode, shards have no step in common, but all have what the roster has.
            let common = match self.mode {
                Mode::Sync => None,
                _ => Some(router.ask(&mut attempts, &Request::AwaitStep(0)).await?.step()),
            };
            let requests = self.requests(&map, at, draft);
            let asked = requests
                .iter()
                .map(|(owner, it)| router.call(*owner, async |link| link.feed(it).await));
            let outcomes = join_all(asked).await.into_iter().map(|it| attempts.judge(it));
            let answers = outcomes.collect::<Result<Vec<_>, _>>()?;
            let has_failed = answers.iter().any(Option::is_none);
            self.fit_room(answers.iter().flatten());
            for changes in answers.into_iter().flatten().flatten() {
                copies += usize::from(changes.is_reset);
                self.take(changes, common, map.epoch(), draft);
            }

            let whole = self
                .shards
                .iter()
                .map(|it| it.whole.filter(|it| it.1 >= self.floor).map(|it| it.0));
            let whole = whole.collect::<Option<Vec<_>>>().unwrap_or_default();
            match whole.iter().min().zip(whole.iter().max()) {
                Some((least, &latest)) if *least == latest => {
                    if at.is_some() {
                        self.lead -= self.lead.div_ceil(8);
                    }
                    let (snapshot, was_appointed) = (draft.publish(latest), at.is_some());
                    return Ok(Caught { snapshot, as_of, copies, was_appointed });
                }
                Some((&least, &latest)) => at = Some(self.next_revision(at, least, latest)),
                None => at = None,
            }
            if has_failed {
                router.recover(&map, &mut attempts).await?;
            }
        }
    }

    /// Doubles the room if the changes have not fit, and halves it if they need far less.
    fn fit_room<'a>(&mut self, answers: impl Iterator<Item = &'a Vec<ShardChanges>> + Clone) {
        let known = |it: &ShardChanges| self.shards[it.shard.0 as usize];
        // A copy that begins again under the same owner has been too slow for the journal, and one
        // that stays at its place has lost all the room to it.
        let is_cramped = |it: &ShardChanges| match it.is_reset {
            _ if it.revision.is_some() => false,
            true => known(it).cursor.is_some_and(|old| old.term == it.cursor.term),
            false => {
                known(it).is_copied() || known(it).cursor.and_then(|old| old.copy) == it.cursor.copy
            }
        };
        let bytes = |all: &Vec<ShardChanges>| all.iter().map(|it| it.bytes() as u64).sum::<u64>();
        if answers.clone().flatten().any(is_cramped) {
            self.room = (2 * self.room).min(ROOM.1);
        } else if answers.map(bytes).all(|bytes| bytes < self.room / 4) {
            self.room = (self.room / 2).max(ROOM.0);
        }
    }

    /// The revision to name, after one that was `named` has brought those from `least` to `latest`.
    fn next_revision(
        &mut self,
        named: Option<Revision>,
        least: Revision,
        latest: Revision,
    ) -> Revision {
        match named {
            Some(named) if least < named => {
                self.lead = self.lead.saturating_sub((named.step - least.step).max(1));
            }
            Some(_) => self.lead = (2 * self.lead).max(1),
            None => {}
        }
        latest.max(Revision { step: latest.step.saturating_add(self.lead), amendments: 0 })
    }

    /// A request for each server that has a shard which is not known to be `at` that revision.
    fn requests(
        &mut self,
        map: &ShardMap,
        at: Option<Revision>,
        draft: &Draft,
    ) -> Vec<(ServerId, Feed)> {
        let mut due = Vec::new();
        for (known, shard) in self.shards.iter_mut().zip((0..).map(ShardId)) {
            known.whole.take_if(|(own, _)| Some(*own) != at);
            due.extend(known.whole.is_none().then_some(shard));
        }
        self.turns += 1;
        let tables = draft.choice.tables.as_ref().map(|it| Vec::from_iter(it.iter().copied()));
        let request = |(owner, mut shards): (_, Vec<ShardId>)| {
            let (known, first) =
                (|shard: &ShardId| self.shards[shard.0 as usize], self.turns % shards.len());
            shards.rotate_left(first);
            // Copies get the room that is left, and one ends before the next begins.
            shards.sort_by_key(|it| (!known(it).is_copied(), known(it).cursor.is_none()));
            let shards = shards.iter().map(|it| (*it, known(it).cursor)).collect();
            (owner, Feed { shards, tables: tables.clone(), at, room: self.room })
        };
        map.by_owner(due).into_iter().map(request).collect()
    }

    fn take(
        &mut self,
        changes: ShardChanges,
        common: Option<u64>,
        epoch: Epoch,
        draft: &mut Draft,
    ) {
        let ShardChanges { shard, is_reset, cursor, revision, parameters, rows } = changes;
        let known = &mut self.shards[shard.0 as usize];
        if is_reset {
            self.floor = self.floor.max(epoch);
            draft.begin_copy(shard);
        }
        parameters.inspect(|listed| draft.list(shard, listed.iter()));
        rows.iter().for_each(|it| {
            draft.change((shard, it.parameter), (&it.keys, &it.weights), &it.removed)
        });
        if cursor.copy.is_none() && (is_reset || !known.is_copied()) {
            draft.end_copy(shard);
        }
        let revision =
            revision.map(|own| common.map_or(own, |step| Revision { step, amendments: 0 }));
        *known = Known { cursor: Some(cursor), whole: revision.map(|it| (it, epoch)) };
    }
}
