//! Finds which servers share a node, a cgroup or a machine, and how much memory they have there.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use sateen_fleet::{Pool, View};
use sateen_machine::memory::available_memory;
use sateen_model::ServerId;

use crate::core::Core;

/// The memory available to a local job, whose containers are all in the master's cgroup.
static LOCAL_BYTES: LazyLock<u64> = LazyLock::new(available_memory);

/// In a cluster, a node counts as having at least one part in this many of its machine free.
const LEAST_SHARE: u64 = 8;

impl Core {
    /// Gives the fleet the memory pools, each of which it divides among that pool's servers.
    pub(crate) fn share_memory(&self, view: &View) {
        let Some(servers) = &self.stored.job.servers else { return };
        let (planner, fleet) = (self.planner.borrow(), &mut self.state.borrow_mut().fleet);
        let (stated, is_local) = (servers.needs.resources.memory, self.stored.job.is_local());

        // Servers with `memory` are placed only where their node has that much.
        let (mut nodes, mut machines) = (BTreeMap::new(), BTreeMap::new());
        for (&id, server) in view.servers.iter().filter(|_| stated == 0) {
            nodes.entry(server.node).or_insert_with(Vec::new).push(id);
            // A cluster's node may be of unknown size, or one of several on a machine.
            if let Some(host) = fleet.report(id).and_then(|it| it.host.as_ref()) {
                let machine = (host.machine.clone(), host.machine_bytes);
                machines.entry(machine).or_insert_with(Vec::new).push((id, server.node));
            }
        }
        let (all, by_node) = planner.neighbours();
        let pool = |size, node, servers| {
            let bytes = by_node.get(&node).cloned().unwrap_or_default().leave(size);
            Pool { bytes, servers }
        };
        // These servers request no memory, so other containers can request all of a node's.
        let least = |servers: &[ServerId]| {
            let hosts = servers.iter().filter_map(|&id| fleet.report(id)?.host.as_ref());
            hosts.map(|it| it.machine_bytes / LEAST_SHARE).max().filter(|_| !is_local).unwrap_or(0)
        };
        let of_node = |(node, servers): (usize, Vec<ServerId>)| {
            Some(pool(planner.node_memory(node)?.max(least(&servers)), node, servers))
        };
        let mut pools = Vec::from_iter(nodes.into_iter().filter_map(of_node));
        if !is_local {
            for ((_, size), servers) in machines {
                let (servers, nodes): (Vec<ServerId>, Vec<usize>) = servers.into_iter().unzip();
                pools.push(pool(size, nodes[0], servers));
            }
        } else if stated == 0 || planner.stated_memory() > *LOCAL_BYTES {
            // Named nodes can claim more memory than exists, as can the default node in a cgroup.
            let servers = view.servers.keys().copied().collect();
            pools.push(Pool { bytes: all.leave(*LOCAL_BYTES), servers });
        }
        fleet.pools = pools;
    }
}
