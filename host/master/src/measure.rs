//! Puts a job's status together.

use std::collections::BTreeMap;
use std::time::Duration;

use sateen_model::{ContainerId, Holders, ServerId};
use sateen_spec::{JobDir, Role, SERVERS, StoredJob, var};
use tokio::time::timeout;

use crate::master::Master;
use crate::planner::Planner;
use crate::process::ELECTION;
use crate::{
    GroupStatus, Holding, InstanceState, MasterStatus, ShardStatus, ShardsStatus, Status, stores,
};

/// `status` would rather say that the store is silent than wait for it.
const STORE_LIMIT: Duration = Duration::from_secs(3);

impl Master {
    /// Its state is never a final one, which comes only once the master has done all else.
    pub(crate) fn status(&self) -> Status {
        let book = self.book.borrow();
        let (pid, epoch) = (Some(std::process::id()), self.tenure.epoch.0);
        let in_pod = std::env::var(var::NODE).ok().filter(|_| self.stored.job.kubernetes.is_some());
        let node = in_pod.unwrap_or(MasterStatus::default().node);
        let mut status = Status {
            step: self.step.get(),
            master: MasterStatus { node, pid, epoch, ..MasterStatus::default() },
            plugins: book.plugins.clone(),
            secrets: self.secrets.borrow().keys().cloned().collect(),
            plugin_usage: self.plugin_usage.borrow().clone(),
            metrics: book.metrics.clone(),
            checkpoint: book.tally.checkpoint.clone(),
            shards: self.shards_status(),
            ..bare_status(&self.dir, &self.stored, &self.planner.borrow())
        };
        status.reason = self.last_save.borrow().trouble().or(status.reason);
        for (name, GroupStatus { log_levels, .. }) in &mut status.groups {
            *log_levels = book.levels.of(name).to_string();
        }
        let mut holdings = self.holdings();
        for server in status.groups.get_mut(SERVERS).into_iter().flat_map(|it| &mut it.instances) {
            server.shards = holdings.remove(&server.id);
        }
        status
    }

    pub(crate) fn shards_status(&self) -> Option<ShardsStatus> {
        let fleet = &self.book.borrow().fleet;
        let (census, planner) = (fleet.census(), self.planner.borrow());
        let map = fleet.map().filter(|_| planner.is_serving())?;
        let instance = |&server: &ServerId| Some(planner.server(server)?.instance);
        let shard = |it: &Holders| ShardStatus {
            copies: it.copies.iter().filter_map(instance).collect(),
            moving_to: it.learner.and_then(|learner| instance(&learner.server)),
        };
        Some(ShardsStatus {
            count: self.stored.shards,
            replicas: self.stored.job.servers.as_ref()?.replicas,
            epoch: map.epoch().0,
            short_of_copies: census.short,
            copied: census.copies_in_all.saturating_sub(census.to_copy),
            to_copy: census.to_copy,
            map: map.holders()[..map.sharding().count()].iter().map(shard).collect(),
        })
    }

    pub(crate) fn count_calls(&self, role: Role, name: &str, calls: u64, time: Duration) {
        let all = &mut *self.plugin_usage.borrow_mut();
        let usage = all.entry(role.key(name)).or_default();
        usage.calls = usage.calls.saturating_add(calls);
        usage.seconds += time.as_secs_f64();
    }

    /// Of the servers that have reported, by instance.
    pub(crate) fn holdings(&self) -> BTreeMap<u32, Holding> {
        let (planner, fleet) = (self.planner.borrow(), &self.book.borrow().fleet);
        let mut counts = BTreeMap::<_, (u32, u32)>::new();
        for holders in fleet.map().iter().flat_map(|map| &map.holders()[..map.sharding().count()]) {
            counts.entry(holders.owner()).or_default().0 += 1;
            holders.copies.iter().for_each(|&server| counts.entry(server).or_default().1 += 1);
        }
        let holding = |server| {
            let (report, (owned, copies)) =
                (fleet.report(server)?, counts.remove(&server).unwrap_or_default());
            // The limit in a report can be older than the last change to the servers' shares.
            let most = report.host.as_ref().map_or(report.memory_limit, |host| host.most_bytes);
            let limit_bytes = self.links.limits.borrow().of(server).min(most);
            let (used_bytes, load) = (report.memory_used, report.load);
            Some((
                planner.server(server)?.instance,
                Holding { owned, copies, used_bytes, limit_bytes, load },
            ))
        };
        planner.view().servers.into_keys().filter_map(holding).collect()
    }

    /// The status, with what has to be asked for.
    pub(crate) async fn measure(&self) -> Status {
        // Taken first, so that whatever it shows is stored, and has begun when it is measured.
        let mut status = self.status();
        let from_store = async {
            let candidates = self.tenure.stores.own.candidates(ELECTION);
            let (_, _, candidates) =
                tokio::join!(self.durable(), self.refresh_services(), candidates);
            candidates.unwrap_or_default()
        };
        let (usage, (), candidates) = tokio::join!(
            self.cluster.usage(),
            self.refresh_step(),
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
        (status.step, status.services) = (self.step.get(), self.services());
        let of = |id: &ContainerId| {
            usage.get(id).map(|used| (used.memory_bytes, used.cpu_seconds)).unzip()
        };
        (status.master.memory_bytes, status.master.cpu_seconds) = of(&self.tenure.id);
        for (name, group) in &mut status.groups {
            for it in group.instances.iter_mut().filter(|it| it.state == InstanceState::Running) {
                (it.memory_bytes, it.cpu_seconds) = of(&ContainerId::new(name, it.id));
            }
        }
        status
    }
}

/// What can be said of a job without a master.
pub(crate) fn bare_status(dir: &JobDir, stored: &StoredJob, planner: &Planner) -> Status {
    Status {
        name: stored.job.name.clone(),
        state: planner.state(),
        activity: Some(planner.activity()),
        reason: planner.reason().map(str::to_owned),
        step: stored.start.step,
        supervised: true,
        master: MasterStatus::default(),
        store: stores::describe(dir, &stored.job.coordination).ok(),
        groups: planner.groups(),
        shards: None,
        nodes: planner.nodes(),
        services: BTreeMap::new(),
        plugins: stored.plugins.clone(),
        plugin_usage: BTreeMap::new(),
        secrets: Vec::new(),
        metrics: BTreeMap::new(),
        checkpoint: None,
    }
}
