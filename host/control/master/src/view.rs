//! What a handler sees of the job.

use std::collections::BTreeMap;

use sateen_sandbox::handler::{self, ServerView, View};
use sateen_status::{ServerShards, Shortage};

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
        self.refresh_step().await;
        let (planner, state) = (self.planner.borrow(), self.state.borrow());
        let server = |(instance, it): (u32, ServerShards)| ServerView {
            instance,
            shards: it.copies,
            memory_used: it.used_bytes,
            memory_limit: it.limit_bytes,
            load: it.load,
        };
        View {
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
            Some((
                planner.server(server)?.instance,
                ServerShards { owned, copies, used_bytes, limit_bytes, load },
            ))
        };
        planner.view().servers.into_keys().filter_map(holding).collect()
    }
}
