//! Which servers hold a shard.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use crate::{Epoch, ServerId, ShardId, Sharding};

/// The servers of one shard.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holders {
    /// The owner, which serves the shard, and then its backups. Each has every acknowledged change.
    pub copies: Vec<ServerId>,
    /// The epoch of the map in which the owner took over.
    pub term: Epoch,
    pub learner: Option<Learner>,
}

/// A server to which a shard is being copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Learner {
    pub server: ServerId,
    /// The epoch of the map in which the copying began, which tells one attempt from the next.
    pub since: Epoch,
}

impl Holders {
    pub fn owner(&self) -> ServerId {
        self.copies[0]
    }

    /// The owner, the backups, and then any learner.
    pub fn all(&self) -> impl Iterator<Item = ServerId> {
        self.copies.iter().copied().chain(self.learner.map(|learner| learner.server))
    }
}

/// The holders of every shard, and their addresses.
///
/// A master stores a map before it publishes it. So an epoch names one map, and any process that
/// has a later map may pass it on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct ShardMap {
    epoch: Epoch,
    #[serde(skip_serializing)]
    sharding: Sharding,
    holders: Vec<Holders>,
    addresses: BTreeMap<ServerId, String>,
}

#[derive(Deserialize)]
struct Unchecked {
    epoch: Epoch,
    holders: Vec<Holders>,
    addresses: BTreeMap<ServerId, String>,
}

impl TryFrom<Unchecked> for ShardMap {
    type Error = &'static str;

    fn try_from(Unchecked { epoch, holders, addresses }: Unchecked) -> Result<Self, &'static str> {
        Self::new(epoch, holders, addresses).ok_or("not a shard map")
    }
}

impl ShardMap {
    /// `holders` are indexed by shard, and end with the roster's. Unused addresses are left out.
    ///
    /// `None` unless every shard has an owner, and distinct holders that all have addresses.
    pub fn new(
        epoch: Epoch,
        holders: Vec<Holders>,
        mut addresses: BTreeMap<ServerId, String>,
    ) -> Option<Self> {
        let sharding = Sharding::new(holders.len().checked_sub(1)?.try_into().ok()?)?;
        let is_sound = |it: &Holders| {
            !it.copies.is_empty() && BTreeSet::from_iter(it.all()).len() == it.all().count()
        };
        let named = BTreeSet::from_iter(holders.iter().flat_map(Holders::all));
        addresses.retain(|server, _| named.contains(server));
        (holders.iter().all(is_sound) && addresses.len() == named.len()).then_some(Self {
            epoch,
            sharding,
            holders,
            addresses,
        })
    }

    pub fn epoch(&self) -> Epoch {
        self.epoch
    }

    pub fn sharding(&self) -> Sharding {
        self.sharding
    }

    /// The holders of each shard, indexed by shard, and last those of the roster.
    pub fn holders(&self) -> &[Holders] {
        &self.holders
    }

    pub fn owner(&self, shard: ShardId) -> ServerId {
        self.holders[shard.0 as usize].owner()
    }

    pub fn by_owner(
        &self,
        shards: impl IntoIterator<Item = ShardId>,
    ) -> BTreeMap<ServerId, Vec<ShardId>> {
        let mut owned = BTreeMap::<_, Vec<_>>::new();
        shards
            .into_iter()
            .for_each(|shard| owned.entry(self.owner(shard)).or_default().push(shard));
        owned
    }

    /// The addresses of exactly the servers that hold a shard or the roster.
    pub fn addresses(&self) -> &BTreeMap<ServerId, String> {
        &self.addresses
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn map(shards: usize, copies: &[u64]) -> Option<ShardMap> {
        let copies = copies.iter().copied().map(ServerId).collect();
        let holders = vec![Holders { copies, term: Epoch(1), learner: None }; shards + 1];
        ShardMap::new(Epoch(1), holders, [1, 2].map(|id| (ServerId(id), "a".into())).into())
    }

    #[test]
    fn a_map_has_shards_with_distinct_and_known_holders() {
        assert_eq!(map(1, &[2]).unwrap().addresses().len(), 1);
        assert_eq!([map(0, &[1]), map(1, &[]), map(1, &[3]), map(1, &[1, 1])], [const { None }; 4]);
    }
}
