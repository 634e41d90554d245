//! Answers for the roster, has every shard apply each step, and holds steps back for a save.

use std::rc::Rc;

use sateen_model::{Closing, Part, Position, Refusal, Reply, Request, ShardId};
use sateen_storage::{HoldId, Receipt, Worker};

use super::Server;
use crate::runtime::{MS, fail, random, sleep};
use crate::waiting::Notify;

/// Stands for the connection with which a real hold or freeze ends.
const LEASE: u64 = 200 * MS;

impl Server {
    pub(super) fn roster_changed(&self) {
        let mark = self.shard_store.mark();
        if self.mark.replace(mark) != mark {
            self.wakes.marked.notify();
        }
        self.wakes.changed.notify();
        self.wakes.written.notify();
    }

    async fn on_roster<T>(
        &self,
        wakes: &Notify,
        probe: impl Fn() -> Result<(Option<T>, Receipt), Refusal>,
    ) -> Result<T, Refusal> {
        loop {
            self.serving(&[self.shard_store.sharding().roster()]).await?;
            let before = self.shard_store.changes();
            let (answer, receipt) = probe()?;
            if self.shard_store.changes() != before {
                self.roster_changed();
            }
            match answer {
                Some(answer) => return self.safe([receipt]).await.map(|()| answer),
                None => wakes.notified().await,
            }
        }
    }

    pub(crate) async fn ask(&self, request: &Request) -> Result<Reply, Refusal> {
        let is_turn = matches!(request, Request::AwaitTurn(..));
        let wakes = if is_turn { &self.wakes.changed } else { &self.wakes.marked };
        self.on_roster(wakes, || self.shard_store.ask(request)).await
    }

    async fn close(&self, closing: &Closing, shards: &[ShardId]) -> Result<(), Refusal> {
        self.serving(shards).await?;
        let close = |&shard, worker: &mut Worker| self.shard_store.close(shard, closing, worker);
        self.safe(self.write(shards, close).await?).await
    }

    pub(super) async fn drive_steps(self: Rc<Self>) {
        let shard_store = &self.shard_store;
        loop {
            let before = shard_store.changes();
            let Some((closing, receipt)) = shard_store.closing() else {
                self.wakes.changed.notified().await;
                continue;
            };
            if shard_store.changes() != before {
                self.roster_changed();
            }
            if self.safe([receipt]).await.is_err() {
                continue;
            }
            self.world.history.borrow_mut().closed(&self.world.job, &closing);
            let closing = Rc::new(closing);
            let close = async |owner, shards: Vec<ShardId>| {
                let closing = closing.clone();
                let close = async move |server: &Rc<Self>| server.close(&closing, &shards).await;
                match owner == shard_store.id() {
                    true => Ok(close(&self).await?),
                    false => self.router.call(owner, close).await,
                }
            };
            if let Err(why) = self.router.on_owners(shard_store.sharding().shards(), close).await {
                return fail(format!("step {} cannot be applied: {why}", closing.step));
            }
            if shard_store.applied(&closing).is_ok() {
                self.roster_changed();
            }
        }
    }

    /// Returns where the job stands, once it has come to the hold.
    pub(crate) async fn hold(self: &Rc<Self>, master: u64) -> Result<Position, Refusal> {
        self.check_master(master)?;
        self.serving(&[self.shard_store.sharding().roster()]).await?;
        let (server, hold) = (self.clone(), HoldId(random(0..u64::MAX)));
        self.shard_store.hold(hold, 0)?;
        self.roster_changed();
        self.process.spawn(async move {
            sleep(random(0..LEASE)).await;
            server.shard_store.release(Some(hold));
            server.roster_changed();
        });
        self.on_roster(&self.wakes.marked, || self.shard_store.reached(hold)).await
    }

    /// Returns the sum in each shard's shared row as it was frozen, if the table is declared.
    pub(crate) async fn freeze(
        self: &Rc<Self>,
        step: u64,
        shards: &[ShardId],
    ) -> Result<Vec<(ShardId, f32)>, Refusal> {
        self.serving(shards).await?;
        let (server, save, own) = (self.clone(), random(0..u64::MAX), shards.to_vec());
        self.process.spawn(async move {
            sleep(LEASE).await;
            own.into_iter().for_each(|shard| server.shard_store.thaw(shard, save));
        });
        let freeze = |&shard, _: &mut Worker| {
            let (job, receipt) =
                (&self.world.job, self.shard_store.freeze(shard, save, step, None)?);
            let part = Part { shard, keys: vec![job.shared_row(shard)], ..Part::default() };
            let row = self.shard_store.schema(job.table.id());
            let row = row.and_then(|schema| self.shard_store.pull(&schema, &part, 0));
            Ok((receipt, (shard, row.map_or(0.0, |row| row[0]))))
        };
        let (receipts, sums): (Vec<_>, _) = self.each(shards, freeze).await?.into_iter().unzip();
        self.safe(receipts).await.map(|()| sums)
    }
}
