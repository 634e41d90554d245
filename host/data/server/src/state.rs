//! What the tasks of the RPC thread share, and how they wait for each other.

use std::cell::{Cell, RefCell};

use sateen_credentials::Credentials;
use sateen_model::{Refusal, ShardId};
use sateen_storage::{Receipt, ShardStore, Worker};
use sateen_wire::Router;
use tokio::sync::Notify;

use crate::bulk::Shortage;
use crate::memory::Memory;
use crate::pool::Pool;

/// The RPC thread's state. Its waits have no timeout, since each caller has its own.
pub(crate) struct State {
    pub(crate) pool: Pool,
    pub(crate) router: Router,
    /// Notified when a map is installed, or a peer has answered an append.
    pub(crate) acknowledged: Notify,
    /// Notified on any change to the roster.
    pub(crate) changed: Notify,
    /// Notified when the roster's [mark](ShardStore::mark), last seen as `mark`, changes. If all
    /// requests woke the trainers, a step's cost would be quadratic in their number.
    pub(crate) marked: Notify,
    mark: Cell<(u64, u64)>,
    /// The RPC thread's own worker, which has no optimizer.
    pub(crate) worker: RefCell<Worker>,
    pub(crate) shortage: RefCell<Shortage>,
    /// The latest sync step that this server has begun to apply, or has had others apply.
    pub(crate) closing_step: Cell<u64>,
    pub(crate) memory: Memory,
    /// The number of saves that have frozen shards here.
    pub(crate) saves: Cell<usize>,
    /// The last number given to a hold, a save or a shortage.
    number: Cell<u64>,
}

impl State {
    pub(crate) fn new(pool: Pool, credentials: Credentials, memory: Memory) -> Self {
        let (acknowledged, changed, marked, mark, worker, shortage, number) = Default::default();
        let router = Router::new(credentials, Refusal::StaleMap);
        let (closing_step, saves) = (Cell::new(0), Cell::new(0));
        Self {
            pool,
            router,
            acknowledged,
            changed,
            marked,
            mark,
            worker,
            shortage,
            closing_step,
            memory,
            saves,
            number,
        }
    }

    pub(crate) fn shard_store(&self) -> &ShardStore {
        &self.pool.shared.shard_store
    }

    pub(crate) fn next_number(&self) -> u64 {
        self.number.update(|number| number + 1);
        self.number.get()
    }

    /// Wakes the tasks that a change to the roster concerns.
    pub(crate) fn roster_changed(&self) {
        let mark = self.shard_store().mark();
        if self.mark.replace(mark) != mark {
            self.marked.notify_waiters();
        }
        self.changed.notify_waiters();
        self.pool.shared.written.notify_waiters();
    }

    /// Wakes everyone, since any shard may have come or gone.
    pub(crate) fn roles_changed(&self) {
        let shared = &self.pool.shared;
        let all = [&self.acknowledged, &self.changed, &self.marked, &shared.written, &shared.news];
        all.into_iter().for_each(Notify::notify_waiters);
    }

    /// Waits until `holds` returns true, and checks again after each acknowledgement.
    pub(crate) async fn until(
        &self,
        holds: impl Fn() -> Result<bool, Refusal>,
    ) -> Result<(), Refusal> {
        loop {
            let acknowledged = self.acknowledged.notified();
            self.pool.shared.check_health()?;
            if holds()? {
                return Ok(());
            }
            acknowledged.await;
        }
    }

    /// Waits for any of `shards` that this server is just taking over.
    pub(crate) async fn serving(
        &self,
        shards: impl IntoIterator<Item = ShardId>,
    ) -> Result<(), Refusal> {
        for shard in shards {
            self.until(|| self.shard_store().is_serving(shard)).await?;
        }
        Ok(())
    }

    /// Waits until every replica has the log up to each of `receipts`.
    pub(crate) async fn safe(
        &self,
        receipts: impl IntoIterator<Item = Receipt>,
    ) -> Result<(), Refusal> {
        for receipt in receipts {
            self.until(|| self.shard_store().is_safe(&receipt)).await?;
        }
        Ok(())
    }
}
