//! Scales and restarts servers. This picks the servers to leave, and the fleet moves their shards.
//!
//! A restart adds a spare server, and then drains each server into the one that has just started.
//! So no server holds more than before, and no shard has fewer copies.

use std::collections::VecDeque;
use std::time::Duration;

use sateen_model::{ContainerId, Refusal};
use sateen_spec::SERVERS;
use serde::{Deserialize, Serialize};

use super::instance::{Instance, Phase, Search};
use super::{Planner, Time};

/// How often the handover of an evicted server's shards is tried, for as long as it lives.
const EVICTION_RETRY: Duration = Duration::from_secs(2);
/// How long an evicted server waits for a spare, if the other servers can take its shards.
const SPARE_LIMIT: Duration = Duration::from_secs(15);

#[derive(Debug, Serialize, Deserialize)]
pub(super) struct ServerChange {
    pub(super) from: u32,
    pub(super) to: u32,
    /// The instances that are still to be replaced, each with its launch.
    restarts: VecDeque<(usize, u64)>,

    /// Why the change must be rolled back.
    pub(super) trouble: Option<String>,
    /// Set while the change is being rolled back, to the deadline for its answer.
    pub(super) retreat: Option<Time>,
}

impl Planner {
    pub(super) fn check_servers(&self, size: u32) -> Result<(), Refusal> {
        let why = match self.replicas {
            _ if size == 0 => "a job cannot do without them".into(),
            replicas if size < replicas => format!("each shard has {replicas} copies"),
            _ => return Ok(()),
        };
        Err(Refusal::Invalid(format!("`{SERVERS}` cannot be scaled to {size}: {why}")))
    }

    /// Whether a change may begin. It waits for a recovery, but not a stuck one, which it may cure.
    pub(super) fn may_change_servers(&self) -> bool {
        self.are_servers_settled() || (self.is_ready() && self.obstacle().is_some())
    }

    pub(super) fn begin_server_change(
        &mut self,
        to: u32,
        restarts: VecDeque<(usize, u64)>,
    ) -> ServerChange {
        let from = self.groups[Self::SERVERS].size;
        self.resize_servers(to + u32::from(!restarts.is_empty()));
        ServerChange { from, to, restarts, trouble: None, retreat: None }
    }

    /// Sets the number of servers. Those beyond `size` run on until they are drained.
    fn resize_servers(&mut self, size: u32) {
        let group = &mut self.groups[Self::SERVERS];
        group.size = size;
        let len = group.instances.len().max(size as usize);
        group.instances.resize_with(len, Instance::default);
        let (members, others) = group.instances.split_at_mut(size as usize);
        members.iter_mut().filter(|it| it.is_done()).for_each(|it| it.restart(self.now));
        others.iter_mut().filter(|it| it.life().is_none()).for_each(|it| it.retire(self.now));
    }

    /// What keeps the shards from where they should be, and will not pass by itself.
    fn obstacle(&self) -> Option<String> {
        let group = &self.groups[Self::SERVERS];
        // For as long as an evicted server lives, a spare is worth waiting for.
        let is_overdue = |it: &Instance| {
            it.requested.is_some_and(|it| self.now >= it + self.launch_timeout)
                && self.evicted().is_none()
        };
        self.missing_server(is_overdue).or_else(|| {
            let full = self.server(self.shards()?.census.full?)?;
            let memory =
                if group.spec.needs.resources.memory > 0 { "`servers.memory`" } else { "memory" };
            Some(format!("{full} has too little {memory} for its share of the shards"))
        })
    }

    fn missing_server(&self, is_missing: impl Fn(&Instance) -> bool) -> Option<String> {
        let group = &self.groups[Self::SERVERS];
        let place = group.members().iter().position(is_missing)?;
        Some(self.why_late(group, place))
    }

