//! Answers requests to the roster, and has every shard apply each step that the roster closes.

use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;

use sateen_model::{Closing, Refusal, Reply, Request, ShardId};
use sateen_protocol::{Attempts, Link, yield_once};
use sateen_storage::Receipt;
use tokio::sync::Notify;

use crate::saves::SaveWait;
use crate::{Host, Milestone, Server};

/// Each helper's share of the shards is cut into this many items, so that all end together.
const ITEMS_A_THREAD: usize = 4;

impl<H: Host> Server<H> {
    /// Runs `probe` on the roster, and wakes those whom its changes concern.
    fn probing<T>(&self, probe: impl FnOnce() -> T) -> T {
        let before = self.store().changes();
        let outcome = probe();
        if self.store().changes() != before {
            self.shared.roster_changed(self.thread);
        }
        outcome
    }

    /// Calls `probe` now and on each of `notices`, and returns its answer once that is replicated.
    pub(crate) async fn on_roster<T>(
        &self,
        notices: &Notify,
        probe: impl Fn() -> Result<(Option<T>, Receipt), Refusal>,
    ) -> Result<T, Refusal> {
        loop {
            let notice = notices.notified();
            self.owning([self.store().sharding().roster()]).await?;
            match self.probing(&probe)? {
                (Some(answer), receipt) => return self.safe([receipt]).await.map(|()| answer),
                (None, _) => notice.await,
            }
        }
    }

    pub async fn ask(&self, request: &Request) -> Result<Reply, Refusal> {
        let wakes = &self.shared.wakes;
        let is_turn = matches!(request, Request::AwaitTurn(..));
        let notices = if is_turn { &wakes.changed } else { &wakes.marked };
        self.on_roster(notices, || self.store().ask(request)).await
    }

    /// Tells the roster, and returns its reply if that need not wait for anyone.
    pub(crate) async fn ask_once(&self, request: &Request) -> Option<Reply> {
        let (reply, receipt) = self.probing(|| self.store().ask(request)).ok()?;
        let reply = reply?;
        self.safe([receipt]).await.ok().map(|()| reply)
    }

    pub(crate) async fn close(&self, closing: &Closing, shards: &[ShardId]) -> Result<(), Refusal> {
        let (shared, store, mut shards) = (&*self.shared, self.store(), shards.to_vec());
        // Shards are locked together, and so always in this order.
        shards.sort_unstable();
        shards.dedup();
        self.owning(shards.iter().copied()).await?;
        shared.closing_step.fetch_max(closing.step, Relaxed);
        let (mut receipts, mut patience) = (Vec::new(), SaveWait::default());
        loop {
            let helpers = self.helpers(store.budget().lent() as usize / size_of::<f32>());
            // An amendment can drop what a save needs, even one that begins meanwhile.
            let may_wait = closing.amendment.is_some() || shared.saves.load(Relaxed) > 0;
            let here = self.here();
            let together = match helpers {
                // A shard's room beside a save is held only while that shard closes.
                _ if may_wait => 1,
                0 => self.host().shards_together(),
                _ => shards.len().div_ceil((1 + helpers) * ITEMS_A_THREAD),
            };
            let items = Vec::from_iter(shards.chunks(together.max(1)));
            let close = |shards: &&[ShardId]| {
                let room = may_wait.then(|| store.room_to_close(shards[0], closing));
                if matches!(room, Some(None)) {
                    return Ok(None);
                }
                shared.with_worker(here, |worker| store.close(shards, closing, worker)).map(Some)
            };
            let closed = self.write(&items, helpers, close).await?;
            let waiting = items.iter().zip(&closed).filter(|(_, closed)| closed.is_none());
            shards = waiting.flat_map(|(shards, _)| shards.iter().copied()).collect();
            receipts.extend(closed.into_iter().flatten().flatten());
            if shards.is_empty() {
                return self.safe(receipts).await;
            }
            patience.await_save(self).await;
        }
    }

    /// Has the shards apply each step that this thread has seen close, even if its trainers die.
    /// So a step is applied where its last end has arrived, and wakes no other thread.
    pub(crate) async fn drive_steps(self: Rc<Self>) {
        let shared = &self.shared;
        loop {
            shared.wakes.due[self.thread].notified().await;
            let _alone = shared.driving.lock().await;
            while shared.check_can_train().is_ok()
                && let Some((closing, receipt)) = self.probing(|| self.store().closing())
            {
                match self.drive(&closing, receipt).await {
                    Ok(()) | Err(Refusal::StaleMap) => {}
                    Err(refusal) => drop(shared.fail(refusal.to_string())),
                }
            }
        }
    }

    async fn drive(&self, closing: &Closing, receipt: Receipt) -> Result<(), Refusal> {
        let store = self.store();
        self.safe([receipt]).await?;
        tracing::debug!("applying step {} from {} trainers", closing.step, closing.trainers.len());
        self.host().observe(Milestone::Closing(closing));
        self.shared.closing_step.store(closing.step, Relaxed);
        let close = async |owner, shards: &[ShardId]| {
            if owner != store.id() {
                return self.router.call(owner, async |it| it.close(closing, shards).await).await;
            }
            // The calls to the other owners leave before this thread is busy.
            if shards.len() < store.sharding().count() {
                yield_once().await;
            }
            Ok(self.close(closing, shards).await?)
        };
        self.router.on_owners(&mut Attempts::default(), store.sharding().shards(), close).await?;
        // If the roster has moved meanwhile, its new owner does all this again.
        self.probing(|| store.applied(closing))
    }
}
