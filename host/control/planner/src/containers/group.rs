//! Groups: when they start, what becomes of their containers, and when they lack instances.

use std::time::Duration;

use sateen_model::{ContainerId, Exit, LaunchId};
use sateen_spec::{self as spec, Condition, Job, Readiness, SERVERS};
use sateen_status::{Event, InstanceState, Shortage};

use super::instance::{Ended, Instance, Phase, Search};
use super::{Action, Ending, Planner, Time};

#[derive(Debug)]
pub(super) struct Group {
    pub(super) spec: spec::Group,
    /// The depth in the start order, above that of every group that it waits for. Servers have 0.
    pub(super) depth: usize,
    pub(super) size: u32,
    /// The instances, by id. Those from `size` on are being scaled away.
    pub(super) instances: Vec<Instance>,
    /// Whether the group's start conditions have been met. A restart does not wait for them again.
    pub(super) started: bool,
    /// Whether the group's current shortage has been reported.
    pub(super) timed_out: bool,
    /// Whether an instance has used the client, and so may have stored rows or hold a table.
    pub(super) has_connected: bool,
    /// The size below which the group's instances cannot do their work, and why.
    pub(super) least_size: Option<(u32, String)>,
}

impl Group {
    pub(super) fn all(job: &Job) -> Vec<Self> {
        let new = |spec: spec::Group| Self {
            depth: usize::from(spec.name != SERVERS),
            size: spec.instances,
            instances: (0..spec.instances).map(|_| Instance::default()).collect(),
            started: false,
            timed_out: false,
            has_connected: false,
            least_size: None,
            spec,
        };
        let mut groups: Vec<Self> = job.all_groups().map(new).collect();
        // One pass for each group is enough, since no chain of dependencies is longer.
        for place in (0..groups.len()).cycle().take(groups.len().pow(2)) {
            let after = &groups[place].spec.after;
            let earlier = groups.iter().filter(|other| after.contains_key(&other.spec.name));
            groups[place].depth =
                earlier.map(|it| it.depth + 1).max().unwrap_or(groups[place].depth);
        }
        groups
    }

    pub(super) fn is_servers(&self) -> bool {
        self.depth == 0
    }

    pub(super) fn id(&self, instance: usize) -> ContainerId {
        ContainerId::new(&self.spec.name, instance as u32)
    }

    pub(super) fn members(&self) -> &[Instance] {
        &self.instances[..self.size as usize]
    }

    pub(super) fn is_alive(&self) -> bool {
        self.instances.iter().any(|instance| instance.life().is_some())
    }

    /// The number of instances that are ready or have finished.
    pub(super) fn actual(&self) -> u32 {
        self.members().iter().filter(|it| it.is_ready() || it.is_done()).count() as u32
    }

    pub(super) fn is(&self, condition: Condition) -> bool {
        self.started
            && match condition {
                Condition::Ready => self.actual() == self.size,
                Condition::Completed => self.instances.iter().all(Instance::is_done),
            }
    }

    pub(super) fn short_since(&self) -> Option<Time> {
        self.members().iter().filter_map(|instance| instance.requested).min()
    }

    pub(super) fn deadlines(&self, launch_timeout: Duration) -> impl Iterator<Item = Time> {
        let instances = self.instances.iter().filter_map(|it| it.deadline(self.spec.stop_grace));
        instances.chain(self.short_since().map(|since| since + launch_timeout))
    }
}

