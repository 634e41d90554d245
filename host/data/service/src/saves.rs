//! Holds the job at a step and freezes shards, for a save. The process writes the files.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sateen_model::{Position, Refusal, ShardId};
use sateen_storage::{HoldId, Series};

use crate::{Host, Milestone, Server};

/// A hold that is unclaimed for this long is released. A master claims it at once unless paused.
const CLAIM_LIMIT: Duration = Duration::from_secs(2);

/// An update that waits for a save checks this often whether it can go on.
const LOOK_EVERY: Duration = Duration::from_millis(2);
/// A save that writes nothing for this long while an update waits is given up, since its disk or
/// its master may hang.
const STALL_LIMIT: Duration = Duration::from_secs(30);

/// In sync mode, keeps the job at one step until this guard is dropped.
pub struct Hold<H: Host> {
    server: Rc<Server<H>>,
    id: HoldId,
    is_claimed: Rc<Cell<bool>>,
}

/// A snapshot of some shards, which is released when this guard is dropped.
pub struct Frozen<H: Host> {
    pub server: Rc<Server<H>>,
    /// The number of the save.
    pub save: u64,
    pub shards: Vec<ShardId>,
}

impl<H: Host> Server<H> {
    /// Has the roster, which this server must own, keep the job from passing the returned step
    /// while the hold lives. That is `step`, unless the job has passed it.
    pub async fn hold(self: &Rc<Self>, step: u64) -> Result<(u64, Hold<H>), Refusal> {
        self.owning([self.store().sharding().roster()]).await?;
        let id = HoldId(self.shared.next_number());
        let hold = Hold { server: self.clone(), id, is_claimed: Rc::default() };
        let step = self.store().hold(id, step)?;
        self.shared.roster_changed(self.thread);
        let is_claimed = hold.is_claimed.clone();
        hold.release_after(CLAIM_LIMIT, move || !is_claimed.get());
        Ok((step, hold))
    }

    fn release(&self, hold: HoldId) {
        self.store().release(Some(hold));
        self.shared.roster_changed(self.thread);
    }

    /// Takes a snapshot of `shards`, which in sync mode must be at `step`. `series` runs on another
    /// thread, since it reads the last checkpoint.
    pub async fn freeze(
        self: &Rc<Self>,
        step: u64,
        shards: Vec<ShardId>,
        series: impl FnOnce() -> Option<Series> + Send + 'static,
    ) -> Result<Frozen<H>, Refusal> {
        self.owning(shards.iter().copied()).await?;
        let (shared, save) = (self.shared.clone(), self.shared.next_number());
        shared.saves.fetch_add(1, Relaxed);
        let frozen = Frozen { server: self.clone(), save, shards: shards.clone() };
        let freeze = self.host().aside(move || {
            let series = series();
            let freeze = |shard| shared.store.freeze(shard, save, step, series.as_ref());
            shards.into_iter().map(freeze).collect::<Result<Vec<_>, _>>()
        });
        let receipts = freeze.await?;
        self.host().observe(Milestone::Frozen(save, &frozen.shards));
        self.safe(receipts).await.map(|()| frozen)
    }
}

impl<H: Host> Hold<H> {
    /// Waits until the job reaches the held step. With a `lease`, the hold expires that long after.
    pub async fn reach(&self, lease: Option<Duration>) -> Result<Position, Refusal> {
        let Self { server, id, is_claimed } = self;
        is_claimed.set(true);
        let marked = &server.shared.wakes.marked;
        let position = server.on_roster(marked, || server.store().reached(*id)).await?;
        lease.into_iter().for_each(|lease| self.release_after(lease, || true));
        Ok(position)
    }

    fn release_after(&self, time: Duration, is_due: impl FnOnce() -> bool + 'static) {
        let (server, id) = (self.server.clone(), self.id);
        self.server.host().spawn(async move {
            server.host().sleep(time).await;
            if is_due() {
                server.release(id);
            }
        });
    }
}

impl<H: Host> Drop for Hold<H> {
    fn drop(&mut self) {
        self.server.release(self.id);
    }
}

impl<H: Host> Drop for Frozen<H> {
    fn drop(&mut self) {
        let (server, save, shards) =
            (self.server.clone(), self.save, std::mem::take(&mut self.shards));
        self.server.host().spawn(async move {
            let shared = server.shared.clone();
            let thaw = move || shards.into_iter().for_each(|it| shared.store.thaw(it, save));
            server.host().aside(thaw).await;
            server.shared.saves.fetch_sub(1, Relaxed);
        });
    }
}

/// An update's wait for a save, on a server that has no room for the values that it would replace.
#[derive(Default)]
pub(crate) struct SaveWait {
    /// The save's progress when it was last seen to advance, and the time of that.
    seen: Option<(u64, Duration)>,
}

impl SaveWait {
    /// Gives the save a moment to write more.
    pub(crate) async fn await_save(&mut self, server: &Server<impl Host>) {
        let (progress, now) = (server.store().save_progress(), server.host().now());
        self.seen.take_if(|(seen, _)| *seen != progress);
        if now < self.seen.get_or_insert((progress, now)).1 + STALL_LIMIT {
            return server.host().sleep(LOOK_EVERY).await;
        }
        tracing::warn!("gives up a save that has kept training waiting for {STALL_LIMIT:?}");
        self.seen = None;
        server.store().abandon_saves();
    }
}