    /// Advances a server change, and returns its outcome once over. On error, it was rolled back.
    pub(super) fn advance_server_change(
        &mut self,
        shift: &mut ServerChange,
        deadline: Time,
    ) -> Option<Result<(), String>> {
        // A scaling can outlast a server's grace, so it gives way to that server's restart at once.
        let staying = shift.retreat.map_or(shift.to, |_| shift.from);
        let evicted = self.evicted().filter(|id| shift.from != shift.to && id.instance < staying);
        let evicted = evicted.map(|id| format!("{id} is being evicted"));
        if shift.retreat.is_none() {
            self.replace_next(shift);
            let is_settled = self.shards().is_some_and(|it| it.census.is_settled);
            if is_settled && shift.restarts.is_empty() && shift.trouble.is_none() {
                // Only the exits of the drained servers are still to come.
                return (self.are_servers_settled() || self.now >= deadline).then_some(Ok(()));
            }
            let grace = self.groups[Self::SERVERS].spec.stop_grace;
            let late = (self.now >= deadline).then(|| {
                let missing = self.missing_server(|it| !it.is_ready());
                missing.unwrap_or_else(|| "the shards were not moved in time".into())
            });
            let trouble = shift.trouble.take().or_else(|| self.obstacle());
            shift.trouble = Some(trouble.or(evicted.clone()).or(late)?);
            shift.retreat = Some(deadline.min(self.now + self.launch_timeout) + grace);
            let lives =
                self.groups[Self::SERVERS].instances.iter_mut().filter_map(Instance::life_mut);
            lives.for_each(|life| life.leaves = false);
            self.resize_servers(shift.from);
        }
        let is_over =
            self.are_servers_settled() || Some(self.now) >= shift.retreat || evicted.is_some();
        is_over.then(|| Err(shift.trouble.take().unwrap_or_default()))
    }

    /// The evicted servers that are due for a handover, each as its instance and its launch.
    pub(super) fn take_evicted(&mut self) -> Vec<(usize, u64)> {
        if !self.is_ready() || self.group(SERVERS).is_none() {
            return Vec::new();
        }
        let (now, group) = (self.now, &mut self.groups[Self::SERVERS]);
        let members = group.instances.iter_mut().take(group.size as usize).enumerate();
        let take = |(id, it): (usize, &mut Instance)| {
            let life = it.life_mut().filter(|life| life.stopping.is_none())?;
            *life.evicted.as_mut().filter(|due| **due <= now)? = now + EVICTION_RETRY;
            Some((id, it.launch))
        };
        members.filter_map(take).collect()
    }

    /// The first server that the cluster is about to kill.
    pub(super) fn evicted(&self) -> Option<ContainerId> {
        let group = self.group(SERVERS)?;
        let place = group.instances.iter().position(|it| {
            it.life().is_some_and(|life| life.evicted.is_some() && life.stopping.is_none())
        });
        Some(group.id(place?))
    }

    fn replace_next(&mut self, shift: &mut ServerChange) {
        if shift.restarts.is_empty() || shift.trouble.is_some() {
            return;
        }
        // A drained node evicts all its servers at once, each with the same grace period.
        let mut evicted = self.take_evicted();
        evicted.retain(|it| it.0 < shift.to as usize && !shift.restarts.contains(it));
        shift.restarts.extend(evicted);
        let (now, is_urgent) = (self.now, self.evicted().is_some());
        let instances = &mut self.groups[Self::SERVERS].instances;
        shift.restarts.retain(|&(id, launch)| {
            instances[id].launch == launch && instances[id].life().is_some()
        });
        let urgency = |&(id, _): &(usize, u64)| {
            instances[id].life().map(|it| (!it.leaves, it.evicted.is_none()))
        };
        shift.restarts.make_contiguous().sort_by_key(urgency);
        let next = shift.restarts.front().and_then(|&(id, _)| instances[id].life_mut());
        next.into_iter().for_each(|life| life.leaves = true);
        // If no node has room for a spare, drop it, and the other servers take the shards.
        let is_refused = |it: &Instance| match it.requested {
            Some(since) if is_urgent && now >= since + SPARE_LIMIT => true,
            _ => matches!(it.phase, Phase::Unplaced(Search { why: Some(_), .. })),
        };
        let lacks_spare = instances.get(shift.to as usize).is_some_and(is_refused);
        if shift.restarts.is_empty() || (lacks_spare && shift.to > self.replicas) {
            self.resize_servers(shift.to);
        }
    }
}
