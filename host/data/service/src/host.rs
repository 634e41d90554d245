//! What a server needs from the world, beyond what a client does.

use sateen_model::{Closing, Report, ShardId};
use sateen_protocol::Driver;
use sateen_storage::{Group, Push, Receipt};

/// Threads and measurements, for one thread of a server.
#[allow(async_fn_in_trait, reason = "a host stays on one thread, so no future needs to be Send")]
pub trait Host: Driver {
    /// Works on each of `items`, in this thread and up to `helpers` others. A call is never
    /// cancelled while this is under way.
    async fn each<I: Sync, T: Send>(
        &self,
        items: &[I],
        helpers: usize,
        work: impl Fn(&I) -> T + Sync,
    ) -> Vec<T>;

    /// Runs `work` to its end on another thread, so that this one need not wait for a shard's lock.
    async fn aside<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T;

    /// The most shards in an item of [`Self::each`].
    fn shards_together(&self) -> usize;

    /// Charges the budget for memory that nothing has counted.
    fn measure_memory(&self);

    /// Adds to a report what only the host can know.
    fn complete(&self, report: &mut Report);

    fn observe(&self, _: Milestone<'_>) {}
}

/// What the simulator checks a server's promises by.
pub enum Milestone<'a> {
    /// These parts are in the logs, up to these receipts.
    Written(&'a [Push<'a>], &'a Group<'a>, &'a [Receipt]),
    /// Every replica has the log up to this receipt.
    Safe(Receipt),
    /// The shards are about to be told to apply this.
    Closing(&'a Closing),
    /// These shards have just been frozen for the save of this number.
    Frozen(u64, &'a [ShardId]),
}
