//! Decides what the master does next. It opens no socket and reads no clock.
//!
//! A job starts its servers, then its other groups. It ends in the reverse order: the groups stop,
//! their trainers' last steps are settled, a checkpoint is saved, and the servers stop.

use std::collections::BTreeMap;
use std::time::Duration;

use sateen_cluster::{ContainerId, Exit, Placed, Signal};
use sateen_spec::{Job, SERVERS};

use crate::{GroupStatus, InstanceState, InstanceStatus, JobState};

/// From SIGTERM to SIGKILL.
pub(crate) const GRACE: Duration = Duration::from_secs(10);

/// Time since the master started.
pub(crate) type Time = Duration;

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Event {
    Launched(ContainerId, Placed),
    Exited(ContainerId, Exit),
    /// A server is ready.
    Published(u32),
    /// Every server has the shard map.
    Assigned,
    Settled(ContainerId),
    /// The servers can no longer train, or be trusted to save.
    Broken(String),
    /// The last checkpoint is done.
    Saved(Result<(), String>),
    Stop {
        force: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Action {
    Launch(ContainerId),
    Signal(ContainerId, Signal),
    Assign,
    /// Makes the servers agree on the last step of a trainer that has exited. Unless it `leaves`,
    /// no later step can close, so a checkpoint holds only steps that all trainers took part in.
    Settle {
        trainer: ContainerId,
        leaves: bool,
    },
    Save {
        completed: bool,
    },
}

/// Something that is asked of the executor once.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Task {
    Due,
    Begun,
    Done,
}

impl Task {
    fn needed(needed: bool) -> Self {
        if needed { Self::Due } else { Self::Done }
    }

    /// True the first time, if the task is needed.
    fn begin(&mut self) -> bool {
        let due = *self == Self::Due;
        if due {
            *self = Self::Begun;
        }
        due
    }
}

/// Of two endings, the later in this list wins, so that a report names the root cause: a trainer
/// that fails because the servers did is only a symptom.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
enum Ending {
    Completed,
    Stopped,
    Failed,
    Broken,
}

#[derive(Debug)]
struct Instance {
    id: ContainerId,
    /// Groups stop in the reverse order of this. The servers have 0.
    rank: usize,
    service: bool,
    launch: Task,
    placed: Option<Placed>,
    published: bool,
    /// What it was last sent, and when.
    signalled: Option<(Signal, Time)>,
    exit: Option<Exit>,
    settle: Task,
}

impl Instance {
    fn is_server(&self) -> bool {
        self.rank == 0
    }

    fn is_alive(&self) -> bool {
        self.launch != Task::Due && self.exit.is_none()
    }

    fn state(&self, ending: bool) -> InstanceState {
        match &self.exit {
            None if self.placed.is_some() => InstanceState::Running,
            None if ending && self.launch == Task::Due => InstanceState::Stopped,
            None => InstanceState::Pending,
            Some(_) if self.signalled.is_some() => InstanceState::Stopped,
            Some(exit) if exit.is_success() && !self.is_server() => InstanceState::Completed,
            Some(_) => InstanceState::Failed,
        }
    }

    fn stop(&mut self, force: bool, now: Time) -> Option<Action> {
        self.placed.as_ref().filter(|_| self.exit.is_none())?;
        let signal = match self.signalled {
            Some((Signal::Kill, _)) => return None,
            _ if force => Signal::Kill,
            Some((Signal::Terminate, since)) => (now >= since + GRACE).then_some(Signal::Kill)?,
            None => Signal::Terminate,
        };
        self.signalled = Some((signal, now));
        Some(Action::Signal(self.id.clone(), signal))
    }
}

#[derive(Debug)]
pub(crate) struct Planner {
    instances: Vec<Instance>,
    /// By when the servers must be ready.
    start_limit: Time,
    assign: Task,
    save: Task,
    ending: Option<(Ending, Option<String>)>,
    force: bool,
}

impl Planner {
    pub(crate) fn new(job: &Job) -> Self {
        let servers =
            (SERVERS, job.servers.as_ref().map_or(0, |servers| servers.instances), true, false);
        let groups = job
            .groups
            .iter()
            .map(|group| (&*group.name, group.instances, group.service, group.trainer));
        let mut instances = Vec::new();
        for (rank, (group, count, service, trainer)) in
            [servers].into_iter().chain(groups).enumerate()
        {
            instances.extend((0..count).map(|instance| Instance {
                id: ContainerId::new(group, instance),
                rank,
                service,
                launch: Task::Due,
                placed: None,
                published: false,
                signalled: None,
                exit: None,
                settle: Task::needed(trainer),
            }));
        }
        let with_servers = Task::needed(job.servers.is_some());
        Self {
            instances,
            start_limit: job.timeout,
            assign: with_servers,
            save: with_servers,
            ending: None,
            force: false,
        }
    }

    fn instance(&mut self, id: &ContainerId) -> Option<&mut Instance> {
        self.instances.iter_mut().find(|instance| instance.id == *id)
    }

    fn end(&mut self, ending: Ending, reason: Option<String>) {
        if self.ending.as_ref().is_none_or(|(earlier, _)| ending > *earlier) {
            self.ending = Some((ending, reason));
        }
    }

    pub(crate) fn observe(&mut self, event: Event) {
        let mut update =
            |id: &ContainerId, change: &dyn Fn(&mut Instance)| self.instance(id).map(change);
        match event {
            Event::Launched(id, placed) => _ = update(&id, &|it| it.placed = Some(placed.clone())),
            Event::Published(server) => {
                _ = update(&ContainerId::new(SERVERS, server), &|it| it.published = true)
            }
            Event::Settled(id) => _ = update(&id, &|it| it.settle = Task::Done),
            Event::Exited(id, exit) => self.exited(&id, exit),
            Event::Assigned => self.assign = Task::Done,
            // Once they are told to stop, the servers are expected to go silent.
            Event::Broken(_)
                if self.instances.iter().any(|it| it.is_server() && it.signalled.is_some()) => {}
            Event::Broken(reason) => self.end(Ending::Broken, Some(reason)),
            Event::Saved(saved) => {
                self.save = Task::Done;
                if let (Err(reason), false) = (saved, self.force) {
                    self.end(Ending::Failed, Some(reason));
                }
            }
            Event::Stop { force } => {
                self.force |= force;
                // A job that has completed stays so, unless it loses its checkpoint now.
                if self.ending.is_none() || (force && self.save != Task::Done) {
                    self.end(Ending::Stopped, None);
                }
            }
        }
    }

    fn exited(&mut self, id: &ContainerId, exit: Exit) {
        let ready = self.is_ready();
        let Some(instance) = self.instance(id) else { return };
        let reason = format!("{id} {exit}");
        instance.exit = Some(exit);
        match (instance.state(false), instance.is_server()) {
            (InstanceState::Failed, true) if self.save == Task::Done => {}
            (InstanceState::Failed, true) => {
                let loss = if ready { "; it held the only copy of its shards" } else { "" };
                self.end(Ending::Broken, Some(format!("the parameter server {reason}{loss}")));
            }
            // While a job is being stopped, its groups lose each other.
            (InstanceState::Failed, false) if self.ending.is_none() => {
                self.end(Ending::Failed, Some(reason))
            }
            _ => {}
        }
    }

    pub(crate) fn plan(&mut self, now: Time) -> Vec<Action> {
        if self.ending.is_none() && !self.is_ready() && now >= self.start_limit {
            let limit = self.start_limit;
            self.end(
                Ending::Broken,
                Some(format!("the servers were not ready within {limit:?} (`training.timeout`)")),
            );
        }
        if self.ending.is_none() && self.has_completed() {
            self.end(Ending::Completed, None);
        }
        let leaves = self.ending.as_ref().is_none_or(|(ending, _)| *ending == Ending::Completed);
        let mut actions = Vec::new();
        for trainer in self.instances.iter_mut().filter(|instance| instance.exit.is_some()) {
            if trainer.settle.begin() {
                let leaves = leaves && trainer.signalled.is_none();
                actions.push(Action::Settle { trainer: trainer.id.clone(), leaves });
            }
        }
        match self.ending {
            None => self.start(&mut actions),
            Some((ending, _)) => self.wind_down(ending, now, &mut actions),
        }
        actions
    }

    fn has_completed(&self) -> bool {
        let others = self.instances.iter().filter(|instance| !instance.is_server());
        // A job of nothing but services runs until they exit, or it is stopped.
        let only_services = others.clone().all(|instance| instance.service);
        others
            .filter(|instance| only_services || !instance.service)
            .all(|instance| instance.exit.is_some())
    }

    fn start(&mut self, actions: &mut Vec<Action>) {
        let ready = self.is_ready();
        for instance in self.instances.iter_mut().filter(|instance| ready || instance.is_server()) {
            if instance.launch.begin() {
                actions.push(Action::Launch(instance.id.clone()));
            }
        }
        let published =
            self.instances.iter().all(|instance| instance.published || !instance.is_server());
        if published && self.assign.begin() {
            actions.push(Action::Assign);
        }
    }

    fn wind_down(&mut self, ending: Ending, now: Time, actions: &mut Vec<Action>) {
        let Some(last) = self.instances.iter().filter(|it| it.is_alive()).map(|it| it.rank).max()
        else {
            return;
        };
        if last == 0 && !self.force && self.is_ready() && ending != Ending::Broken {
            if self.instances.iter().any(|instance| instance.settle == Task::Begun) {
                return;
            }
            if self.save.begin() {
                actions.push(Action::Save { completed: ending == Ending::Completed });
            }
            if self.save != Task::Done {
                return;
            }
        }
        let due = self.instances.iter_mut().filter(|instance| self.force || instance.rank == last);
        actions.extend(due.filter_map(|instance| instance.stop(self.force, now)));
    }

    /// When [`Self::plan`] must be called again, even if nothing has happened.
    pub(crate) fn deadline(&self) -> Option<Time> {
        let kills = self.instances.iter().filter_map(|instance| match instance.signalled {
            Some((Signal::Terminate, since)) if instance.is_alive() => Some(since + GRACE),
            _ => None,
        });
        kills.chain((self.ending.is_none() && !self.is_ready()).then_some(self.start_limit)).min()
    }

    /// Whether the servers, if there are any, have been ready.
    pub(crate) fn is_ready(&self) -> bool {
        self.assign == Task::Done
    }

    pub(crate) fn is_ending(&self) -> bool {
        self.ending.is_some()
    }

    pub(crate) fn is_broken(&self) -> bool {
        matches!(self.ending, Some((Ending::Broken, _)))
    }

    pub(crate) fn reason(&self) -> Option<&str> {
        self.ending.as_ref()?.1.as_deref()
    }

    /// Final only once no container is left.
    pub(crate) fn state(&self) -> JobState {
        match self.ending.as_ref().filter(|_| !self.instances.iter().any(Instance::is_alive)) {
            Some((Ending::Completed, _)) => JobState::Completed,
            Some((Ending::Stopped, _)) => JobState::Stopped,
            Some((Ending::Failed | Ending::Broken, _)) => JobState::Failed,
            None if self.instances.iter().all(|it| it.placed.is_some() || it.exit.is_some()) => {
                JobState::Running
            }
            None => JobState::Starting,
        }
    }

    pub(crate) fn groups(&self) -> BTreeMap<String, GroupStatus> {
        let mut groups: BTreeMap<String, GroupStatus> = BTreeMap::new();
        for instance in &self.instances {
            let group = groups.entry(instance.id.group.clone()).or_default();
            group.expected += 1;
            group.instances.push(InstanceStatus {
                id: instance.id.instance,
                state: instance.state(self.is_ending()),
                node: instance.placed.as_ref().map(|placed| placed.node.clone()),
                pid: instance.placed.as_ref().map(|placed| placed.pid),
                restarts: 0,
                memory_bytes: None,
                exit: instance.exit.as_ref().map(Exit::to_string),
            });
        }
        groups
    }
}

#[cfg(test)]
mod tests;
