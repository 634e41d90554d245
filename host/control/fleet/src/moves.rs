//! Changes the shard map, one epoch at a time, until it matches the target placement.
//!
//! A move adds a copy and then hands the shard over. The old copies stay as backups until all moves
//! are done, so a new server that dies midway costs nothing, and going back copies nothing.
//! Only where servers share a memory that is too small for both does each old copy go at once.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sateen_model::{Epoch, Holders, Learner, ServerId, ShardId, ShardMap};
use serde::{Deserialize, Serialize};

use crate::reports::Reports;
use crate::room::Headroom;
use crate::target::{Target, target};
use crate::{Outcome, Pool, View};

/// How long a missing server has to come back before its copies are rebuilt on others. Without the
/// wait, they would move twice.
const PATIENCE: Duration = Duration::from_secs(5);

/// How far the shard map is from its target. No count includes the roster.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct ShardProgress {
    /// The number of under-replicated shards.
    pub short: usize,
    /// The number of copies still to be made, and the number lacking when the target was chosen.
    pub to_copy: usize,
    pub copies_in_all: usize,
    /// Whether the map matches the target for all expected servers, and every server has that map.
    pub is_settled: bool,
    /// A server that has no memory for a shard that it should take.
    pub full: Option<ServerId>,
}

pub(crate) struct Facts<'a> {
    pub(crate) view: &'a View,
    pub(crate) reports: &'a Reports,
    pub(crate) pools: &'a [Pool],
    /// Whether a server has the optimizers, and so can be given shards.
    pub(crate) is_ready: &'a dyn Fn(ServerId) -> bool,
    pub(crate) now: Duration,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Moves {
    shards: usize,
    replicas: usize,
    pub(crate) map: Option<ShardMap>,
    /// The epoch of the last map, kept even when that map is lost.
    epoch: Epoch,
    short_since: Option<Duration>,
    /// Since when no copy has been under way, because the next one lacks the memory to begin.
    #[serde(skip)]
    starved_since: Option<Duration>,
    #[serde(skip)]
    aim: Option<CachedTarget>,
    #[serde(skip)]
    pub(crate) census: ShardProgress,
}

/// A target placement, with the inputs that it was computed from.
#[derive(Clone, Debug)]
struct CachedTarget {
    nodes: BTreeMap<ServerId, usize>,
    balances: bool,
    target: Target,
    copies_in_all: usize,
}

impl Moves {
    pub(crate) fn new(shards: u32, replicas: u32) -> Self {
        Self { shards: shards as usize, replicas: replicas as usize, ..Self::default() }
    }

    pub(crate) fn forget(&mut self) {
        (self.aim, self.census) = Default::default();
    }

    pub(crate) fn abandon(&mut self) {
        self.forget();
        (self.map, self.short_since) = (None, None);
    }

    fn next_epoch(&self) -> Epoch {
        Epoch(self.epoch.0 + 1)
    }

    /// The target placement of all shards and of the roster, which goes where the first shard does.
    fn target(
        &self,
        present: &[Vec<ServerId>],
        nodes: &BTreeMap<ServerId, usize>,
        balances: bool,
    ) -> Target {
        let mut target = target(present, nodes, self.replicas, balances);
        target.extend(target.first().cloned());
        target
    }

    fn next_map(&self, holders: Vec<Holders>, view: &View) -> Option<ShardMap> {
        let addresses = view.servers.iter().map(|(&id, it)| (id, it.address.clone())).collect();
        ShardMap::new(self.next_epoch(), holders, addresses)
    }

    pub(crate) fn first_map(&self, view: &View) -> Option<ShardMap> {
        let nodes = view.servers.iter().map(|(&id, server)| (id, server.node)).collect();
        let target = self.target(&vec![Vec::new(); self.shards], &nodes, true);
        let holders = |copies| Holders { copies, term: self.next_epoch(), learner: None };
        self.next_map(target.into_iter().map(holders).collect(), view)
    }

    pub(crate) fn begin(&mut self, map: ShardMap) {
        (self.epoch, self.map) = (map.epoch(), Some(map));
    }

    pub(crate) fn deadline(&self) -> Option<Duration> {
        let starved =
            self.starved_since.filter(|_| self.aim.is_some() && self.census.full.is_none());
        self.short_since.filter(|_| self.aim.is_none()).or(starved).map(|since| since + PATIENCE)
    }

