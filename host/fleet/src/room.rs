//! Whether a server has the memory for more shards, beside the pushes that it must go on taking.

use std::collections::BTreeMap;

use sateen_model::{Holders, ServerId, ShardId};

use crate::reports::Reports;
use crate::target::Target;

/// Shards fill a server to this part of its limit at most.
const FILL: f64 = 0.9;
/// Two copies of a shard need not take just the same memory.
const TOLERANCE: f64 = 1.02;

pub(crate) struct Room<'a> {
    reports: &'a Reports,
    /// By shard.
    sizes: Vec<u64>,
    /// For each server that lacks some of its share: the bytes of that share.
    shares: BTreeMap<ServerId, u64>,
    /// What the fullest of the others has. A server that replaces it must be allowed as much.
    precedent: u64,
}

impl<'a> Room<'a> {
    pub(crate) fn new(all: &[Holders], target: &Target, reports: &'a Reports) -> Self {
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
        let precedent = others.filter_map(|&it| reports.of(it)).map(|it| it.memory_used).max();
        Self { reports, sizes, precedent: precedent.unwrap_or(0), shares }
    }

    /// A shard that `is_short` of copies is worth one even where the server's whole share is too much.
    pub(crate) fn takes(&self, server: ServerId, shard: usize, is_short: bool) -> bool {
        self.reports.of(server).is_none_or(|report| {
            let limit = report.memory_limit as f64;
            let ceiling = (self.precedent as f64 * TOLERANCE).clamp(limit * FILL, limit);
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
        Room::new(&all, &vec![vec![taker]; 3], &reports).takes(taker, 0, is_short)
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
