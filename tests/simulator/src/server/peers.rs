//! Installs each new shard map, and carries the logs to the other holders.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use sateen_model::{Append, Extent, Refusal, ServerId, ShardMap};
use sateen_storage::{ApplyError, Worker};

use super::Server;
use crate::network::{call, long_time};
use crate::runtime::{one_in, random, sleep, trace};
use crate::waiting::{Notify, unless};

impl Server {
    pub(super) async fn follow_maps(self: Rc<Self>) {
        let mut senders = BTreeMap::<ServerId, Rc<Notify>>::new();
        loop {
            let map = self.router.later_than(self.shard_store.epoch()).await;
            // It waits for each shard's lock, and so for any optimizer.
            sleep(if one_in(self.world.job.lag_odds) { long_time() } else { random(1..200) }).await;
            trace!("server {} installs map {}", self.shard_store.id(), map.epoch());
            self.shard_store.install(&map);
            let peers = self.shard_store.peers();
            senders.extract_if(.., |peer, _| !peers.contains(peer)).for_each(|(_, it)| it.notify());
            for peer in peers {
                senders.entry(peer).or_insert_with(|| {
                    let (server, abort) = (self.clone(), Rc::<Notify>::default());
                    let own = abort.clone();
                    self.process.spawn(async move {
                        unless(own.notified(), server.send_to(peer)).await;
                    });
                    abort
                });
            }
            self.roles_changed();
        }
    }

    /// Returns its own map, once that is `map` or a later one.
    pub(crate) async fn exchange(&self, map: &Arc<ShardMap>) -> Result<Arc<ShardMap>, Refusal> {
        self.router.offer(map);
        self.until(|| Ok(self.shard_store.epoch() >= map.epoch())).await?;
        self.router.map()
    }

    pub(super) async fn copy_to_learner(self: Rc<Self>) {
        loop {
            let acknowledged = self.wakes.acknowledged.notified();
            for shard in self.shard_store.due_learner_copies() {
                sleep(random(1..200)).await;
                self.shard_store.copy_to_learner(shard);
                self.wakes.written.notify();
            }
            if self.shard_store.due_learner_copies().is_empty() {
                acknowledged.await;
            }
        }
    }

    async fn send_to(&self, peer: ServerId) {
        let (shard_store, own, mut pause) = (&self.shard_store, self.shard_store.id(), 0);
        while let Ok(map) = self.router.map() {
            let mut appends = shard_store.outgoing(peer);
            if appends.is_empty() {
                self.wakes.written.notified().await;
                continue;
            }
            for append in appends.iter_mut().filter(|_| self.world.job.is_choppy && one_in(3)) {
                append.bytes.truncate(1 + random(0..append.bytes.len() as u64 + 1) as usize);
            }
            let appends = Rc::new(appends);
            let sent = appends.clone();
            let receive = async move |server: &Rc<Self>| server.receive(own, &sent).await;
            let send = async || {
                let extents = call(&self.world, &self.process, peer, receive).await?;
                let caught_up = shard_store.caught_up();
                for (append, extent) in appends.iter().zip(&extents) {
                    extent.inspect(|&extent| shard_store.acknowledged(peer, append, extent));
                }
                self.wakes.acknowledged.notify();
                if shard_store.caught_up() != caught_up {
                    self.wakes.news.notify();
                }
                if extents.contains(&None) { Err(Refusal::StaleMap.into()) } else { Ok(()) }
            };
            if self.router.attempt(peer, send).await.is_ok() {
                pause = 0;
            } else {
                let later = self.router.recover(map, &mut pause).await;
                let _ = self.until(|| Ok(shard_store.epoch() >= later.epoch())).await;
            }
        }
    }

    async fn receive(
        &self,
        from: ServerId,
        all: &[Append],
    ) -> Result<Vec<Option<Extent>>, Refusal> {
        let receive = |append: &Append, _: &mut Worker| match self.shard_store.receive(from, append)
        {
            Ok(extent) => Ok(Some(extent)),
            Err(Refusal::StaleMap) => Ok(None),
            Err(why) => Err(ApplyError::Fault(format!(
                "its copy of shard {} cannot follow its owner: {why}",
                append.shard
            ))),
        };
        let extents = self.each(all, receive).await?;
        if all.iter().any(|append| self.shard_store.is_serving(append.shard).is_ok()) {
            self.roles_changed();
        }
        Ok(extents)
    }
}
