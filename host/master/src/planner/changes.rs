//! Scaling and restarting on request: one change at a time, answered when it has taken effect.

use std::collections::VecDeque;
use std::time::Duration;

use sateen_model::Refusal;
use sateen_spec::{MAX_CONTAINERS, MAX_INSTANCES};
use sateen_wire::Change;
use serde::{Deserialize, Serialize};

use super::group::Group;
use super::instance::Instance;
use super::{Action, Planner, Ticket, Time, unknown_instance};
use crate::{Event, InstanceState};

const MAX_QUEUED: usize = 64;

#[derive(Debug, Default, Serialize, Deserialize)]
pub(super) struct Changes {
    queued: VecDeque<(Ticket, Time, Change)>,
    active: Option<(Ticket, Time, Stage)>,
}

#[derive(Debug, Serialize, Deserialize)]
enum Stage {
    /// New instances must get ready, or else are taken away again.
    Growing {
        group: usize,
        from: u32,
    },
    /// The instances beyond the group's size must end. Killing them bounds that.
    Shrinking {
        group: usize,
        from: u32,
        rolled_back: Option<String>,
    },
    Restarting {
        awaited: Vec<Awaited>,
        skipped: usize,
    },
}

/// An instance that must get ready in a launch after this one.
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

    /// Whether this instance is being added, so that its failure only rolls that back.
    pub(super) fn is_adding(&self, place: usize, instance: u32) -> bool {
        matches!(self.active, Some((.., Stage::Growing { group, from })) if group == place && instance >= from)
    }

    pub(super) fn has(&self, ticket: Ticket) -> bool {
        self.queued.iter().any(|it| it.0 == ticket) || self.active.iter().any(|it| it.0 == ticket)
    }

    pub(super) fn deadlines(&self) -> impl Iterator<Item = Time> {
        self.queued.iter().map(|it| it.1).chain(self.active.iter().map(|it| it.1))
    }
}

impl Planner {
    pub(super) fn queue_change(&mut self, ticket: Ticket, change: Change, limit: Duration) {
        // Instances are checked when its turn comes, since an earlier change may add them.
        let checked = match &change {
            _ if self.changes.queued.len() >= MAX_QUEUED => {
                Err(Refusal::Failed(format!("{MAX_QUEUED} changes are waiting already")))
            }
            Change::Scale { group, .. } => self.changeable(group).map(drop),
            Change::Restart(all) => {
                all.iter().try_for_each(|(group, _)| self.changeable(group).map(drop))
            }
        };
        match checked {
            Ok(()) => {
                self.changes.queued.push_back((ticket, self.now.saturating_add(limit), change))
            }
            Err(refusal) => self.actions.push(Action::Answer(ticket, Err(refusal))),
        }
    }

    fn changeable(&self, name: &str) -> Result<usize, Refusal> {
        let place = self.find(name)?;
        if self.groups[place].is_fixed() {
            let why = "this version of Sateen cannot scale or restart servers and trainers";
            return Err(Refusal::Invalid(format!("`{name}` is fixed: {why}")));
        }
        Ok(place)
    }

    /// The largest size that a group can have beside the others.
    pub(super) fn most_instances(&self, group: &Group) -> u32 {
        let all: u32 = self.groups.iter().map(|group| group.size).sum();
        MAX_INSTANCES.min(MAX_CONTAINERS - (all - group.size))
    }

    pub(super) fn advance_changes(&mut self) {
        while !self.is_ending() {
            if let Some((ticket, deadline, mut stage)) = self.changes.active.take() {
                match self.advance(&mut stage, self.now >= deadline) {
                    Some(answer) => {
                        self.actions.push(Action::Answer(ticket, answer.map_err(Refusal::Failed)))
                    }
                    None => {
                        self.changes.active = Some((ticket, deadline, stage));
                        break;
                    }
                }
            }
            let Some((ticket, deadline, change)) = self.changes.queued.pop_front() else { break };
            match self.begin(change) {
                Ok(stage) => self.changes.active = Some((ticket, deadline, stage)),
                Err(refusal) => self.actions.push(Action::Answer(ticket, Err(refusal))),
            }
        }
        self.changes.queued.retain(|&(ticket, deadline, _)| {
            let late = || Refusal::Failed("its time ran out behind earlier changes".into());
            self.actions
                .extend((self.now >= deadline).then(|| Action::Answer(ticket, Err(late()))));
            self.now < deadline
        });
    }