impl Planner {
    /// The first thing that keeps a group from starting.
    pub(super) fn awaited_by<'a>(&self, group: &'a Group) -> Option<(&'a str, Condition)> {
        if !group.is_servers() && !self.is_ready() {
            return Some((SERVERS, Condition::Ready));
        }
        let mut after =
            group.spec.after.iter().map(|(name, condition)| (name.as_str(), *condition));
        after.find(|(name, condition)| self.group(name).is_some_and(|other| !other.is(*condition)))
    }

    /// Whether a group cannot start before another has completed, which may take any time.
    pub(super) fn is_held_back(&self, group: &Group) -> bool {
        match self.awaited_by(group).filter(|_| !group.started) {
            Some((_, Condition::Completed)) => true,
            Some((other, _)) => self.group(other).is_some_and(|other| self.is_held_back(other)),
            None => false,
        }
    }

    pub(super) fn start_groups(&mut self) {
        let now = self.now;
        // Search again after each start, since an empty group is ready at once and unblocks others.
        while let Some(place) =
            self.groups.iter().position(|group| !group.started && self.awaited_by(group).is_none())
        {
            self.groups[place].started = true;
        }
        for group in self.groups.iter_mut().filter(|group| group.started) {
            for id in 0..group.instances.len() {
                let Phase::Waiting(until) = group.instances[id].phase else { continue };
                let is_due = now >= until && !group.spec.attached && group.lets_rank_start(id, now);
                let instance = &mut group.instances[id];
                instance.requested.get_or_insert(now);
                if is_due && instance.settling.is_none() {
                    let search = Search { since: now, retry: Some(now), ..Search::default() };
                    instance.phase = Phase::Unplaced(search);
                }
            }
        }
    }

    /// Whether some container has run, and the rest wait on the start order or found no node.
    pub(super) fn has_started(&self) -> bool {
        let launched = self.groups.iter().filter(|it| it.started && !it.spec.attached);
        let instances = launched.flat_map(Group::members);
        let has_run = |it: &Instance| it.state() != InstanceState::Pending || it.last.is_some();
        let is_refused = |it: &Instance| match &it.phase {
            Phase::Unplaced(search) => search.why.is_some(),
            Phase::Alive(life) => life.is_queued,
            _ => false,
        };
        let awaits_others = self.groups.iter().any(|it| it.started && it.spec.attached);
        self.is_ready()
            && (awaits_others || instances.clone().any(has_run))
            && instances.clone().all(|it| has_run(it) || is_refused(it))
    }

    pub(super) fn launched(&mut self, id: &ContainerId, pid: u32) {
        let Some(instance) = self.instance_mut(id) else { return };
        let restarts = instance.restarts;
        // A container that a new master adopts may be known to run already.
        let Some(life) = instance.life_mut().filter(|life| life.pid.is_none()) else { return };
        life.pid = Some(pid);
        let node = life.node;
        let node = self.nodes.name(node).to_owned();
        self.record(Event::ContainerLaunched { container: id.clone(), node, pid, restarts });
        self.reached(id, Readiness::Started);
    }

    pub(super) fn reached(&mut self, id: &ContainerId, readiness: Readiness) {
        let Some(group) = self.groups.iter_mut().find(|it| it.spec.name == id.group) else {
            return;
        };
        group.has_connected |= readiness >= Readiness::Connected && !group.is_servers();
        let needed = group.spec.ready;
        let Some(instance) = self.instance_mut(id) else { return };
        let was_ready = instance.is_ready();
        let Some(life) = instance.life_mut() else { return };
        life.reached = life.reached.max(Some(readiness));
        // A quick container can report in before the news of its launch arrives.
        if !was_ready && life.pid.is_some() && life.reached >= Some(needed) {
            (instance.ready_launch, instance.requested) = (instance.launch, None);
            if needed != Readiness::Started {
                self.record(Event::ContainerReady { container: id.clone() });
            }
        }
    }

    pub(super) fn exited(&mut self, id: &ContainerId, exit: &Exit) {
        let (now, ending, Ok(place)) = (self.now, self.is_ending(), self.find(&id.group)) else {
            return;
        };
        let is_ready = self.is_ready();
        let Group { spec, size, instances, .. } = &mut self.groups[place];
        let Some(instance) =
            instances.get_mut(id.instance as usize).filter(|it| it.life().is_some())
        else {
            return;
        };
        let Phase::Alive(life) = std::mem::take(&mut instance.phase) else { return };

        if matches!(exit, Exit::Unscheduled(_)) && life.stopping.is_none() && !ending {
            instance.was_refused = true;
            return self.release(place, id, life.node);
        }

        let is_server = spec.name == SERVERS;
        let told = life.stopping.is_some() && life.gave_up.is_none();
        let hopeless = life.gave_up.is_some() || matches!(exit, Exit::NotStarted(_));
        let hopeless = hopeless && !is_server;
        let failed = !told && (hopeless || is_server || !exit.is_success());
        let how = match life.gave_up {
            Some(why) => format!("gave up: {why}"),
            None if life.pid.is_none() && told && matches!(exit, Exit::Signal(_)) => {
                "was stopped before it ran".into()
            }
            None if life.silent && matches!(exit, Exit::Signal(_)) => {
                format!("was killed after {:?} without a heartbeat", self.heartbeat_timeout)
            }
            None if life.superseded && matches!(exit, Exit::Signal(_)) => {
                "was killed, since it did not answer".into()
            }
            None if life.rewinds && matches!(exit, Exit::Signal(_)) => {
                "was killed, to go back to a checkpoint".into()
            }
            None if life.regroups && matches!(exit, Exit::Signal(_)) => {
                "was killed, to restart with the other ranks".into()
            }
            None => exit.to_string(),
        };
        let wanted = !ending && id.instance < *size;
        match (told, failed) {
            (true, _) if wanted && life.regroups => instance.phase = Phase::Waiting(now),
            (true, _) if wanted => instance.restart(now),
            (true, _) => instance.finish(InstanceState::Stopped),
            (_, false) => instance.finish(InstanceState::Completed),
            _ if wanted && !hopeless && instance.failures < spec.max_restarts => {
                instance.restart_after_failure(life.since, now);
            }
            _ => instance.finish(InstanceState::Failed),
        }
        instance.last = Some(Ended { node: life.node, pid: life.pid, how: how.clone() });

        // While a job stops, its groups lose each other, so exits then are no further failure.
        let excused = spec.may_fail || self.changes.is_adding(place, id.instance);
        let fatal = wanted && instance.state() == InstanceState::Failed && !excused;
        let reason = match instance.failures {
            0 => format!("{id} {how}"),
            restarts => format!("{id} failed {} times; last, it {how}", u64::from(restarts) + 1),
        };
        let leaves = instance.is_done() && !told && !fatal && !ending;
        instance.settling = (spec.trainer && is_ready).then_some(leaves);
        let settle =
            instance.settling.map(|leaves| Action::ReportExit { trainer: id.clone(), leaves });
        let fate = format!("{id} {how}");
        if !instance.is_done() && !life.regroups {
            self.groups[place].regroup(now);
        }

        self.release(place, id, life.node);
        let node = self.nodes.name(life.node).to_owned();
        self.record(Event::ContainerStopped { container: id.clone(), node, failed, reason: how });
        self.actions.extend(settle);
        if is_server && failed && is_ready {
            self.changes.abort_change(fate);
        } else if is_server && failed {
            self.end(Ending::Broken, Some(format!("the parameter server {fate}")));
        } else if fatal {
            self.end(Ending::Failed, Some(reason));
        }
    }

    pub(super) fn send_signals(&mut self) {
        for Group { spec, instances, .. } in &mut self.groups {
            for (id, instance) in instances.iter_mut().enumerate().rev() {
                let due = instance
                    .life_mut()
                    .and_then(|it| it.signal(spec.stop_grace, self.force, self.now));
                let which = || LaunchId {
                    id: ContainerId::new(&spec.name, id as u32),
                    launch: instance.launch,
                };
                self.actions.extend(due.map(|signal| Action::Signal(which(), signal)));
            }
        }
    }

    pub fn shortages(&self) -> Vec<Shortage> {
        let shortage = |group: &Group| {
            let (requested_ms, expected) = (group.short_since()?.as_millis() as u64, group.size);
            Some(Shortage {
                group: group.spec.name.clone(),
                expected,
                actual: group.actual(),
                requested_ms,
            })
        };
        self.groups.iter().filter_map(shortage).collect()
    }

    pub(super) fn notice_shortages(&mut self) {
        let mut news = false;
        for group in &mut self.groups {
            let overdue =
                group.short_since().is_some_and(|since| self.now >= since + self.launch_timeout);
            news |= overdue && !group.timed_out;
            group.timed_out = overdue;
        }
        if news {
            self.record(Event::LaunchTimeout { groups: self.shortages() });
        }
    }
}
