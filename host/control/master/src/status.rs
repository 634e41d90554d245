//! Puts a job's status together.

use std::time::Duration;

use sateen_coord::trees;
use sateen_model::{ContainerId, Holders, ServerId};
use sateen_spec::SERVERS;
use sateen_status::{GroupStatus, InstanceState, MasterStatus, ShardStatus, ShardsStatus, Status};
use tokio::time::timeout;

use crate::master::Master;
use crate::tenure::ELECTION;

/// How long to wait for the store. `status` would rather say that the store is silent than hang.
const STORE_LIMIT: Duration = Duration::from_secs(3);

impl Master {
    /// The job's status. Its state is never final, as that comes only once all else is done.
    pub(crate) fn status(&self) -> Status {
        let state = self.core.state.borrow();
        let mut master = MasterStatus::local(self.core.tenure.epoch.0);
        master.pid = Some(std::process::id());
        master.node = self.core.cluster.own_node().unwrap_or(master.node);
        let mut status = Status {
            step: self.core.step.get(),
            master,
            plugins: state.plugins.clone(),
            secrets: self.commands.secrets.versions.borrow().keys().cloned().collect(),
            plugin_usage: self.core.plugin_usage.borrow().clone(),
            metrics: state.metrics.clone(),
            checkpoint: state.run.saves.last.clone(),
            shards: self.shards_status(),
            parameters: self.core.tables.all.borrow().clone(),
            store: trees::describe(&self.core.dir, &self.core.stored.job.coordination).ok(),
            ..self.core.planner.borrow().status(&self.core.stored)
        };
        status.reason = self.saves.last.borrow().trouble().or(status.reason);
        for (name, GroupStatus { log_levels, .. }) in &mut status.groups {
            *log_levels = state.levels.of(name).to_string();
        }
        let mut server_shards = self.core.server_shards();
        for server in status.groups.get_mut(SERVERS).into_iter().flat_map(|it| &mut it.instances) {
            server.shards = server_shards.remove(&server.id);
        }
        status
    }

    pub(crate) fn shards_status(&self) -> Option<ShardsStatus> {
        let fleet = &self.core.state.borrow().fleet;
        let (census, planner) = (fleet.census(), self.core.planner.borrow());
        let map = fleet.map().filter(|_| planner.is_serving())?;
        let instance = |&server: &ServerId| Some(planner.server(server)?.instance);
        let shard = |it: &Holders| ShardStatus {
            copies: it.copies.iter().filter_map(instance).collect(),
            moving_to: it.learner.and_then(|learner| instance(&learner.server)),
        };
        Some(ShardsStatus {
            count: self.core.stored.shards,
            replicas: self.core.stored.job.servers.as_ref()?.replicas,
            epoch: map.epoch().0,
            short_of_copies: census.short,
            copied: census.copies_in_all.saturating_sub(census.to_copy),
            to_copy: census.to_copy,
            map: map.holders()[..map.sharding().count()].iter().map(shard).collect(),
        })
    }

    /// The status, with what must be queried: resource usage, the step, services and standbys.
    pub(crate) async fn measure(&self) -> Status {
        // Take the status first, so that all it shows is stored, and has begun when measured.
        let mut status = self.status();
        let from_store = async {
            let candidates = self.core.tenure.stores.own.candidates(ELECTION);
            let (_, _, candidates) =
                tokio::join!(self.core.durable(), self.registry.refresh_services(), candidates);
            candidates.unwrap_or_default()
        };
        let (usage, _, (), candidates) = tokio::join!(
            self.core.cluster.usage(),
            self.core.ask_step(),
            self.core.refresh_tables(),
            timeout(STORE_LIMIT, from_store)
        );
        match candidates {
            Ok(all) => {
                status.master.standbys = all.iter().skip(1).map(|it| it.launch as u32).collect()
            }
            Err(_) => {
                _ = status.reason.get_or_insert_with(|| "the master waits for the store".into())
            }
        }
        (status.step, status.services) = (self.core.step.get(), self.registry.services());
        status.parameters.clone_from(&self.core.tables.all.borrow());
        (status.followers, status.bottleneck) = (self.core.followers(), self.core.bottleneck());
        let times = self.core.trainer_times();
        let of = |id: &ContainerId| {
            usage.get(id).map(|used| (used.memory_bytes, used.cpu_seconds)).unzip()
        };
        (status.master.memory_bytes, status.master.cpu_seconds) = of(&self.core.tenure.id);
        for (name, group) in &mut status.groups {
            for it in group.instances.iter_mut().filter(|it| it.state == InstanceState::Running) {
                let id = ContainerId::new(name, it.id);
                (it.memory_bytes, it.cpu_seconds) = of(&id);
                it.time = times.get(&id).copied();
                it.waiting = it.time.map(|time| 1.0 - time.compute);
            }
        }
        status
    }
}
