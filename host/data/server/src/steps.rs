//! Answers requests to the roster, and has every shard apply each step that the roster closes.

use std::sync::Arc;

use sateen_model::{Closing, Refusal, Reply, Request, ShardId};
use sateen_storage::Receipt;
use sateen_wire::Attempts;
use tokio::sync::Notify;

use crate::save::SaveWait;
use crate::state::State;

impl State {
    /// Calls `probe` now and on each of `wakes`, and returns its answer once that is replicated.
    pub(crate) async fn on_roster<T>(
        &self,
        wakes: &Notify,
        probe: impl Fn() -> Result<(Option<T>, Receipt), Refusal>,
    ) -> Result<T, Refusal> {
        loop {
            self.serving([self.shard_store().sharding().roster()]).await?;
            let before = self.shard_store().changes();
            let (answer, receipt) = probe()?;
            if self.shard_store().changes() != before {
                self.roster_changed();
            }
            match answer {
                Some(answer) => return self.safe([receipt]).await.map(|()| answer),
                None => wakes.notified().await,
            }
        }
    }

    pub(crate) async fn ask(&self, request: &Request) -> Result<Reply, Refusal> {
        let wakes =
            if matches!(request, Request::AwaitTurn(..)) { &self.changed } else { &self.marked };
        self.on_roster(wakes, || self.shard_store().ask(request)).await
    }

    pub(crate) async fn close(
        &self,
        closing: Arc<Closing>,
        mut shards: Vec<ShardId>,
    ) -> Result<(), Refusal> {
        self.serving(shards.iter().copied()).await?;
        self.closing_step.update(|step| step.max(closing.step));
        let (mut receipts, mut patience) = (Vec::<Receipt>::new(), SaveWait::default());
        loop {
            let (closing, due) = (closing.clone(), shards.clone());
            let closed = self.pool.write(move |shared| {
                shared.each(due, |shard, worker| {
                    match shared.shard_store.room_to_close(shard, &closing) {
                        Some(_room) => shared.shard_store.close(shard, &closing, worker).map(Some),
                        None => Ok(None),
                    }
                })
            });
            let closed = closed.await?;
            let mut outcomes = closed.iter();
            shards.retain(|_| outcomes.next().is_some_and(Option::is_none));
            receipts.extend(closed.into_iter().flatten());
            if shards.is_empty() {
                return self.safe(receipts).await;
            }
            patience.await_save(self).await?;
        }
    }

    /// Has the shards apply each closed step, even if its trainers die. Returns only on a failure.
    pub(crate) async fn drive_steps(&self) -> Refusal {
        let shard_store = self.shard_store();
        loop {
            let before = shard_store.changes();
            let Some((closing, receipt)) = shard_store.closing() else {
                self.changed.notified().await;
                continue;
            };
            if shard_store.changes() != before {
                self.roster_changed();
            }
            match self.safe([receipt]).await {
                Ok(()) => {}
                Err(Refusal::StaleMap) => continue,
                Err(refusal) => return refusal,
            }
            tracing::debug!(
                "applying step {} from {} trainers",
                closing.step,
                closing.trainers.len()
            );
            self.closing_step.set(closing.step);
            let closing = Arc::new(closing);
            let close = async |owner, shards: &[ShardId]| match owner == shard_store.id() {
                true => Ok(self.close(closing.clone(), shards.to_vec()).await?),
                false => self.router.call(owner, async |it| it.close(&closing, shards).await).await,
            };
            let (shards, attempts) = (shard_store.sharding().shards(), &mut Attempts::default());
            if let Err(refusal) = self.router.on_owners(attempts, shards, close).await {
                return refusal;
            }
            // If the roster has moved meanwhile, its new owner does all this again.
            if shard_store.applied(&closing).is_ok() {
                self.roster_changed();
            }
        }
    }
}
