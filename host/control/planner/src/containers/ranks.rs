//! Distributed groups, whose instances are the ranks of one program.
//!
//! They meet at rank 0, so that starts first. None can go on without the others, so when one is to
//! be launched again, all are.

use sateen_model::{ContainerId, LaunchId};

use super::group::Group;
use super::instance::{Instance, Phase};
use super::{Planner, Time};

impl Group {
    /// Whether the other ranks let this one be launched now.
    pub(super) fn lets_rank_start(&self, rank: usize, now: Time) -> bool {
        let is_due = |it: &Instance| {
            matches!(it.phase, Phase::Waiting(until) if now >= until) && it.settling.is_none()
        };
        let first = &self.instances[0];
        match rank {
            _ if !self.spec.distributed => true,
            0 => self.instances.iter().all(is_due),
            _ => {
                first.life().map_or(first.is_done(), |it| it.pid.is_some() && it.stopping.is_none())
            }
        }
    }

    /// Has all ranks of a distributed group launched anew. That counts as no failure of theirs.
    pub(super) fn regroup(&mut self, now: Time) {
        let size = self.size as usize;
        for instance in self.instances.iter_mut().take(size).filter(|_| self.spec.distributed) {
            match &mut instance.phase {
                Phase::Alive(life) => {
                    life.regroups |= life.stopping.is_none();
                    life.stop(now);
                }
                Phase::Waiting(_) => {}
                _ => instance.phase = Phase::Waiting(now),
            }
        }
    }
}

impl Planner {
    /// The latest launch of a group's first instance.
    pub fn first_rank(&self, group: &str) -> LaunchId {
        let id = ContainerId::new(group, 0);
        LaunchId { launch: self.instance(&id).map_or(0, |it| it.launch), id }
    }
}
