//! Scaling and restarting on request: one change at a time, answered when it has taken effect.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use sateen_model::{Change, LaunchId, Refusal, unknown_instance};
use sateen_spec::{MAX_CONTAINERS, MAX_INSTANCES, Readiness, SERVERS};
use sateen_status::{Activity, Event, InstanceState};
use serde::{Deserialize, Serialize};

use super::group::Group;
use super::instance::Instance;
use super::server_change::ServerChange;
use super::{Action, Planner, Ticket, Time};

const MAX_QUEUED: usize = 64;
/// The ticket of a change that no command waits for.
pub(super) const UNASKED: Ticket = Ticket(u64::MAX);

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Changes {
    queued: VecDeque<(Ticket, Time, Change)>,
    active: Option<(Ticket, Time, Stage)>,
}

#[derive(Debug, Serialize, Deserialize)]
enum Stage {
    /// A scale-out. The new instances must get ready, or else are removed again.
    Growing {
        group: usize,
        from: u32,
    },
    /// A scale-in. The instances beyond the group's size must end, and are killed if they do not.
    Shrinking {
        group: usize,
        from: u32,
        rolled_back: Option<String>,
    },
    Restarting {
        awaited: Vec<Awaited>,
        skipped: usize,
        /// The restart of the servers among the awaited instances, until it is done.
        shift: Option<ServerChange>,
    },
    Shifting(ServerChange),
}

/// An instance that must get ready in a launch later than `launch`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
struct Awaited {
    group: usize,
    instance: usize,
    launch: u64,
}

impl Changes {
    pub(super) fn is_idle(&self) -> bool {
        self.active.is_none() && self.queued.is_empty()
    }

    /// Whether a scale-out is adding this instance, so that its failure only rolls that back.
    pub(super) fn is_adding(&self, place: usize, instance: u32) -> bool {
        matches!(self.active, Some((.., Stage::Growing { group, from })) if group == place && instance >= from)
    }

    pub(super) fn has(&self, ticket: Ticket) -> bool {
        self.queued.iter().any(|it| it.0 == ticket) || self.active.iter().any(|it| it.0 == ticket)
    }

    pub(super) fn deadlines(&self) -> impl Iterator<Item = Time> {
        let retreat = self.shift().and_then(|shift| shift.retreat);
        self.queued.iter().map(|it| it.1).chain(self.active.iter().map(|it| it.1)).chain(retreat)
    }

    pub(super) fn shift(&self) -> Option<&ServerChange> {
        match &self.active.as_ref()?.2 {
            Stage::Shifting(shift) | Stage::Restarting { shift: Some(shift), .. } => Some(shift),
            _ => None,
        }
    }

    /// A server has died, which rolls back any change of the servers.
    pub(super) fn abort_change(&mut self, why: String) {
        if let Some((.., Stage::Shifting(shift) | Stage::Restarting { shift: Some(shift), .. })) =
            &mut self.active
        {
            shift.trouble.get_or_insert(why);
        }
    }

    pub(super) fn activity(&self) -> Option<Activity> {
        Some(match &self.active.as_ref()?.2 {
            _ if self.shift().is_some_and(|shift| shift.retreat.is_some()) => Activity::RollingBack,
            Stage::Shrinking { rolled_back: Some(_), .. } => Activity::RollingBack,
            Stage::Shifting(ServerChange { from, to, .. }) if to < from => Activity::ScalingIn,
            Stage::Shrinking { .. } => Activity::ScalingIn,
            Stage::Growing { .. } | Stage::Shifting(_) => Activity::ScalingOut,
            Stage::Restarting { .. } => Activity::Restarting,
        })
    }
}

impl Planner {
    pub(super) fn queue_change(&mut self, ticket: Ticket, change: Change, limit: Duration) {
        // Instances are checked only when the change begins, since an earlier change may add them.
        let checked = match self.changes.queued.len() {
            MAX_QUEUED.. => {
                Err(Refusal::Failed(format!("{MAX_QUEUED} changes are waiting already")))
            }
            _ => change.groups().iter().try_for_each(|group| self.find(group).map(drop)),
        };
        match checked {
            Ok(()) => {
                self.changes.queued.push_back((ticket, self.now.saturating_add(limit), change))
            }
            Err(refusal) => self.actions.push(Action::Answer(ticket, Err(refusal))),
        }
    }

