//! Follows the shard map, and exchanges logs with the other holders.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use parking_lot::Mutex;
use sateen_model::{Append, Epoch, Extent, Refusal, ServerId, ShardId, ShardMap};

use super::ShardStore;

/// The most bytes of logs in one message to a peer.
const BATCH_BYTES: usize = 2 << 20;

#[derive(Default)]
pub(super) struct Peers {
    /// The installed shard map. The lock is held while a new map is installed.
    map: Mutex<Option<Arc<ShardMap>>>,
    links: Mutex<Arc<PeerLinks>>,
    /// For each peer, the shard with which its next batch begins, so that none is starved.
    turns: Mutex<BTreeMap<ServerId, ShardId>>,
    /// The bytes by which shards can grow on each peer, as it last said.
    rooms: Mutex<BTreeMap<ServerId, u64>>,
}

/// What the installed map asks of this server.
#[derive(Default)]
struct PeerLinks {
    epoch: Epoch,
    /// By peer, the shards that one of the two owns and the other holds.
    shared: BTreeMap<ServerId, Vec<ShardId>>,
    /// This server's own shards that have a learner.
    caught_up: Vec<ShardId>,
    /// The peers that have replicas of this server's own shards.
    backups: BTreeSet<ServerId>,
    /// The number of replicas that every shard has. Some have more while they move.
    replicas: u64,
}

impl ShardStore {
    fn links(&self) -> Arc<PeerLinks> {
        self.peers.links.lock().clone()
    }

    /// The epoch of the installed map; 0 for none.
    pub fn epoch(&self) -> Epoch {
        self.links().epoch
    }

    /// Takes the roles that `map` gives and drops all other shards, unless `map` is not newer.
    pub fn install(&self, map: &Arc<ShardMap>) {
        let installed = &mut *self.peers.map.lock();
        if map.sharding() != self.sharding || map.epoch() <= self.epoch() {
            return;
        }
        let replicas = map.holders().iter().map(|it| it.copies.len() as u64).min().unwrap_or(1);
        let mut links = PeerLinks { epoch: map.epoch(), replicas, ..PeerLinks::default() };
        for (holders, shard) in map.holders().iter().zip((0..).map(ShardId)) {
            if installed.as_ref().is_none_or(|old| old.holders()[shard.0 as usize] != *holders)
                && let Ok(replica) = self.replica(shard)
            {
                replica.follow(self.id, holders);
            }
            let (owner, is_own) = (holders.owner(), holders.owner() == self.id);
            let others = holders.all().skip(1).filter(|&other| is_own || other == self.id);
            for peer in others.map(|other| if is_own { other } else { owner }) {
                links.shared.entry(peer).or_default().push(shard);
                links.backups.extend(is_own.then_some(peer));
            }
            links.caught_up.extend((is_own && holders.learner.is_some()).then_some(shard));
        }
        (*installed, *self.peers.links.lock()) = (Some(map.clone()), links.into());
        self.mind_rooms(&mut self.peers.rooms.lock());
    }

    pub(super) fn replicas(&self) -> u64 {
        self.links().replicas.max(1)
    }

    /// Records by how many bytes shards can still grow on `peer`. A backup must accept whatever its
    /// owner has, so the owner refuses pushes in its place.
    pub fn heard_of_room(&self, peer: ServerId, room: u64) {
        let rooms = &mut *self.peers.rooms.lock();
        rooms.insert(peer, room);
        self.mind_rooms(rooms);
    }

    fn mind_rooms(&self, rooms: &mut BTreeMap<ServerId, u64>) {
        let links = self.links();
        rooms.retain(|peer, _| links.backups.contains(peer));
        self.budget.set_backup_room(rooms.values().copied().min().unwrap_or(u64::MAX));
    }

    pub fn peers(&self) -> BTreeSet<ServerId> {
        self.links().shared.keys().copied().collect()
    }

    /// Whether any of this server's shards is being copied to another.
    pub fn has_learners(&self) -> bool {
        !self.links().caught_up.is_empty()
    }

    /// The shards whose learner is ready for more. Call [`Self::copy_to_learner`] for each.
    pub fn due_learner_copies(&self) -> Vec<ShardId> {
        let is_due = |id: &ShardId| self.replica(*id).is_ok_and(|it| it.log.lock().is_lesson_due());
        self.links().caught_up.iter().copied().filter(is_due).collect()
    }

    pub fn copy_to_learner(&self, shard: ShardId) {
        self.replica(shard).into_iter().for_each(|replica| replica.copy_to_learner());
    }

    /// The shards whose learner has caught up, each with the epoch of that attempt.
    pub fn caught_up(&self) -> Vec<(ShardId, Epoch)> {
        let caught_up = |&id: &ShardId| Some((id, self.replica(id).ok()?.log.lock().caught_up()?));
        self.links().caught_up.iter().filter_map(caught_up).collect()
    }

    /// The appends that `peer` lacks. They repeat until [acknowledged](Self::acknowledged).
    pub fn outgoing(&self, peer: ServerId) -> Vec<Append> {
        let (links, mut turns) = (self.links(), self.peers.turns.lock());
        turns.retain(|peer, _| links.shared.contains_key(peer));
        let Some(shards) = links.shared.get(&peer) else { return Vec::new() };
        let turn = turns.remove(&peer).unwrap_or_default();
        let (later, first) = shards.split_at(shards.partition_point(|&shard| shard < turn));
        let (mut appends, mut room) = (Vec::new(), BATCH_BYTES);
        for &shard in first.iter().chain(later) {
            if room == 0 {
                turns.insert(peer, shard);
                break;
            }
            let append = self.replica(shard).ok().and_then(|it| it.log.lock().outgoing(peer, room));
            appends.extend(append.inspect(|append| room -= append.bytes.len()));
        }
        appends
    }

    /// Any refusal but [`Refusal::StaleMap`] leaves this copy unfit to take over.
    pub fn receive(&self, from: ServerId, append: &Append<&[u8]>) -> Result<Extent, Refusal> {
        self.replica(append.shard)?.receive(from, append, &self.schemas)
    }

    /// Records the answer of `peer` to `append`.
    pub fn acknowledged(&self, peer: ServerId, append: &Append, extent: Extent) {
        if let Ok(replica) = self.replica(append.shard) {
            replica.log.lock().acknowledged(peer, append.term, extent);
        }
    }
}