    pub(crate) fn plan(&mut self, facts: &Facts<'_>, is_saving: bool, outcomes: &mut Vec<Outcome>) {
        let Some(map) = self.map.take() else { return };
        let mut holders = map.holders().to_vec();
        if let Err(lost) = self.take_over(&mut holders, facts, outcomes) {
            self.abandon();
            return outcomes.push(Outcome::Lost(lost));
        }
        holders
            .iter_mut()
            .zip((0..).map(ShardId))
            .for_each(|(it, shard)| promote_learner(it, shard, facts));
        let is_short = |it: &Holders| it.copies.len() < self.replicas;
        self.census = ShardProgress::default();
        self.census.short = holders[..self.shards].iter().filter(|it| is_short(it)).count();
        if holders.iter().any(is_short) {
            self.short_since.get_or_insert(facts.now);
        } else if self.short_since.take().is_some() {
            outcomes.push(Outcome::FullyReplicated);
        }

        self.aim = self.choose_target(&holders, facts);
        if let Some(CachedTarget { target, balances, copies_in_all, .. }) = &self.aim {
            let has_map = |&it: &ServerId| {
                facts.reports.of(it).is_some_and(|it| it.server_state.epoch == map.epoch())
            };
            let is_heard = map.addresses().keys().all(has_map);
            let mut room = Headroom::new(&holders, target, facts.reports, facts.pools);
            let [full, starved] = self.begin_copies(&mut holders, target, &mut room, facts);
            let starved = starved.filter(|_| holders.iter().all(|it| it.learner.is_none()));
            self.starved_since = starved.map(|_| self.starved_since.unwrap_or(facts.now));
            let is_overdue = self.starved_since.is_some_and(|it| facts.now >= it + PATIENCE);
            self.census.full = full.or(starved.filter(|_| is_overdue));
            if is_heard && !is_saving {
                self.hand_over(&mut holders, target);
            }
            self.drop_surplus(&mut holders, target, room.is_tight());
            (self.census.to_copy, self.census.copies_in_all) =
                (self.lacking(&holders, target), *copies_in_all);
            let is_there = |(it, to): (&Holders, &Vec<_>)| {
                to.first() == Some(&it.owner())
                    && BTreeSet::from_iter(it.all()) == to.iter().copied().collect()
                    && it.learner.is_none()
            };
            self.census.is_settled =
                *balances && is_heard && map.holders().iter().zip(target).all(is_there);
        }
        let has_changed = holders != map.holders();
        self.census.is_settled &= !has_changed;
        self.begin(
            has_changed.then(|| self.next_map(holders, facts.view)).flatten().unwrap_or(map),
        );
    }

    /// Removes dead servers from all shards, and silent ones where another holder still answers.
    fn take_over(
        &self,
        all: &mut [Holders],
        Facts { view, reports, .. }: &Facts<'_>,
        outcomes: &mut Vec<Outcome>,
    ) -> Result<(), BTreeSet<ServerId>> {
        let lives = |server: &ServerId| view.servers.contains_key(server);
        let answers = |server: &ServerId| lives(server) && !reports.is_silent(*server);
        let lost = all.iter().filter(|it| !it.copies.iter().any(lives));
        let lost = BTreeSet::from_iter(lost.flat_map(|it| it.copies.iter().copied()));
        if !lost.is_empty() {
            return Err(lost);
        }
        let mut taken = BTreeMap::<ServerId, usize>::new();
        for (shard, holders) in all.iter_mut().enumerate() {
            let (owner, has_answer) = (holders.owner(), holders.copies.iter().any(answers));
            holders.learner.take_if(|learner| !answers(&learner.server));
            holders.copies.retain(|&it| {
                let stays = if has_answer { answers(&it) } else { lives(&it) };
                if !stays {
                    *taken.entry(it).or_default() +=
                        usize::from(it == owner && shard < self.shards);
                }
                stays
            });
            if holders.owner() != owner {
                (holders.term, holders.learner) = (self.next_epoch(), None);
            }
        }
        let outcome = |(from, shards)| Outcome::TakenOver { from, shards, is_silent: lives(&from) };
        outcomes.extend(taken.into_iter().map(outcome));
        Ok(())
    }

