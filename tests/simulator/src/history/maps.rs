//! Counts and checks what the master has decided.

use std::fmt;

use sateen_fleet::Outcome;
use sateen_model::{Holders, ServerId, ShardMap};

use super::History;
use crate::Event;
use crate::job::Job;
use crate::optimizer::tag_of;
use crate::runtime::{check, count, trace};
use crate::world::World;

/// Of one plan: only a failure may leave a shard with fewer copies than it should have.
pub(crate) fn check_change(job: &Job, before: &ShardMap, after: &ShardMap, outcomes: &[Outcome]) {
    check!(
        after.epoch() > before.epoch() || after == before,
        "epoch {} names two maps",
        after.epoch()
    );
    for (shard, (old, new)) in before.holders().iter().zip(after.holders()).enumerate() {
        let left = old.copies.iter().filter(|&&it| !is_taken(it, outcomes)).count();
        let needed = left.min(job.replicas as usize);
        check!(new.copies.len() >= needed, "a needed copy of shard {shard} is dropped");
    }
}

fn is_taken(server: ServerId, outcomes: &[Outcome]) -> bool {
    outcomes.iter().any(|it| matches!(it, Outcome::TakenOver { from, .. } if *from == server))
}

impl History {
    pub(crate) fn stored(
        &mut self,
        world: &World,
        [before, after]: [Option<&ShardMap>; 2],
        outcomes: &[Outcome],
    ) {
        for outcome in outcomes {
            self.note(world, outcome);
        }
        after.filter(|_| before != after).inspect(|map| trace!("{}", Listed(map)));
        let Some((before, after)) = before.zip(after).filter(|(old, new)| old != new) else {
            return;
        };
        for (old, new) in before.holders().iter().zip(after.holders()) {
            if new.owner() != old.owner() && !is_taken(old.owner(), outcomes) {
                count(Event::Handover);
            }
            if new.copies.iter().any(|it| !old.copies.contains(it)) {
                count(Event::Copy);
            }
        }
        let is_whole = |it: &Holders| it.copies.len() as u64 >= world.job.replicas;
        if after.holders().iter().all(is_whole) {
            self.blows.clear();
        }
    }

    fn note(&mut self, world: &World, outcome: &Outcome) {
        trace!("{outcome:?}");
        match outcome {
            &Outcome::TakenOver { from, is_silent, .. } => {
                count(if is_silent { Event::SilentFailover } else { Event::Failover });
                self.blows.insert(from);
            }
            Outcome::Lost(servers) => {
                self.blows.extend(servers);
                let has_crashed = !servers.is_disjoint(&world.cluster.borrow().crashed);
                check!(has_crashed, "the master itself has stopped a last copy, on {servers:?}");
                let (blows, replicas) = (self.blows.len() as u64, world.job.replicas);
                check!(
                    blows >= replicas,
                    "{blows} failures have lost a shard of {replicas} copies"
                );
            }
            Outcome::Swapped { ticket, name, step, .. } => {
                count(Event::Swap);
                self.swaps.extend(
                    (name == world.job.table.optimizer()).then_some((*ticket as usize, *step)),
                );
            }
            Outcome::NotSwapped { .. } => count(Event::RefusedSwap),
            Outcome::RolledBack { from, .. } => {
                count(Event::Rollback);
                let is_faulty = world.plugins.borrow()[tag_of(from)].faults_from.is_some();
                check!(is_faulty, "version {} is rolled back, and has no fault", from.plugin);
            }
            Outcome::Passed(_) => count(Event::Probation),
            Outcome::FullyReplicated => {}
        }
    }
}

/// For each shard: its copies, any learner, and its term.
struct Listed<'a>(&'a ShardMap);

impl fmt::Display for Listed<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "map {}:", self.0.epoch())?;
        self.0.holders().iter().try_for_each(|Holders { copies, term, learner }| {
            let copies = Vec::from_iter(copies.iter().map(ToString::to_string)).join(",");
            let learner = learner.map(|it| format!("+{}", it.server)).unwrap_or_default();
            write!(f, " {copies}{learner}@{term}")
        })
    }
}
