//! Installs each new shard map, and carries the logs to the other holders.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use sateen_model::{Append, Appended, Extent, Refusal, ServerId, ShardMap};
use sateen_storage::ApplyError;
use sateen_wire::{Attempts, CallError, ServerStub};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::timeout;

use crate::pool::Shared;
use crate::state::State;

/// A peer is asked for its free memory this often, even with nothing to send. Otherwise an owner
/// that refuses pushes for a full backup would never hear that the backup has room again.
const ASK_EVERY: Duration = Duration::from_millis(500);

impl State {
    pub(crate) async fn follow_maps(self: &Rc<Self>) -> Result<(), Refusal> {
        let mut senders = BTreeMap::<ServerId, JoinHandle<()>>::new();
        loop {
            let map = self.router.later_than(self.shard_store().epoch()).await;
            let id = self.shard_store().id();
            if !map.addresses().contains_key(&id) && !senders.is_empty() {
                tracing::info!("holds no shard from epoch {} on", map.epoch());
            }
            self.pool
                .run(move |shared| {
                    shared.shard_store.install(&map);
                    Ok(())
                })
                .await?;
            let peers = self.shard_store().peers();
            senders
                .extract_if(.., |peer, _| !peers.contains(peer))
                .for_each(|(_, task)| task.abort());
            for peer in peers {
                senders.entry(peer).or_insert_with(|| spawn_local(self.clone().send_to(peer)));
            }
            self.roles_changed();
        }
    }

    /// Waits until `map` or a later one is installed, and returns this server's map if it is later.
    pub(crate) async fn exchange(&self, map: ShardMap) -> Result<Option<Arc<ShardMap>>, Refusal> {
        if map.sharding() != self.shard_store().sharding() {
            return Err(Refusal::Invalid("the shard map has another number of shards".into()));
        }
        let epoch = map.epoch();
        self.router.offer(map);
        self.until(|| Ok(self.shard_store().epoch() >= epoch)).await?;
        Ok(self.router.map().ok().filter(|own| own.epoch() > epoch))
    }

    /// Copies shards to their learners, as fast as the learners take them in.
    pub(crate) async fn copy_to_learner(&self) -> Result<(), Refusal> {
        loop {
            let acknowledged = self.acknowledged.notified();
            for shard in self.shard_store().due_learner_copies() {
                self.pool
                    .write(move |shared| {
                        shared.shard_store.copy_to_learner(shard);
                        Ok(())
                    })
                    .await?;
            }
            if self.shard_store().due_learner_copies().is_empty() {
                acknowledged.await;
            }
        }
    }

    /// Sends logs to `peer`, one message at a time, so that all writes meanwhile share the next.
    async fn send_to(self: Rc<Self>, peer: ServerId) {
        let (shard_store, shared, mut attempts) =
            (self.shard_store(), &self.pool.shared, Attempts::default());
        let mut sent = Instant::now();
        while let Ok(map) = self.router.map() {
            let (written, appends) = (shared.written.notified(), shard_store.outgoing(peer));
            if appends.is_empty() && sent.elapsed() < ASK_EVERY {
                let _ = timeout(ASK_EVERY, written).await;
                continue;
            }
            sent = Instant::now();
            let send = async |server: &ServerStub| {
                let Appended { extents, room } =
                    server.append([shard_store.id(), peer], &appends).await?;
                shard_store.heard_of_room(peer, room);
                let caught_up = shard_store.caught_up();
                let answered =
                    appends.iter().zip(extents).filter_map(|(it, extent)| Some((it, extent?)));
                let count =
                    answered.map(|(it, extent)| shard_store.acknowledged(peer, it, extent)).count();
                self.acknowledged.notify_waiters();
                if shard_store.caught_up() != caught_up {
                    shared.news.notify_waiters();
                }
                if count < appends.len() { Err(CallError::from(Refusal::StaleMap)) } else { Ok(()) }
            };
            match self.router.call(peer, send).await {
                Ok(()) => attempts = Attempts::default(),
                Err(error) => {
                    tracing::debug!("cannot send to server {peer}: {error}");
                    let later = self.router.recover(&map, &mut attempts).await.unwrap_or(map);
                    let _ = self.until(|| Ok(shard_store.epoch() >= later.epoch())).await;
                }
            }
        }
    }

    /// Replays `appends`. Spawn it as a task, so that waiters wake even if the sender disconnects.
    pub(crate) async fn receive(
        self: Rc<Self>,
        from: ServerId,
        appends: Vec<Append>,
    ) -> Result<Vec<Option<Extent>>, Refusal> {
        let receive = move |shared: &Shared| {
            let extents =
                shared.each(&appends, |append, _| match shared.shard_store.receive(from, append) {
                    Ok(extent) => Ok(Some(extent)),
                    Err(Refusal::StaleMap) => Ok(None),
                    Err(why) => Err(ApplyError::Fault(format!(
                        "a copy of shard {} cannot follow its owner: {why}",
                        append.shard
                    ))),
                });
            // An owner receives appends only while it takes over.
            Ok((extents?, appends.iter().any(|it| shared.shard_store.is_serving(it.shard).is_ok())))
        };
        let (extents, has_taken_over) = self.pool.run(receive).await?;
        if has_taken_over {
            self.roles_changed();
        }
        Ok(extents)
    }
}
