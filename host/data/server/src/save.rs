//! A server's part in saving a checkpoint.

use std::cell::Cell;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::join_all;
use sateen_checkpoint::Contents;
use sateen_model::{Position, Refusal, ShardId};
use sateen_storage::{HoldId, Room, Schema, Series};
use sateen_wire::{FrozenService, HoldService, Increments, Parcel};
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::sleep;

use crate::state::State;

/// A hold that is unclaimed for this long is released. A master claims it at once unless paused.
const CLAIM_LIMIT: Duration = Duration::from_secs(2);

/// An update that waits for a save checks this often whether it can go on.
const LOOK_EVERY: Duration = Duration::from_millis(2);
/// A save that writes nothing for this long while an update waits is given up, since its disk or
/// its master may hang.
const STALL_LIMIT: Duration = Duration::from_secs(30);

/// The number of threads that write a save. One works while the other waits for the disk.
const WRITERS: usize = 2;
/// The most shard files that each writer has open.
const SHARDS_AT_ONCE: usize = 64;

/// In sync mode, keeps the job at one step until this guard is dropped.
pub(crate) struct Hold {
    state: Rc<State>,
    id: HoldId,
    is_claimed: Rc<Cell<bool>>,
}

impl Hold {
    pub(crate) async fn take(state: &Rc<State>, step: u64) -> Result<(u64, Self), Refusal> {
        state.serving([state.shard_store().sharding().roster()]).await?;
        let hold = Self {
            state: state.clone(),
            id: HoldId(state.next_number()),
            is_claimed: Rc::default(),
        };
        let step = state.shard_store().hold(hold.id, step)?;
        state.roster_changed();
        let (state, id, is_claimed) = (state.clone(), hold.id, hold.is_claimed.clone());
        spawn_local(async move {
            sleep(CLAIM_LIMIT).await;
            if !is_claimed.get() {
                state.release(id);
            }
        });
        Ok((step, hold))
    }
}

impl State {
    fn release(&self, hold: HoldId) {
        self.shard_store().release(Some(hold));
        self.roster_changed();
    }

    /// Returns once there is room for the old values that `parcel` would set aside for a save.
    pub(crate) async fn beside_save(
        &self,
        schema: &Arc<Schema>,
        mut parcel: Parcel,
        step: u64,
    ) -> Result<(Parcel, Option<Room>), Refusal> {
        let mut patience = SaveWait::default();
        while self.saves.get() > 0 {
            let schema = schema.clone();
            let look = self.pool.run(move |shared| {
                Ok((shared.shard_store.room_to_apply(&schema, &parcel.parts, step), parcel))
            });
            let room;
            (room, parcel) = look.await?;
            if room.is_some() {
                return Ok((parcel, room));
            }
            patience.await_save(self).await?;
        }
        Ok((parcel, None))
    }
}

/// An update's wait for a save, on a server that has no room for the values that it would replace.
#[derive(Default)]
pub(crate) struct SaveWait {
    /// The save's progress when it was last seen to advance, and the time of that.
    seen: Option<(u64, Instant)>,
}

impl SaveWait {
    /// Gives the save a moment to write more.
    pub(crate) async fn await_save(&mut self, state: &State) -> Result<(), Refusal> {
        let progress = state.shard_store().save_progress();
        self.seen.take_if(|(seen, _)| *seen != progress);
        if self.seen.get_or_insert((progress, Instant::now())).1.elapsed() < STALL_LIMIT {
            sleep(LOOK_EVERY).await;
            return Ok(());
        }
        tracing::warn!("gives up a save that has kept training waiting for {STALL_LIMIT:?}");
        self.seen = None;
        let abandon = state.pool.run(|shared| {
            shared.shard_store.abandon_saves();
            Ok(())
        });
        abandon.await
    }
}

impl HoldService for Hold {
    async fn reach(&self, lease: Option<Duration>) -> Result<Position, Refusal> {
        let Self { state, id, is_claimed } = self;
        is_claimed.set(true);
        let position = state.on_roster(&state.marked, || state.shard_store().reached(*id)).await?;
        if let Some(lease) = lease {
            let (state, id) = (state.clone(), *id);
            spawn_local(async move {
                sleep(lease).await;
                state.release(id);
            });
        }
        Ok(position)
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        self.state.release(self.id);
    }
}

/// A snapshot of some shards, which is released when this guard is dropped.
pub(crate) struct Frozen {
    state: Rc<State>,
    save: u64,
    shards: Vec<ShardId>,
}

impl Frozen {
    pub(crate) async fn take(
        state: &Rc<State>,
        step: u64,
        shards: Vec<ShardId>,
        increments: Option<Increments>,
    ) -> Result<Self, Refusal> {
        state.serving(shards.iter().copied()).await?;
        let save = state.next_number();
        state.saves.update(|saves| saves + 1);
        let frozen = Self { state: state.clone(), save, shards: shards.clone() };
        let freeze = state.pool.run(move |shared| {
            let series = increments.map(|it| Series::new(it.last.as_deref(), it.most));
            shared.each(shards, |shard, _| {
                Ok(shared.shard_store.freeze(shard, save, step, series.as_ref())?)
            })
        });
        state.safe(freeze.await?).await.map(|()| frozen)
    }
}

impl FrozenService for Frozen {
    async fn save(&self, folder: PathBuf) -> Result<Vec<u8>, Refusal> {
        let failed = |error: &dyn std::error::Error| Refusal::Failed(error.to_string());
        let write = |shards: &[ShardId]| {
            let (shared, save) = (self.state.pool.shared.clone(), self.save);
            let (shards, folder) = (shards.to_vec(), folder.clone());
            spawn_blocking(move || {
                let mut contents = Contents::default();
                for shards in shards.chunks(SHARDS_AT_ONCE) {
                    contents.merge(shared.shard_store.save(shards, save, &folder)?);
                    shards.iter().for_each(|&shard| shared.shard_store.thaw(shard, save));
                }
                Ok::<_, Refusal>(contents)
            })
        };
        let shares = self.shards.chunks(self.shards.len().div_ceil(WRITERS).max(1));
        let mut contents = Contents::default();
        for share in join_all(shares.map(write)).await {
            contents.merge(share.map_err(|error| failed(&error))??);
        }
        self.state.pool.shared.check_health()?;
        serde_json::to_vec(&contents).map_err(|error| failed(&error))
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        self.state.saves.update(|saves| saves - 1);
        let (shared, save, shards) =
            (self.state.pool.shared.clone(), self.save, std::mem::take(&mut self.shards));
        spawn_blocking(move || {
            shards.into_iter().for_each(|shard| shared.shard_store.thaw(shard, save))
        });
    }
}
