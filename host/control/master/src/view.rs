//! What a handler sees of the job.

use std::collections::BTreeMap;

use sateen_model::ContainerId;
use sateen_sandbox::handler::{self, FollowerView, ServerView, TableView, TrainerView, View};
use sateen_status::{FollowerStatus, ServerShards, Shortage, TableStatus, TrainerTime};

use crate::core::Core;

pub(crate) fn shortages(all: Vec<Shortage>) -> Vec<handler::Shortage> {
    let convert = |Shortage { group, expected, actual, requested_ms }| handler::Shortage {
        group,
        expected,
        actual,
        requested: requested_ms,
    };
    all.into_iter().map(convert).collect()
}

impl Core {
    pub(crate) async fn view(&self) -> View {
        self.ask_step().await;
        let (planner, state) = (self.planner.borrow(), self.state.borrow());
        let server = |(instance, it): (u32, ServerShards)| ServerView {
            instance,
            shards: it.copies,
            memory_used: it.used_bytes,
            memory_limit: it.limit_bytes,
            load: it.load,
        };
        let table = |(name, it): (&String, &TableStatus)| TableView {
            name: name.clone(),
            rows: it.rows,
            bytes: it.bytes,
            growth: it.bytes_per_second,
            admitted: it.counts.admitted,
            evicted: it.counts.evicted,
            missing: it.missing,
            optimizer: it.optimizer.clone(),
        };
        let trainer = |(ContainerId { group, instance }, it): (_, TrainerTime)| {
            let TrainerTime { compute, pulls, pushes, others, steps_per_second: speed } = it;
            TrainerView { group, instance, compute, pulls, pushes, others, speed }
        };
        let follower = |(name, it): (_, FollowerStatus)| FollowerView {
            name,
            step: it.step,
            age: (it.age_seconds * 1e3) as u64,
        };
        View {
            tables: self.tables.all.borrow().iter().map(table).collect(),
            trainers: self.trainer_times().into_iter().map(trainer).collect(),
            followers: self.followers().into_iter().map(follower).collect(),
            bottleneck: self.bottleneck().map(|it| (it.kind.to_string(), it.text)),
            name: self.stored.job.name.clone(),
            now: self.now(),
            step: self.step.get(),
            metrics: state.metrics.clone(),
            groups: planner.group_views(),
            shortages: shortages(planner.shortages()),
            plugins: state.plugins.clone(),
            servers: self.server_shards().into_iter().map(server).collect(),
            servers_settled: planner.are_servers_settled() && !planner.are_servers_changing(),
        }
    }

    /// The shard counts, memory and load of each server that has reported, by instance.
    pub(crate) fn server_shards(&self) -> BTreeMap<u32, ServerShards> {
        let (planner, fleet) = (self.planner.borrow(), &self.state.borrow().fleet);
        let mut counts = BTreeMap::<_, (u32, u32)>::new();
        for holders in fleet.map().iter().flat_map(|map| &map.holders()[..map.sharding().count()]) {
            counts.entry(holders.owner()).or_default().0 += 1;
            holders.copies.iter().for_each(|&server| counts.entry(server).or_default().1 += 1);
        }
        let limits = self.limits.borrow();
        let holding = |server| {
            let (report, (owned, copies)) =
                (fleet.report(server)?, counts.remove(&server).unwrap_or_default());
            // The limit in a report can be older than the last change to the servers' shares.
            let most = report.host.as_ref().map_or(report.memory_limit, |host| host.most_bytes);
            let limit_bytes = limits.of(server).min(most);
            let (used_bytes, load) = (report.memory_used, report.load);
            let growth = self.memory_trends.borrow().growth(server);
            let full_in_seconds =
                growth.map(|it| limit_bytes.saturating_sub(used_bytes) as f64 / it);
            Some((
                planner.server(server)?.instance,
                ServerShards { owned, copies, used_bytes, limit_bytes, load, full_in_seconds },
            ))
        };
        planner.view().servers.into_keys().filter_map(holding).collect()
    }
}
