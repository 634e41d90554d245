//! A job's status where no master gives it: the last that one recorded, brought up to date.

use sateen_model::ContainerId;

use crate::{Control, InstanceState, JobState, MasterStatus, Status};

impl Status {
    /// Takes out what only a master that lives can know.
    pub(crate) fn lose_master(&mut self, supervised: bool, reason: String) {
        self.master = MasterStatus { epoch: self.master.epoch, ..MasterStatus::default() };
        (self.activity, self.shards, self.supervised, self.reason) =
            (None, None, supervised, Some(reason));
    }

    /// Makes it the last.
    pub(crate) fn give_up(&mut self, state: JobState, reason: Option<String>) {
        (self.state, self.reason, self.supervised, self.activity, self.shards) =
            (state, reason, false, None, None);
        let instances = self.groups.values_mut().flat_map(|group| &mut group.instances);
        for it in instances.filter(|it| !it.state.is_final()) {
            (it.state, it.ready, it.pending, it.shards) =
                (InstanceState::Stopped, false, None, None);
        }
    }
}

impl Control {
    /// For a job on this machine, whose containers can be looked at.
    pub(crate) fn do_without_master(&self, status: &mut Status, supervised: bool) {
        let running = Vec::from_iter(self.cluster.running().into_iter().map(|which| which.id));
        let lives = |&pid: &u32| self.masters().iter().any(|id| self.cluster.pid(id) == Some(pid));
        let pid = status.master.pid.filter(lives);
        if supervised {
            let (absence, name) = (self.absence(), self.dir.name());
            let reason = format!(
                "the master does not answer, and {absence} yet; see `sateen logs {name} master`"
            );
            status.lose_master(true, reason);
        } else {
            status.lose_master(false, self.abandonment(!running.is_empty()));
            status.state = JobState::Failed;
        }
        status.master.pid = pid;
        for (name, group) in &mut status.groups {
            for instance in group.instances.iter_mut().filter(|it| !it.state.is_final()) {
                let id = ContainerId::new(name, instance.id);
                instance.state = match () {
                    () if running.contains(&id) => InstanceState::Running,
                    () if supervised => InstanceState::Pending,
                    () => InstanceState::Stopped,
                };
                instance.exit = self.cluster.exit(&id).map(|exit| exit.to_string());
                instance.ready &= instance.state == InstanceState::Running;
                (instance.pending, instance.shards) = (None, None);
            }
        }
    }

    fn abandonment(&self, has_containers: bool) -> String {
        let exit = self.masters().iter().find_map(|id| self.cluster.exit(id));
        let (how, name) = (exit.map_or("is gone".into(), |exit| exit.to_string()), self.dir.name());
        let left = match () {
            () if has_containers => format!("; its containers run on until `sateen stop {name}`"),
            () if self.dir.staging().exists() => {
                format!("; `sateen stop {name}` removes its secrets and files")
            }
            () => String::new(),
        };
        format!("nothing supervises the job: its master {how}{left}")
    }
}
