//! What the planner tells `status`, handlers and containers.

use std::collections::BTreeMap;

use sateen_model::{ContainerId, GroupView, LaunchId, Refusal, unknown_instance};
use sateen_spec::{Condition, StoredJob};
use sateen_status::{
    Activity, GroupStatus, InstanceStatus, JobState, MasterStatus, PendingStatus, Status,
};

use super::group::Group;
use super::instance::{Instance, Phase};
use super::{Planner, Shards};

/// The most pending containers with reasons given by node, so that a status fits in one message.
const DETAILED: usize = 64;

impl Planner {
    /// The job's state before it has ended; see [`Self::outcome`].
    pub fn state(&self) -> JobState {
        if self.running { JobState::Running } else { JobState::Starting }
    }

    pub fn activity(&self) -> Activity {
        let lacks = |it: &Shards| it.census.short > 0 || !it.census.is_settled;
        match self.changes.activity() {
            _ if self.is_ending() => Activity::Stopping,
            _ if !self.running => Activity::Starting,
            _ if !self.is_ready() => Activity::Recovering,
            Some(activity) => activity,
            None if self.shards.as_ref().is_some_and(lacks) => Activity::Recovering,
            None => Activity::Ready,
        }
    }

    /// The part of a job's status that is known without asking its servers or its store.
    pub fn status(&self, run: &StoredJob) -> Status {
        Status {
            name: run.job.name.clone(),
            state: self.state(),
            activity: Some(self.activity()),
            reason: self.reason().map(str::to_owned),
            step: run.start.step,
            supervised: true,
            master: MasterStatus::local(0),
            groups: self.groups(),
            nodes: self.nodes.status(),
            plugins: run.plugins.clone(),
            ..Status::default()
        }
    }

    /// Whether the servers are being scaled or restarted.
    pub fn are_servers_changing(&self) -> bool {
        self.changes.shift().is_some()
    }

    pub fn groups(&self) -> BTreeMap<String, GroupStatus> {
        let mut groups = BTreeMap::new();
        let mut detailed = 0;
        for group in &self.groups {
            let listed = group
                .instances
                .iter()
                .zip(0..)
                .filter(|(it, id)| *id < group.size || !it.is_done());
            let mut instances = Vec::from_iter(listed.map(|(it, id)| self.describe(group, it, id)));
            for pending in instances.iter_mut().filter_map(|it| it.pending.as_mut()) {
                detailed += usize::from(!pending.nodes.is_empty());
                if detailed > DETAILED {
                    pending.nodes.clear();
                }
            }
            groups.insert(
                group.spec.name.clone(),
                GroupStatus { expected: group.size, instances, ..GroupStatus::default() },
            );
        }
        groups
    }

    fn describe(&self, group: &Group, instance: &Instance, id: u32) -> InstanceStatus {
        let ended =
            instance.last.as_ref().filter(|_| instance.is_done()).map(|it| (it.node, it.pid));
        let place = instance.life().map(|life| (life.node, life.pid)).or(ended);
        let asks = group.spec.needs.resources;
        InstanceStatus {
            id,
            state: instance.state(),
            ready: instance.is_ready(),
            node: place.map(|(node, _)| self.nodes.name(node).to_owned()),
            pid: place.and_then(|(_, pid)| pid),
            restarts: instance.restarts,
            cpus: (asks.millicpus > 0).then(|| asks.cpus()),
            memory_limit_bytes: (asks.memory > 0).then_some(asks.memory),
            cpu_seconds: None,
            memory_bytes: None,
            shards: None,
            waiting: None,
            time: None,
            pending: self.why_pending(group, instance),
            exit: instance.last.as_ref().map(|ended| ended.how.clone()),
        }
    }

    pub(super) fn why_pending(&self, group: &Group, instance: &Instance) -> Option<PendingStatus> {
        let awaited = self.awaited_by(group).filter(|_| !group.started);
        Some(PendingStatus::because(match (&instance.phase, awaited) {
            (Phase::Waiting(_), Some((other, Condition::Ready))) => {
                format!("waits for `{other}` to be ready")
            }
            (Phase::Waiting(_), Some((other, Condition::Completed))) => {
                format!("waits for `{other}` to complete")
            }
            (Phase::Waiting(_), None) if group.started && group.spec.attached => {
                "waits for a process to attach".into()
            }
            (Phase::Waiting(_), None) if group.started && group.spec.distributed => {
                "waits for the other ranks, which start together".into()
            }
            (Phase::Waiting(_), None) => match &instance.last {
                Some(ended) => format!("waits to be restarted, after it {}", ended.how),
                None => "waits for the handlers to initialize".into(),
            },
            (Phase::Unplaced(search), _) => match &search.why {
                Some(why) => return Some(PendingStatus::clone(why)),
                None => format!("waits for placement `{}`", group.spec.needs.placement),
            },
            (Phase::Alive(life), _) if life.pid.is_none() => {
                life.held.clone().unwrap_or_else(|| "it is being launched".into())
            }
            _ => return None,
        }))
    }

    pub fn group_views(&self) -> Vec<GroupView> {
        let view = |group: &Group| GroupView {
            name: group.spec.name.clone(),
            expected: group.size,
            actual: group.actual(),
            most: self.most_instances(group),
            takes_messages: !group.is_servers(),
        };
        self.groups.iter().map(view).collect()
    }

    pub fn size(&self, group: &str) -> Result<u32, Refusal> {
        self.find(group).map(|place| self.groups[place].size)
    }

    /// The number of an instance's current launch, or `None` while it waits for one.
    pub fn launch_of(&self, id: &ContainerId) -> Result<Option<u64>, Refusal> {
        let size = self.size(&id.group)?;
        match self.instance(id) {
            None => Err(unknown_instance(&id.group, id.instance, size)),
            Some(instance) if instance.is_done() => Err(Refusal::Fenced(format!("{id} has ended"))),
            Some(instance) => Ok(instance.life().map(|_| instance.launch)),
        }
    }

    /// Whether this is one of the job's launches, and is over.
    pub fn has_ended(&self, which: &LaunchId) -> bool {
        let is_own = self.group(&which.id.group).is_some() && which.launch <= self.launches;
        is_own && self.is_stopping(which).is_err()
    }

    /// Refuses a launch that has ended, and otherwise tells whether it should stop.
    pub fn is_stopping(&self, LaunchId { id, launch }: &LaunchId) -> Result<bool, Refusal> {
        let life = self.instance(id).filter(|it| it.launch == *launch).and_then(Instance::life);
        let ended = || {
            Refusal::Fenced(
                self.why_detached(id).unwrap_or(format!("this launch of {id} has ended")),
            )
        };
        Ok(life.ok_or_else(ended)?.stopping.is_some())
    }
}