    pub(super) fn drop_changes(&mut self) {
        let Changes { queued, active } = std::mem::take(&mut self.changes);
        for ticket in active.iter().map(|it| it.0).chain(queued.iter().map(|it| it.0)) {
            self.actions.push(Action::Answer(ticket, Err(self.ending_refusal())));
        }
    }

    fn begin(&mut self, change: Change) -> Result<Stage, Refusal> {
        match change {
            Change::Restart(chosen) => self.begin_restart(&chosen),
            Change::Scale { group: name, instances } => {
                let group = self.changeable(&name)?;
                let (from, most) =
                    (self.groups[group].size, self.most_instances(&self.groups[group]));
                if instances > most {
                    return Err(Refusal::Invalid(format!(
                        "`{name}` can have at most {most} instances"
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
        group.size = size;
        let len = group.instances.len().max(size as usize);
        group.instances.resize_with(len, Instance::default);
        group.instances[size as usize..].iter_mut().for_each(|instance| instance.retire(self.now));
    }

    fn begin_restart(&mut self, chosen: &[(String, Option<u32>)]) -> Result<Stage, Refusal> {
        let (mut awaited, mut skipped) = (Vec::new(), 0);
        for (name, only) in chosen {
            let place = self.changeable(name)?;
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
        awaited
            .iter()
            .for_each(|it| self.groups[it.group].instances[it.instance].restart(self.now));
        Ok(Stage::Restarting { awaited, skipped })
    }

    /// The answer, once there is one.
    fn advance(&mut self, stage: &mut Stage, late: bool) -> Option<Result<String, String>> {
        match *stage {
            Stage::Growing { group, from } => {
                let (size, held_back) =
                    (self.groups[group].size, self.is_held_back(&self.groups[group]));
                let new =
                    (from..size).map(|id| Awaited { group, instance: id as usize, launch: 0 });
                // A group that is held back has nothing to show yet.
                let Err(why) = self.await_ready(new.filter(|_| !held_back), late)? else {
                    return Some(Ok(self.scaled(group, from)));
                };
                self.resize(group, from);
                *stage = Stage::Shrinking { group, from: size, rolled_back: Some(why) };
                self.advance(stage, late)
            }
            Stage::Shrinking { group, from, ref mut rolled_back } => {
                let Group { spec, size, instances, .. } = &mut self.groups[group];
                instances[*size as usize..].iter().all(Instance::is_done).then_some(())?;
                instances.truncate(*size as usize);
                let Some(reason) = rolled_back.take() else {
                    return Some(Ok(self.scaled(group, from)));
                };
                let event = Event::ScaleRolledBack {
                    group: spec.name.clone(),
                    from: *size,
                    to: from,
                    reason,
                };
                let answer = event.to_string();
                self.record(event);
                Some(Err(answer))
            }
            Stage::Restarting { ref awaited, skipped } => {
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

    /// `None` while it is worth waiting.
    fn await_ready(
        &self,
        awaited: impl Iterator<Item = Awaited>,
        late: bool,
    ) -> Option<Result<(), String>> {
        let mut all_ready = true;
        for Awaited { group, instance: id, launch } in awaited {
            let group = &self.groups[group];
            let (instance, id) = (&group.instances[id], group.id(id));
            match instance.state() {
                InstanceState::Failed => {
                    return Some(Err(format!("{id} {}", instance.last.as_ref()?.how)));
                }
                InstanceState::Completed => {}
                _ if instance.ready_launch > launch => {}
                _ if late => {
                    let why =
                        self.why_pending(group, instance).map(|why| format!(": {}", why.reason));
                    return Some(Err(format!(
                        "{id} was not ready in time{}",
                        why.unwrap_or_default()
                    )));
                }
                _ => all_ready = false,
            }
        }
        all_ready.then_some(Ok(()))
    }
}
