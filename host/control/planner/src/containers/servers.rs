//! What is special about the group of servers: one stops only when it holds no shard, and when the
//! last copy of a shard is lost, the job goes back to a checkpoint.

use std::collections::BTreeSet;

use sateen_fleet::{Server, ShardProgress, View};
use sateen_model::{ContainerId, ServerId, TrainerId};
use sateen_spec::{Condition, Job, Readiness, SERVERS};
use sateen_status::InstanceState;

use super::group::Group;
use super::instance::{Instance, LiveLaunch};
use super::{Action, Ending, Planner, Task};

/// The fleet's result for one view of the servers: its census, and the servers that hold shards.
#[derive(Clone, Debug, PartialEq)]
pub struct Shards {
    pub view: View,
    pub census: ShardProgress,
    pub holders: BTreeSet<ServerId>,
}

impl Planner {
    /// The index of the servers' group in `groups`.
    pub(super) const SERVERS: usize = 0;

    fn servers(&self) -> impl Iterator<Item = (ContainerId, &Instance)> {
        let all = self.group(SERVERS).into_iter().flat_map(|group| &group.instances);
        all.zip(0..).map(|(instance, id)| (ContainerId::new(SERVERS, id), instance))
    }

    pub fn view(&self) -> View {
        let size = self.size(SERVERS).unwrap_or(0);
        let servers = self.servers().filter_map(|(id, instance)| {
            let life = instance.life()?;
            let leaves = life.leaves || life.superseded || id.instance >= size;
            let leaves = leaves || life.stopping.is_some();
            let server = Server { address: life.address.clone()?, node: life.node, leaves };
            Some((ServerId(instance.launch), server))
        });
        let serves =
            |it: &LiveLaunch| it.address.is_some() && it.stopping.is_none() && !it.superseded;
        let mut members = self.servers().take(size as usize);
        View {
            servers: servers.collect(),
            is_complete: !self.is_ending() && members.all(|(_, it)| it.life().is_some_and(serves)),
        }
    }

    /// Whether the servers have their shards, and the job still needs them to train or to save.
    pub fn is_serving(&self) -> bool {
        self.is_ready() && self.save != Task::Done && !self.force && !self.is_broken()
    }

    /// The fleet's last result, or `None` until the fleet has seen the servers as they are now.
    pub(super) fn shards(&self) -> Option<&Shards> {
        self.shards.as_ref().filter(|it| self.is_ready() && it.view == self.view())
    }

    /// Whether every shard is where it should be, and no server is left over.
    pub fn are_servers_settled(&self) -> bool {
        self.shards().is_some_and(|it| it.census.is_settled)
            && self.group(SERVERS).is_some_and(|it| it.instances.len() == it.size as usize)
    }

    pub fn server(&self, id: ServerId) -> Option<ContainerId> {
        self.servers().find(|(_, instance)| instance.launch == id.0).map(|(id, _)| id)
    }

    /// How a server ended, such as "servers/1 was killed".
    pub fn fate(&self, id: ServerId) -> Option<String> {
        let id = self.server(id)?;
        Some(format!("{id} {}", self.instance(&id)?.last.as_ref()?.how))
    }

    /// The trainers that a new roster begins with.
    pub fn trainers(&self, job: &Job) -> Vec<TrainerId> {
        job.trainers(|group| self.size(&group.name).unwrap_or(0)).collect()
    }

    pub(super) fn announced(&mut self, id: &ContainerId, address: String) {
        self.with_life(id, |life| life.address = Some(address));
        self.reached(id, Readiness::Signalled);
    }

    pub(super) fn assign_if_due(&mut self) {
        let is_due = self.group(SERVERS).is_some_and(|it| it.is(Condition::Ready));
        if is_due && !self.is_rewinding() && self.assign.begin() {
            self.actions.push(Action::Assign);
        }
    }

    /// Whether any container that is being killed for a rewind still lives.
    pub fn is_rewinding(&self) -> bool {
        let mut lives = self.groups.iter().flat_map(|it| &it.instances).filter_map(Instance::life);
        lives.any(|life| life.rewinds)
    }

    /// Stops the servers that should leave, as each has handed over its last shard.
    pub(super) fn stop_drained(&mut self) {
        let Some(holders) = self.shards().map(|it| it.holders.clone()) else { return };
        let Group { size, instances, .. } = &mut self.groups[Self::SERVERS];
        for (instance, id) in instances.iter_mut().zip(0..) {
            let leaves = id >= *size || instance.life().is_some_and(|life| life.leaves);
            if leaves
                && !(instance.life().is_some() && holders.contains(&ServerId(instance.launch)))
            {
                instance.retire(self.now);
            }
        }
        while instances.len() > *size as usize && instances.pop_if(|it| it.is_done()).is_some() {}
    }

    pub(super) fn lost(&mut self, reason: String, rewinds: bool) {
        self.shards = None;
        if !rewinds {
            return self.end(Ending::Broken, Some(reason));
        }
        (self.assign, self.start_limit) = (Task::Due, Some(self.now + self.timeout));
        self.changes.abort_change(reason);
        let was_ending = self.ending.take().is_some();
        self.save = Task::Due;
        let has_completed = |it: &Instance| it.state() == InstanceState::Completed;
        self.rewind_groups(|group| {
            let was_cut_short = was_ending && !group.members().iter().all(has_completed);
            group.is_servers() || group.spec.trainer || was_cut_short
        });
    }

    /// Launches the `chosen` groups anew, and those that began because one of them had completed.
    pub(super) fn rewind_groups(&mut self, chosen: impl Fn(&Group) -> bool) {
        if self.is_ending() {
            return;
        }
        let mut order = Vec::from_iter(&mut self.groups);
        order.sort_by_key(|group| group.depth);
        let mut rewound = BTreeSet::new();
        for group in order {
            let mut after = group.spec.after.iter();
            if chosen(group)
                || after.any(|(name, it)| *it == Condition::Completed && rewound.contains(name))
            {
                rewound.insert(group.spec.name.clone());
                group.started &= group.is_servers();
                for (instance, id) in group.instances.iter_mut().zip(0..) {
                    instance.rewind(id < group.size, self.now);
                }
            }
        }
    }
}
