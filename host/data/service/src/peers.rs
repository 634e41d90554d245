//! Installs each new shard map, and carries the logs to the other holders.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::{AbortHandle, FutureExt, abortable};
use sateen_model::{Append, Appended, Refusal, ServerId, ShardMap};
use sateen_protocol::{Attempts, CallError, Link};

use crate::{Host, Server};

/// A peer is asked for its free memory this often, even with nothing to send. Otherwise an owner
/// that refuses pushes for a full backup would never hear that the backup has room again.
const ASK_EVERY: Duration = Duration::from_millis(500);

impl<H: Host> Server<H> {
    pub(crate) async fn follow_maps(self: Rc<Self>) {
        loop {
            let (map, shared) =
                (self.router.later_than(self.store().epoch()).await, self.shared.clone());
            if !map.addresses().contains_key(&self.store().id()) && !self.store().peers().is_empty()
            {
                tracing::info!("holds no shard from epoch {} on", map.epoch());
            }
            self.host().aside(move || shared.store.install(&map)).await;
            self.shared.roles_changed();
        }
    }

    /// Waits until `map` or a later one is installed, and returns this server's map if it is later.
    pub(crate) async fn exchange(&self, map: ShardMap) -> Result<Option<Arc<ShardMap>>, Refusal> {
        if map.sharding() != self.store().sharding() {
            return Err(Refusal::Invalid("the shard map has another number of shards".into()));
        }
        let epoch = map.epoch();
        self.router.offer(map);
        self.until(&self.shared.wakes.roles, || Ok(self.store().epoch() >= epoch)).await?;
        Ok(self.router.map().ok().filter(|own| own.epoch() > epoch))
    }

    /// Copies shards to their learners, as fast as the learners take them in.
    pub(crate) async fn copy_to_learners(self: Rc<Self>) {
        let wakes = &self.shared.wakes;
        loop {
            let (acknowledged, due) =
                (wakes.any_acknowledged.notified(), self.store().due_learner_copies());
            if due.is_empty() {
                acknowledged.await;
            }
            for shard in due {
                let shared = self.shared.clone();
                self.host().aside(move || shared.store.copy_to_learner(shard)).await;
                wakes.written.notify_waiters();
            }
        }
    }

    /// Keeps a sender for each of this thread's share of the peers.
    pub(crate) async fn follow_peers(self: Rc<Self>) {
        let (mut senders, threads) =
            (BTreeMap::<ServerId, AbortHandle>::new(), self.shared.workers.len());
        loop {
            let (roles, mut peers) = (self.shared.wakes.roles.notified(), self.store().peers());
            peers.retain(|peer| peer.0 as usize % threads == self.thread);
            senders.extract_if(.., |peer, _| !peers.contains(peer)).for_each(|(_, it)| it.abort());
            for peer in peers {
                senders.entry(peer).or_insert_with(|| {
                    let (sender, handle) = abortable(self.clone().send_to(peer));
                    self.host().spawn(sender.map(drop));
                    handle
                });
            }
            roles.await;
        }
    }

    /// Sends logs to `peer`, one message at a time, so that all writes meanwhile share the next.
    async fn send_to(self: Rc<Self>, peer: ServerId) {
        let (store, wakes, host) = (self.store(), &self.shared.wakes, self.host());
        let (mut attempts, mut sent) = (Attempts::default(), host.now());
        while let Ok(map) = self.router.map() {
            let (written, appends) = (wakes.written.notified(), store.outgoing(peer));
            if appends.is_empty() && host.now() < sent + ASK_EVERY {
                host.within(ASK_EVERY, written).await;
                continue;
            }
            sent = host.now();
            let send = async |link: &H::Link| {
                self.acknowledged(peer, &appends, link.append(store.id(), peer, &appends).await?)
            };
            match self.router.call(peer, send).await {
                Ok(()) => attempts = Attempts::default(),
                Err(error) => {
                    tracing::debug!("cannot send to server {peer}: {error}");
                    let later = self.router.recover(&map, &mut attempts).await.unwrap_or(map);
                    let _ = self.until(&wakes.roles, || Ok(store.epoch() >= later.epoch())).await;
                }
            }
        }
    }

    /// Records a peer's answer, and wakes those who wait for these shards.
    fn acknowledged(
        &self,
        peer: ServerId,
        appends: &[Append],
        Appended { extents, room }: Appended,
    ) -> Result<(), CallError> {
        let (store, shared) = (self.store(), &self.shared);
        store.heard_of_room(peer, room);
        let (caught_up, mut count) = (store.caught_up(), 0);
        for (append, extent) in
            appends.iter().zip(extents).filter_map(|(it, extent)| Some((it, extent?)))
        {
            store.acknowledged(peer, append, extent);
            shared.acknowledged(append.shard).notify_waiters();
            count += 1;
        }
        if store.has_learners() {
            shared.wakes.any_acknowledged.notify_waiters();
        }
        if store.caught_up() != caught_up {
            shared.tell_news();
        }
        if count < appends.len() { Err(Refusal::StaleMap.into()) } else { Ok(()) }
    }

    /// Replays the appends that the server `from` has sent to the server `to`.
    pub async fn append(
        &self,
        [from, to]: [ServerId; 2],
        appends: &[Append<&[u8]>],
    ) -> Result<Appended, Refusal> {
        let (shared, store) = (&*self.shared, self.store());
        if to != store.id() {
            return Err(Refusal::StaleMap);
        }
        shared.check_health()?;
        let receive = |append: &Append<&[u8]>| match store.receive(from, append) {
            Ok(extent) => Ok(Some(extent)),
            Err(Refusal::StaleMap) => Ok(None),
            Err(why) => Err(shared
                .fail(format!("a copy of shard {} cannot follow its owner: {why}", append.shard))),
        };
        let values = appends.iter().map(|append| append.bytes.len() / size_of::<f32>()).sum();
        let extents = self.host().each(appends, self.helpers(values), receive).await;
        // An owner receives appends only while it takes over.
        if appends.iter().any(|append| store.is_serving(append.shard).is_ok()) {
            shared.roles_changed();
        }
        self.host().measure_memory();
        let extents = extents.into_iter().collect::<Result<_, _>>()?;
        Ok(Appended { extents, room: store.budget().room() })
    }
}