    /// The largest size that a group can have beside the others.
    pub(super) fn most_instances(&self, group: &Group) -> u32 {
        let all: u32 = self.groups.iter().map(|group| group.size).sum();
        let most = if group.is_servers() { self.shard_count } else { u32::MAX };
        most.min(MAX_INSTANCES).min(MAX_CONTAINERS.saturating_sub(all - group.size))
    }

    /// Fixes the minimum size of the caller's group at its size on the first call, and returns it.
    pub fn keep_instances(&mut self, caller: &LaunchId, why: String) -> Result<u32, Refusal> {
        self.is_stopping(caller)?;
        let place = self.find(&caller.id.group)?;
        let size = match self.changes.active {
            // The new instances do not count, since the scale-out may still be rolled back.
            Some((.., Stage::Growing { group, from })) if group == place && from > 0 => from,
            _ => self.groups[place].size,
        };
        Ok(self.groups[place].least_size.get_or_insert((size, why)).0)
    }

    fn is_due(&self, change: &Change) -> bool {
        let mut groups = change.groups().into_iter().filter_map(|name| self.group(name));
        groups.all(|group| match group.is_servers() {
            true => self.may_change_servers(),
            false => self.is_ready() || !group.spec.trainer,
        })
    }

    pub(super) fn advance_changes(&mut self) {
        while !self.is_ending() {
            if let Some((ticket, deadline, mut stage)) = self.changes.active.take() {
                match self.advance(&mut stage, deadline) {
                    Some(answer) => {
                        self.actions.push(Action::Answer(ticket, answer.map_err(Refusal::Failed)))
                    }
                    None => {
                        self.changes.active = Some((ticket, deadline, stage));
                        break;
                    }
                }
            }
            if let Some(stage) = self.relieve_evicted() {
                self.changes.active =
                    Some((UNASKED, self.now + self.launch_timeout + self.timeout, stage));
                continue;
            }
            let is_due = self.changes.queued.front().is_some_and(|it| self.is_due(&it.2));
            let Some((ticket, deadline, change)) = self.changes.queued.pop_front_if(|_| is_due)
            else {
                break;
            };
            match self.begin(change) {
                Ok(stage) => self.changes.active = Some((ticket, deadline, stage)),
                Err(refusal) => self.actions.push(Action::Answer(ticket, Err(refusal))),
            }
        }
        let why = match self.changes.active {
            Some(_) => "its time ran out behind earlier changes",
            None => "its time ran out while the servers were starting or recovering",
        };
        let waiting = self.changes.queued.len();
        self.changes.queued.retain(|&(ticket, deadline, _)| {
            let late = || Action::Answer(ticket, Err(Refusal::Failed(why.into())));
            self.actions.extend((self.now >= deadline).then(late));
            self.now < deadline
        });
        if self.changes.queued.len() < waiting {
            self.advance_changes();
        }
    }

    /// Restarts the servers that the cluster is about to evict, ahead of any queued change.
    fn relieve_evicted(&mut self) -> Option<Stage> {
        let evicted =
            self.take_evicted().into_iter().map(|(id, _)| (SERVERS.into(), Some(id as u32)));
        self.begin_restart(&Some(Vec::from_iter(evicted)).filter(|it| !it.is_empty())?).ok()
    }

    pub(super) fn drop_changes(&mut self) {
        if let Some(restart) = self.changes.shift().filter(|shift| shift.from == shift.to) {
            // Drop the restart's spare server.
            self.groups[Self::SERVERS].size = restart.to;
        }
        let Changes { queued, active } = std::mem::take(&mut self.changes);
        for ticket in active.iter().map(|it| it.0).chain(queued.iter().map(|it| it.0)) {
            self.actions.push(Action::Answer(ticket, Err(self.ending_refusal())));
        }
    }

