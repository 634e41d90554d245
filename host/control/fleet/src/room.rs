//! Whether a server has the memory for more shards, beside the pushes that it must go on taking.

use std::collections::{BTreeMap, BTreeSet};

use sateen_model::{Holders, ServerId, ShardId};

use crate::limits::{self, HEADROOM, Pool};
use crate::reports::Reports;
use crate::target::Target;

/// The largest fraction of a server's memory limit that shards may fill.
const FILL: f64 = 0.9;
/// The margin on `fullest_peer_bytes`, since two copies of a shard can differ a little in size.
const TOLERANCE: f64 = 1.02;

pub(crate) struct Headroom<'a> {
    reports: &'a Reports,
    /// The size of each shard, in bytes.
    sizes: Vec<u64>,
    /// For each server that lacks some of its target shards: the bytes of all its target shards.
    shares: BTreeMap<ServerId, u64>,
    /// The memory use of the fullest server not in `shares`. Its replacement may use as much.
    fullest_peer_bytes: u64,
    pools: &'a [Pool],
    /// By pool, the bytes left for an extra copy: `spare` beside the target's shards, and `free`
    /// beside all that its servers use or are being sent.
    spare: Vec<u64>,
    free: Vec<u64>,
    /// For each server, the indexes of the pools that it is in.
    memberships: BTreeMap<ServerId, Vec<usize>>,
    /// The memory limit of each pooled server once the shards have moved.
    limits: BTreeMap<ServerId, u64>,
}

impl<'a> Headroom<'a> {
    pub(crate) fn new(
        all: &[Holders],
        target: &Target,
        reports: &'a Reports,
        pools: &'a [Pool],
    ) -> Self {
        let size = |(it, shard): (&Holders, u32)| {
            reports.of(it.owner()).and_then(|it| it.sizes.get(&ShardId(shard))).map_or(0, |it| *it)
        };
        let sizes = Vec::from_iter(all.iter().zip(0..).map(size));
        let mut shares = BTreeMap::new();
        for (holders, wanted) in all.iter().zip(target) {
            shares
                .extend(wanted.iter().filter(|it| !holders.copies.contains(it)).map(|&it| (it, 0)));
        }
        for (wanted, &size) in target.iter().zip(&sizes) {
            for &server in wanted {
                shares
                    .entry(server)
                    .and_modify(|share: &mut u64| *share = share.saturating_add(size));
            }
        }
        let others = all.iter().flat_map(|it| &it.copies).filter(|it| !shares.contains_key(it));
        let fullest_peer_bytes =
            others.filter_map(|&it| reports.of(it)).map(|it| it.memory_used).max();
        let staying = BTreeSet::from_iter(target.iter().flatten().copied());
        let limits = limits::eventual(pools, reports, &staying);
        let mut memberships = BTreeMap::<_, Vec<_>>::new();
        for (place, pool) in pools.iter().enumerate() {
            pool.servers.iter().for_each(|&it| memberships.entry(it).or_default().push(place));
        }
        let left_beside = |taken: &mut dyn Iterator<Item = (ServerId, u64)>| {
            let mut left = Vec::from_iter(pools.iter().map(Pool::usable_briefly));
            for (server, bytes) in taken {
                for &pool in memberships.get(&server).into_iter().flatten() {
                    left[pool] = left[pool].saturating_sub(bytes);
                }
            }
            left
        };
        let wanted = target.iter().zip(&sizes);
        let spare =
            left_beside(&mut wanted.flat_map(|(to, &size)| to.iter().map(move |&it| (it, size))));
        let sent =
            all.iter().zip(&sizes).filter_map(|(it, &size)| Some((it.learner?.server, size)));
        let free =
            left_beside(&mut memberships.keys().map(|&it| (it, reports.used(it))).chain(sent));
        let fullest_peer_bytes = fullest_peer_bytes.unwrap_or(0);
        Self { reports, sizes, fullest_peer_bytes, shares, pools, spare, free, memberships, limits }
    }

    /// Whether some pool would be short of memory if the old copies stayed until all had moved.
    pub(crate) fn is_tight(&self) -> bool {
        let peak =
            |it: &ServerId| self.reports.used(*it).max(self.shares.get(it).map_or(0, |it| *it));
        self.pools.iter().any(|pool| {
            pool.servers.iter().map(peak).sum::<u64>() as f64 * HEADROOM > pool.usable() as f64
        })
    }

    /// Reserves memory for a copy of `shard` in the pools of `server`. False if old copies must be
    /// dropped first.
    pub(crate) fn borrow(&mut self, server: ServerId, shard: usize) -> bool {
        let (pools, size) =
            (self.memberships.get(&server).into_iter().flatten(), self.sizes[shard]);
        let fits = pools.clone().all(|&pool| size <= self.free[pool]);
        pools.filter(|_| fits).for_each(|&pool| self.free[pool] -= size);
        fits
    }

    /// Whether `server` has room for `shard` and, unless that `is_short` of copies, all its share.
    pub(crate) fn takes(&self, server: ServerId, shard: usize, is_short: bool) -> bool {
        // A moving shard takes memory twice, as the old copy and the new one.
        let mut pools = self.memberships.get(&server).into_iter().flatten();
        if !is_short && pools.any(|&pool| self.sizes[shard] > self.spare[pool]) {
            return false;
        }
        self.reports.of(server).is_none_or(|report| {
            let limit = *self.limits.get(&server).unwrap_or(&report.memory_limit) as f64;
            let ceiling = (self.fullest_peer_bytes as f64 * TOLERANCE).clamp(limit * FILL, limit);
            let share = self.shares.get(&server).filter(|_| !is_short).map_or(0, |share| *share);
            report.memory_used.saturating_add(self.sizes[shard]).max(share) as f64 <= ceiling
        })
    }
}

#[cfg(test)]
mod tests {
    use sateen_model::{Epoch, Report};

    use super::*;

    /// Whether server 1 takes the first shard of server 0, of whose two it should have both.
    fn takes(sizes: [u64; 2], own: u64, is_short: bool) -> bool {
        let (mut reports, [giver, taker]) = (Reports::default(), [0, 1].map(ServerId));
        let report = |memory_used| Report { memory_used, memory_limit: 100, ..Report::default() };
        let owned = |shard: usize, size| [(ShardId(shard as u32), size)];
        let of_giver = owned(0, sizes[0]).into_iter().chain(owned(1, sizes[1])).collect();
        reports.heard(giver, Report { sizes: of_giver, ..report(sizes.iter().sum()) });
        reports.heard(taker, Report { sizes: owned(2, own).into(), ..report(own) });
        let all = [giver, giver, taker].map(|it| Holders {
            copies: vec![it],
            term: Epoch(1),
            learner: None,
        });
        Headroom::new(&all, &vec![vec![taker]; 3], &reports, &[]).takes(taker, 0, is_short)
    }

    #[test]
    fn a_server_keeps_room_for_pushes_unless_it_replaces_a_fuller_one() {
        assert!(takes([20, 20], 50, false));
        assert!(!takes([20, 25], 50, false));
        assert!(takes([20, 25], 50, true));
        assert!(!takes([45, 0], 50, true));
        assert!(takes([48, 48], 0, false));
    }
}