    /// The target to move towards, or `None` while it is better to wait for a missing server.
    fn choose_target(
        &mut self,
        holders: &[Holders],
        Facts { view, reports, now, .. }: &Facts<'_>,
    ) -> Option<CachedTarget> {
        let staying = view.servers.iter().filter(|(_, server)| !server.leaves);
        let balances = view.is_complete && staying.clone().all(|(&id, _)| !reports.is_silent(id));
        let usable = staying.filter(|(id, _)| !reports.is_silent(**id));
        let nodes = BTreeMap::from_iter(usable.map(|(&id, server)| (id, server.node)));
        // Servers that were just added can be drained at once, even while another is missing.
        let can_spare = view.servers.values().any(|it| it.leaves)
            && holders.iter().all(|it| {
                it.copies.iter().filter(|it| nodes.contains_key(it)).count() >= self.replicas
            });
        let is_overdue = self.short_since.is_some_and(|since| *now >= since + PATIENCE);
        if nodes.is_empty() || !(balances || can_spare || is_overdue) {
            return None;
        }
        self.aim.take().filter(|aim| aim.nodes == nodes && aim.balances == balances).or_else(|| {
            let present =
                Vec::from_iter(holders[..self.shards].iter().map(|it| it.all().collect()));
            let target = self.target(&present, &nodes, balances);
            Some(CachedTarget {
                copies_in_all: self.lacking(holders, &target),
                nodes,
                balances,
                target,
            })
        })
    }

    fn lacking(&self, holders: &[Holders], target: &Target) -> usize {
        let lacks =
            |(it, to): (&Holders, &Vec<_>)| to.iter().filter(|to| !it.copies.contains(to)).count();
        holders[..self.shards].iter().zip(target).map(lacks).sum()
    }

    /// Starts copies, under-replicated shards first. A server sends one and receives one at a time.
    /// Returns a server that has no room, and one that waits for old copies to free their memory.
    fn begin_copies(
        &self,
        all: &mut [Holders],
        target: &Target,
        room: &mut Headroom<'_>,
        facts: &Facts<'_>,
    ) -> [Option<ServerId>; 2] {
        let (mut sending, mut taking) = (BTreeSet::new(), BTreeSet::new());
        let (mut full, mut starved) = (None, None);
        for (holders, wanted) in all.iter_mut().zip(target) {
            if let Some(learner) = holders.learner.take().filter(|it| wanted.contains(&it.server)) {
                holders.learner = Some(learner);
                sending.insert(holders.owner());
                taking.insert(learner.server);
            }
        }
        let mut order = Vec::from_iter((0..all.len()).filter(|&it| all[it].learner.is_none()));
        order.sort_by_key(|&shard| all[shard].copies.len().min(self.replicas));
        for shard in order {
            let holders = &mut all[shard];
            if facts.reports.of(holders.owner()).is_none() {
                continue;
            }
            for &server in target[shard].iter().filter(|it| !holders.copies.contains(it)) {
                if sending.contains(&holders.owner())
                    || taking.contains(&server)
                    || !(facts.is_ready)(server)
                {
                    continue;
                }
                if !room.takes(server, shard, holders.copies.len() < self.replicas) {
                    full = Some(server);
                    continue;
                }
                if !room.borrow(server, shard) {
                    starved = Some(server);
                    continue;
                }
                holders.learner = Some(Learner { server, since: self.next_epoch() });
                sending.insert(holders.owner());
                taking.insert(server);
            }
        }
        [full, starved]
    }

    /// Hands one shard to its target owner. With one an epoch, requests wait for only one handover.
    fn hand_over(&self, all: &mut [Holders], target: &Target) {
        let mut waiting = all.iter_mut().zip(target).filter(|(it, _)| it.learner.is_none());
        waiting.find_map(|(holders, wanted)| {
            let place = holders
                .copies
                .iter()
                .position(|it| Some(it) == wanted.first())
                .filter(|&it| it > 0)?;
            holders.copies.swap(0, place);
            holders.term = self.next_epoch();
            Some(())
        });
    }

    /// Drops surplus copies once all moves are done or stuck, or at once if memory `is_tight`.
    fn drop_surplus(&self, all: &mut [Holders], target: &Target, is_tight: bool) {
        let is_done = |holders: &Holders, wanted: &Vec<ServerId>| {
            wanted.first() == Some(&holders.owner())
                && wanted.iter().all(|it| holders.copies.contains(it))
        };
        let is_stuck = self.census.full.is_some() && all.iter().all(|it| it.learner.is_none());
        if is_tight
            || is_stuck
            || all.iter().zip(target).all(|(holders, wanted)| is_done(holders, wanted))
        {
            for (holders, wanted) in all.iter_mut().zip(target) {
                if wanted.len() == self.replicas && is_done(holders, wanted) {
                    holders.copies.retain(|it| wanted.contains(it));
                }
            }
        }
    }
}

/// A learner that has caught up becomes a backup.
fn promote_learner(holders: &mut Holders, shard: ShardId, facts: &Facts<'_>) {
    let caught_up =
        facts.reports.of(holders.owner()).map_or(&[][..], |it| &it.server_state.caught_up);
    let learner = holders.learner.take_if(|learner| caught_up.contains(&(shard, learner.since)));
    holders.copies.extend(learner.map(|learner| learner.server));
}