    fn begin(&mut self, change: Change) -> Result<Stage, Refusal> {
        match change {
            Change::Restart(chosen) => self.begin_restart(&chosen),
            Change::Scale { group: name, instances } => {
                let group = self.find(&name)?;
                let (from, most) =
                    (self.groups[group].size, self.most_instances(&self.groups[group]));
                if instances > most {
                    return Err(Refusal::Invalid(format!(
                        "`{name}` can have at most {most} instances"
                    )));
                }
                if self.groups[group].is_servers() {
                    self.check_servers(instances)?;
                    return Ok(Stage::Shifting(
                        self.begin_server_change(instances, VecDeque::new()),
                    ));
                }
                if let Some((least, why)) =
                    self.groups[group].least_size.as_ref().filter(|it| instances < it.0)
                {
                    return Err(Refusal::Invalid(format!(
                        "`{name}` cannot be scaled below {least}: {why}"
                    )));
                }
                let trainers = self.groups.iter().filter(|group| group.spec.trainer);
                if instances == 0
                    && self.groups[group].spec.trainer
                    && trainers.map(|it| it.size).sum::<u32>() == from
                {
                    return Err(Refusal::Invalid(format!(
                        "`{name}` cannot be scaled to 0: a job needs a trainer; `sateen stop` ends it"
                    )));
                }
                self.resize(group, instances);
                Ok(match instances > from {
                    true => Stage::Growing { group, from },
                    false => Stage::Shrinking { group, from, rolled_back: None },
                })
            }
        }
    }

    fn resize(&mut self, group: usize, size: u32) {
        let group = &mut self.groups[group];
        let is_resized = std::mem::replace(&mut group.size, size) != size;
        let len = group.instances.len().max(size as usize);
        group.instances.resize_with(len, Instance::default);
        group.instances[size as usize..].iter_mut().for_each(|instance| instance.retire(self.now));
        if is_resized && group.started {
            group.regroup(self.now);
        }
    }

    fn begin_restart(&mut self, chosen: &[(String, Option<u32>)]) -> Result<Stage, Refusal> {
        let (mut awaited, mut skipped) = (Vec::new(), 0);
        for (name, only) in chosen {
            let place = self.find(name)?;
            let group = &self.groups[place];
            if let Some(unknown) = only.filter(|&instance| instance >= group.size) {
                return Err(unknown_instance(name, unknown, group.size));
            }
            if self.is_held_back(group) {
                return Err(Refusal::Failed(format!("`{name}` has not started yet")));
            }
            let members = group.members().iter().enumerate();
            for (instance, it) in
                members.filter(|(id, _)| only.is_none_or(|only| only as usize == *id))
            {
                match (it.state(), only) {
                    (InstanceState::Completed, None) => skipped += 1,
                    (InstanceState::Completed, _) => {
                        return Err(Refusal::Invalid(format!(
                            "{name}/{instance} has completed, which is final"
                        )));
                    }
                    _ => awaited.push(Awaited { group: place, instance, launch: it.launch }),
                }
            }
        }
        awaited.sort();
        awaited.dedup();
        let mut servers = VecDeque::new();
        for &Awaited { group, instance, launch } in &awaited {
            match &mut self.groups[group] {
                group if group.is_servers() => servers.push_back((instance, launch)),
                group => group.instances[instance].restart(self.now),
            }
        }
        let groups = BTreeSet::from_iter(awaited.iter().map(|it| it.group));
        groups.into_iter().for_each(|group| self.groups[group].regroup(self.now));
        let shift = (!servers.is_empty())
            .then(|| self.begin_server_change(self.groups[Self::SERVERS].size, servers));
        Ok(Stage::Restarting { awaited, skipped, shift })
    }

    /// Asks the trainers that are scaled away to leave, and tells the roster when each has ended.
    /// Returns whether the roster has been told of them all.
    fn dismiss_trainers(&mut self, group: usize) -> bool {
        let (is_ready, group) = (self.is_ready(), &mut self.groups[group]);
        // Ranks take back their open step first, which would else close without those that leave.
        if group.spec.distributed
            && group.members().iter().any(|it| it.life().is_some() || it.settling.is_some())
            && group.instances.len() > group.size as usize
        {
            return false;
        }
        for place in group.size as usize..group.instances.len() {
            let (trainer, instance) = (group.id(place), &mut group.instances[place]);
            if let Some(life) = instance.life_mut() {
                if life.reached >= Some(Readiness::Connected)
                    && !std::mem::replace(&mut life.dismissed, true)
                {
                    self.actions.push(Action::Dismiss(trainer));
                }
            } else if instance.settling.is_none()
                && !std::mem::replace(&mut instance.has_left, true)
                && is_ready
            {
                instance.settling = Some(true);
                self.actions.push(Action::ReportExit { trainer, leaves: true });
            }
        }
        group.instances[group.size as usize..].iter().all(|it| it.has_left && it.settling.is_none())
    }

