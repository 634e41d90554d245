//! Divides the memory that servers share: that of a node, a cgroup or a machine.
//!
//! Shares are equal, except that no server gets less than it already uses, as long as the others
//! can make up the difference. So the limits never exceed the pool in sum, as servers come and go.

use std::collections::{BTreeMap, BTreeSet};

use sateen_model::ServerId;

use crate::reports::Reports;

/// While shards move, a server may use this multiple of its current memory, so training goes on.
pub(crate) const HEADROOM: f64 = 1.25;

/// A pool's overhead: bytes for messages, bytes for each process, and a share of the pool. A server
/// whose measured overhead exceeds its part of the last two counts the excess against its limit.
const MESSAGE_BYTES: u64 = 32 << 20;
const PROCESS_BYTES: u64 = 16 << 20;
const OVERHEAD_SHARE: u64 = 16;

/// Memory that several servers share, and that their processes must keep within together.
#[derive(Clone, Debug, PartialEq)]
pub struct Pool {
    pub bytes: u64,
    pub servers: Vec<ServerId>,
}

impl Pool {
    /// The bytes that are left beside the servers' overhead.
    pub(crate) fn usable(&self) -> u64 {
        let fixed = MESSAGE_BYTES + self.servers.len() as u64 * PROCESS_BYTES;
        self.bytes - (fixed + self.bytes / OVERHEAD_SHARE).min(self.bytes / 2)
    }

    /// The bytes that the servers may use while shards move, borrowing half of their overhead.
    pub(crate) fn usable_briefly(&self) -> u64 {
        self.usable().midpoint(self.bytes)
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Limits {
    bytes: BTreeMap<ServerId, u64>,
    /// Whether some server's limit is above an equal share, as it is until that one frees memory.
    pub is_uneven: bool,
}

impl Limits {
    /// A server's limit. One that is in no pool gets `u64::MAX`, so only its own limit applies.
    pub fn of(&self, server: ServerId) -> u64 {
        self.bytes.get(&server).map_or(u64::MAX, |bytes| *bytes)
    }
}

pub(crate) fn current(pools: &[Pool], reports: &Reports, is_moving: bool) -> Limits {
    if !is_moving {
        return divide(pools, reports, false, |_, server| reports.used(server));
    }
    // A server that takes shards uses a little more than it last reported, which may be nothing.
    let shard = reports.largest_shard();
    divide(pools, reports, true, |pool, server| {
        let to_begin_with = shard + pool.usable() / 4 / pool.servers.len() as u64;
        (reports.used(server) as f64 * HEADROOM) as u64 + to_begin_with
    })
}

/// The limits once only the `staying` servers are left, and all old copies have gone.
pub(crate) fn eventual(
    pools: &[Pool],
    reports: &Reports,
    staying: &BTreeSet<ServerId>,
) -> BTreeMap<ServerId, u64> {
    let mut pools = pools.to_vec();
    pools.iter_mut().for_each(|pool| pool.servers.retain(|it| staying.contains(it)));
    divide(&pools, reports, false, |_, _| 0).bytes
}

/// Divides each pool among its servers. A later pool can only lower a limit set by an earlier one.
fn divide(
    pools: &[Pool],
    reports: &Reports,
    is_moving: bool,
    need: impl Fn(&Pool, ServerId) -> u64,
) -> Limits {
    let mut limits = Limits::default();
    for pool in pools {
        let needed = pool.servers.iter().map(|&it| need(pool, it)).fold(0, u64::saturating_add);
        let usable = match is_moving {
            true => needed.clamp(pool.usable(), pool.usable_briefly()),
            false => pool.usable(),
        };
        let bounds = |&server: &ServerId| {
            let own = reports.of(server).and_then(|it| it.host.as_ref()).map(|it| it.most_bytes);
            let most = limits.of(server).min(own.unwrap_or(u64::MAX)).min(usable);
            (need(pool, server).min(most), most)
        };
        let mut bounds = Vec::from_iter(pool.servers.iter().map(bounds));
        let needed = bounds.iter().map(|&(least, _)| u128::from(least)).sum::<u128>();
        if needed > usable.into() {
            for (least, _) in &mut bounds {
                *least = (u128::from(*least) * u128::from(usable) / needed) as u64;
            }
        }
        let level = level(&bounds, usable);
        for (&server, (least, most)) in pool.servers.iter().zip(bounds) {
            limits.bytes.insert(server, level.clamp(least, most));
            limits.is_uneven |= least > level;
        }
    }
    limits
}

/// The highest equal share at which the servers, each clamped to its `bounds`, fit in `usable`.
fn level(bounds: &[(u64, u64)], usable: u64) -> u64 {
    let fits = |level: u64| {
        let shares = bounds.iter().map(|&(least, most)| u128::from(level.clamp(least, most)));
        shares.sum::<u128>() <= usable.into()
    };
    let bits = (0..u64::BITS).rev().map(|bit| 1 << bit);
    bits.fold(0, |level, bit| if fits(level | bit) { level | bit } else { level })
}

#[cfg(test)]
mod tests {
    use sateen_model::Report;

    use super::*;

    const MIB: u64 = 1 << 20;

    /// In MiB. Of a pool of 256, three servers can use 160.
    fn limits(pools: &[(u64, &[u64])], used: [u64; 3], is_moving: bool) -> [u64; 3] {
        let mut reports = Reports::default();
        for (used, id) in used.into_iter().zip(0..) {
            reports.heard(ServerId(id), Report { memory_used: used * MIB, ..Report::default() });
        }
        let pool = |&(bytes, ids): &(u64, &[u64])| Pool {
            bytes: bytes * MIB,
            servers: ids.iter().copied().map(ServerId).collect(),
        };
        let limits = current(&Vec::from_iter(pools.iter().map(pool)), &reports, is_moving);
        [0, 1, 2].map(|id| limits.of(ServerId(id)) / MIB)
    }

    #[test]
    fn servers_get_equal_shares_but_keep_what_they_have() {
        let machine: [(u64, &[u64]); 1] = [(256, &[0, 1, 2])];
        assert_eq!(limits(&machine, [0, 10, 30], false), [53, 53, 53]);
        assert_eq!(limits(&machine, [80, 10, 0], false), [80, 40, 40]);
        assert_eq!(limits(&machine, [80, 0, 0], true), [113, 23, 23]);
        assert_eq!(limits(&machine, [100, 100, 0], false), [80, 80, 0]);
    }

    #[test]
    fn what_a_small_node_cannot_use_goes_to_the_others_on_its_machine() {
        assert_eq!(limits(&[(40, &[0]), (256, &[0, 1, 2])], [0; 3], false), [20, 70, 70]);
    }
}
