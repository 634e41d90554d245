//! One attempt at having the servers write a checkpoint.
//!
//! The job is held at one step only until the owners have frozen their shards. They write them
//! while training goes on.

use std::path::Path;
use std::time::Duration;

use futures::future::join_all;
use sateen_checkpoint::{Contents, Manifest, Pending};
use sateen_job_folder::reserve;
use sateen_model::{ActivePlugin, Lineage, Mode, Position, Refusal, ServerId};
use sateen_wire::{CallError, FrozenStub, HoldStub, Increments, Link, off_thread};
use tokio::sync::MutexGuard;

use crate::core::Core;

/// The longest that training waits for a master that hangs in the middle of a save.
const LEASE: Duration = Duration::from_secs(10);

/// A checkpoint that lacks only its commit.
pub(super) type Written = (Pending, Manifest);

/// A save in progress. While it lives, no shard is handed over and no optimizer changes.
pub(super) struct Saving<'a> {
    core: &'a Core,
    _alone: MutexGuard<'a, ()>,
}

impl Drop for Saving<'_> {
    fn drop(&mut self) {
        self.core.state.borrow_mut().fleet.is_saving = false;
        self.core.touch();
    }
}

/// Each method tries once. After an error that can be retried, the whole save begins anew.
impl<'a> Saving<'a> {
    pub(super) async fn begin(core: &'a Core) -> Result<Self, Refusal> {
        let saving = Self { _alone: core.switching.lock().await, core };
        core.steady().await?;
        core.state.borrow_mut().fleet.is_saving = true;
        // Once this is stored, the router has a map whose owners stay until the save ends.
        core.durable().await;
        Ok(saving)
    }

    /// Fails as stale if the job has rewound from the `held` step, or in sync mode has passed it.
    pub(super) async fn save(
        self,
        folder: &Path,
        held: Option<HoldStub>,
    ) -> Result<Written, CallError> {
        let core = self.core;
        tracing::debug!("saving a checkpoint to {}", folder.display());
        let (dir, to) = (core.dir.clone(), folder.to_owned());
        off_thread(move || reserve::keep_beside(&dir, &to)).await.map_err(Refusal::Failed)?;
        let now = core.on_roster(async |server| {
            let hold = server.hold(core.tenure.epoch, 0).await?;
            Ok((hold.reach(Some(LEASE)).await?, hold))
        });
        let (position, hold) = now.await?;
        let is_sync = core.stored.job.mode == Mode::Sync;
        let has_left = |step| position.step < step || (is_sync && position.step > step);
        if held.as_ref().map(HoldStub::step).is_some_and(has_left) {
            return Err(Refusal::StaleMap.into());
        }
        let frozen = self.freeze(position.step, folder).await?;
        // If the hold has lapsed, an amendment can have come between two shards' freezing.
        if is_sync && core.ask_for_review().await?.amendments != position.amendments {
            return Err(Refusal::StaleMap.into());
        }
        drop((held, hold));
        self.write(folder, position, frozen).await
    }

    /// Has each owner freeze its shards. The job must be held at `step`.
    async fn freeze(
        &self,
        step: u64,
        folder: &Path,
    ) -> Result<Vec<(ServerId, FrozenStub)>, CallError> {
        let (core, epoch) = (self.core, self.core.tenure.epoch);
        let plan = core.state.borrow().fleet.optimizers().clone();
        let (increments, last) = (
            core.stored.job.checkpoints.increments,
            core.state.borrow().run.saves.last_own.clone(),
        );
        let is_of_series = increments > 0 && folder == core.own_checkpoints();
        let series = is_of_series.then_some(Increments { last, most: increments });
        let frozen = core.on_each_owner(async |server, shards| {
            let frozen = server.freeze(epoch, step, shards, series.as_ref()).await?;
            // A resumed job has no fallback optimizer, so a faulted one must not be saved.
            let faults = server.report(epoch, None).await?.server_state.faults;
            match plan.by_name.values().any(|versions| faults.contains_key(&versions.running().id))
            {
                true => Err(Refusal::StaleMap.into()),
                false => Ok(frozen),
            }
        });
        frozen.await
    }

    async fn write(
        &self,
        folder: &Path,
        position: Position,
        frozen: Vec<(ServerId, FrozenStub)>,
    ) -> Result<Written, CallError> {
        let (core, job) = (self.core, &self.core.stored.job);
        let plugins = core.state.borrow().plugins.clone();
        let (folder, dir, held) = (folder.to_owned(), core.dir.clone(), plugins.clone());
        let pending = off_thread(move || {
            let pending = Pending::begin(&folder)?;
            let add = |(_, _, it): (_, _, &ActivePlugin)| {
                pending.add_plugin(it, &dir.plugin_file(&it.digest))
            };
            held.iter().try_for_each(add).map(|()| pending)
        });
        let pending = pending.await.map_err(Refusal::Failed)?;

        let save = async |(owner, frozen): (ServerId, FrozenStub)| {
            let save = async |_: &_| {
                core.lending(owner, pending.path(), &[], frozen.save(pending.path())).await
            };
            core.router.call(owner, save).await
        };
        let mut contents = Contents::default();
        // Await all owners even if one fails, so that none still writes as the folder is removed.
        for share in join_all(frozen.into_iter().map(save)).await {
            let share = serde_json::from_slice(&share?);
            contents.merge(share.map_err(|error| Refusal::Failed(error.to_string()))?);
        }
        let declared = job.uses().map(|(role, name, it)| (role.key(name), it.clone())).collect();
        let manifest = Manifest {
            job: job.name.clone(),
            // These two fields are set when the checkpoint is committed.
            lineage: Lineage::default(),
            is_periodic: false,
            position,
            seed: job.seed,
            plugins,
            declared,
            contents,
        };
        Ok((pending, manifest))
    }
}