    /// Advances the active change. Returns its answer once it has finished or failed.
    fn advance(&mut self, stage: &mut Stage, deadline: Time) -> Option<Result<String, String>> {
        // Stop waiting for other groups while an eviction threatens the only copy of a shard.
        let late = self.now >= deadline || (self.replicas == 1 && self.evicted().is_some());
        match *stage {
            Stage::Shifting(ref mut shift) => {
                Some(match self.advance_server_change(shift, deadline)? {
                    Ok(()) => Ok(self.scaled(Self::SERVERS, shift.from)),
                    Err(why) => Err(self.rolled_back(Self::SERVERS, shift.to, why)),
                })
            }
            Stage::Growing { group, from } => {
                let (size, held_back) =
                    (self.groups[group].size, self.is_held_back(&self.groups[group]));
                let new =
                    (from..size).map(|id| Awaited { group, instance: id as usize, launch: 0 });
                // A held-back group starts no instances yet, so none is awaited.
                let Err(why) = self.await_ready(new.filter(|_| !held_back), late)? else {
                    return Some(Ok(self.scaled(group, from)));
                };
                self.resize(group, from);
                *stage = Stage::Shrinking { group, from: size, rolled_back: Some(why) };
                self.advance(stage, deadline)
            }
            Stage::Shrinking { group, from, ref mut rolled_back } => {
                (!self.groups[group].spec.trainer || self.dismiss_trainers(group)).then_some(())?;
                let Group { size, instances, .. } = &mut self.groups[group];
                instances[*size as usize..].iter().all(Instance::is_done).then_some(())?;
                instances.truncate(*size as usize);
                Some(match rolled_back.take() {
                    None => Ok(self.scaled(group, from)),
                    Some(why) => Err(self.rolled_back(group, from, why)),
                })
            }
            Stage::Restarting { ref awaited, skipped, ref mut shift } => {
                if let Some(servers) = shift
                    && let Err(why) = self.advance_server_change(servers, deadline)?
                {
                    return Some(Err(format!("the restart did not finish: {why}")));
                }
                *shift = None;
                let is_of_servers = awaited.iter().any(|it| self.groups[it.group].is_servers());
                let late = if is_of_servers { self.now >= deadline } else { late };
                if let Err(why) = self.await_ready(awaited.iter().copied(), late)? {
                    return Some(Err(format!("the restart did not finish: {why}")));
                }
                let id = |it: &Awaited| self.groups[it.group].id(it.instance).to_string();
                let event = Event::RestartFinished { containers: awaited.iter().map(id).collect() };
                let answer = event.to_string();
                self.record(event);
                Some(Ok(if skipped == 0 {
                    answer
                } else {
                    format!("{answer}; {skipped} had completed")
                }))
            }
        }
    }

    fn scaled(&mut self, group: usize, from: u32) -> String {
        let Group { spec, size, .. } = &self.groups[group];
        let event = Event::ScaleFinished { group: spec.name.clone(), from, to: *size };
        let answer = event.to_string();
        if from != *size {
            self.record(event);
        }
        answer
    }

    fn rolled_back(&mut self, group: usize, to: u32, reason: String) -> String {
        let Group { spec, size, .. } = &self.groups[group];
        let event = Event::ScaleRolledBack { group: spec.name.clone(), from: *size, to, reason };
        let answer = event.to_string();
        self.record(event);
        answer
    }

    pub(super) fn why_late(&self, group: &Group, instance: usize) -> String {
        let why = self.why_pending(group, &group.instances[instance]);
        let why = why.map(|why| format!(": {}", why.reason)).unwrap_or_default();
        format!("{} was not ready in time{why}", group.id(instance))
    }

    /// Whether all `awaited` instances got ready, or `None` while it is still worth waiting.
    fn await_ready(
        &self,
        awaited: impl Iterator<Item = Awaited>,
        late: bool,
    ) -> Option<Result<(), String>> {
        let mut all_ready = true;
        for Awaited { group, instance: place, launch } in awaited {
            let group = &self.groups[group];
            let (instance, id) = (&group.instances[place], group.id(place));
            match instance.state() {
                InstanceState::Failed => {
                    return Some(Err(format!("{id} {}", instance.last.as_ref()?.how)));
                }
                InstanceState::Completed => {}
                _ if instance.ready_launch > launch => {}
                _ if late => return Some(Err(self.why_late(group, place))),
                _ => all_ready = false,
            }
        }
        all_ready.then_some(Ok(()))
    }
}
