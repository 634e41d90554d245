//! The master's part in saving a checkpoint.
//!
//! The job is held at one step only until the owners have frozen their shards. They write them while
//! training goes on.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::join_all;
use sateen_model::{Mode, Position, Refusal, ServerId};
use sateen_params::checkpoint::{Checkpoint, Contents, Manifest, Pending, prune};
use sateen_spec::ActivePlugin;
use sateen_wire::{CallError, FrozenStub, HoldStub, Increments};
use tokio::sync::MutexGuard;

use crate::Event;
use crate::master::{Master, off_thread};

/// A master that hangs in the middle of a save keeps training waiting no longer than this.
const LEASE: Duration = Duration::from_secs(10);

/// A checkpoint that lacks only its commit.
pub(crate) type Written = (Pending, Manifest);

/// While it lives, no shard is handed over and no optimizer changes.
struct Saving<'a> {
    master: &'a Master,
    _alone: MutexGuard<'a, ()>,
}

impl Drop for Saving<'_> {
    fn drop(&mut self) {
        self.master.book.borrow_mut().fleet.is_saving = false;
        self.master.touch();
    }
}

/// Each step is one attempt. After an error that calls for another, all begins anew.
impl Saving<'_> {
    /// The job must be held at `step`.
    async fn freeze(
        &self,
        step: u64,
        folder: &Path,
    ) -> Result<Vec<(ServerId, FrozenStub)>, CallError> {
        let (master, epoch) = (self.master, self.master.tenure.epoch);
        let plan = master.book.borrow().fleet.optimizers().clone();
        let (increments, last) = (
            master.stored.job.checkpoints.increments,
            master.book.borrow().tally.own_checkpoint.clone(),
        );
        let is_of_series = increments > 0 && folder == master.own_checkpoints();
        let series = is_of_series.then_some(Increments { last, most: increments });
        let frozen = master.on_each_owner(async |server, shards| {
            let frozen = server.freeze(epoch, step, shards, series.as_ref()).await?;
            // A resume has no optimizer to fall back to, so it must not get one that has faulted.
            let faults = server.report(epoch, None).await?.standing.faults;
            match plan.lines.values().any(|line| faults.contains_key(&line.running().id)) {
                true => Err(Refusal::StaleMap.into()),
                false => Ok(frozen),
            }
        });
        frozen.await
    }

    async fn write(
        &self,
        folder: &Path,
        Position { step, trainers, pieces }: Position,
        frozen: Vec<(ServerId, FrozenStub)>,
    ) -> Result<Written, CallError> {
        let (master, job) = (self.master, &self.master.stored.job);
        let plugins = master.book.borrow().plugins.clone();
        let (folder, dir, held) = (folder.to_owned(), master.dir.clone(), plugins.clone());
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
                master.lending(owner, pending.path(), &[], frozen.save(pending.path())).await
            };
            master.router.call(owner, save).await
        };
        let mut contents = Contents::default();
        // All of them end before the folder is removed, even if one fails.
        for share in join_all(frozen.into_iter().map(save)).await {
            let share = serde_json::from_slice(&share?);
            contents.merge(share.map_err(|error| Refusal::Failed(error.to_string()))?);
        }
        let declared = job.uses().map(|(role, name, it)| (role.key(name), it.clone())).collect();
        let (job, seed) = (job.name.clone(), job.seed);
        Ok((pending, Manifest { job, step, trainers, pieces, seed, plugins, declared, contents }))
    }
}

impl Master {
    /// Adds a checkpoint to `folder`, and returns its path.
    pub(crate) async fn save(&self, folder: &Path) -> Result<PathBuf, String> {
        self.commit(self.write(folder).await?).await
    }

    pub(crate) fn own_checkpoints(&self) -> PathBuf {
        self.stored.job.checkpoints.dir.clone().unwrap_or_else(|| self.dir.checkpoints())
    }

    async fn begin_saving(&self) -> Result<Saving<'_>, Refusal> {
        let saving = Saving { _alone: self.switching.lock().await, master: self };
        self.steady().await?;
        self.book.borrow_mut().fleet.is_saving = true;
        // The router then has the map in which the owners stay.
        self.durable().await;
        Ok(saving)
    }

    /// It outlasts the death of any server that the job does.
    pub(crate) async fn write(&self, folder: &Path) -> Result<Written, String> {
        let written =
            self.persist(self.stored.job.timeout, async || self.write_once(folder, None).await);
        written.await.map_err(|refusal| refusal.to_string())
    }

    /// It fails as stale if the job has gone back from the step that is `held`, or in sync mode on.
    pub(crate) async fn write_once(
        &self,
        folder: &Path,
        held: Option<HoldStub>,
    ) -> Result<Written, CallError> {
        let saving = self.begin_saving().await?;
        tracing::debug!("saving a checkpoint to {}", folder.display());
        let now = self.on_roster(async |server| {
            let hold = server.hold(self.tenure.epoch, 0).await?;
            Ok((hold.reach(Some(LEASE)).await?, hold))
        });
        let (position, hold) = now.await?;
        let is_sync = self.stored.job.mode == Mode::Sync;
        let has_left = |step| position.step < step || (is_sync && position.step > step);
        if held.as_ref().map(HoldStub::step).is_some_and(has_left) {
            return Err(Refusal::StaleMap.into());
        }
        let frozen = saving.freeze(position.step, folder).await?;
        drop((held, hold));
        saving.write(folder, position, frozen).await
    }

    pub(crate) async fn commit(&self, (pending, manifest): Written) -> Result<PathBuf, String> {
        let step = manifest.step;
        self.durable().await;
        let path = off_thread(move || pending.commit(&manifest)).await?;
        self.record(Event::CheckpointSaved { path: path.clone(), step });
        self.note_step(step);
        let tally = &mut self.book.borrow_mut().tally;
        tally.checkpoint = Some(path.clone());
        if path.parent() == Some(&self.own_checkpoints()) {
            tally.own_checkpoint = Some(path.clone());
        }
        Ok(path)
    }

    /// One that is not would only hide the last checkpoint that is worth resuming.
    pub(crate) fn has_trained(&self, manifest: &Manifest) -> bool {
        manifest.step > self.stored.start.step || manifest.updates() != self.stored.start_updates
    }

    /// Whether the last periodic checkpoint holds just the same.
    pub(crate) async fn is_repetition(&self, manifest: &Manifest) -> bool {
        let tally = {
            let tally = &self.book.borrow().tally;
            tally.own_checkpoint.clone().filter(|own| tally.checkpoint.as_ref() == Some(own))
        };
        let Some(last) = tally.filter(|_| self.stored.job.checkpoints.period.is_some()) else {
            return false;
        };
        let json = |manifest: &Manifest| serde_json::to_value(manifest).ok();
        off_thread(move || Checkpoint::open(&last))
            .await
            .is_ok_and(|last| json(last.manifest()) == json(manifest))
    }

    /// Keeps the newest `checkpoint.keep` in the job's own folder.
    pub(crate) async fn prune(&self) {
        let (job, folder) = (&self.stored.job, self.own_checkpoints());
        self.durable().await;
        // Otherwise the servers may be reading one of them.
        if let Some(keep) = job.checkpoints.keep.filter(|_| self.planner.borrow().is_ready()) {
            let name = job.name.clone();
            if let Err(error) = off_thread(move || prune(&folder, &name, keep as usize)).await {
                tracing::warn!("cannot remove an old checkpoint: {error}");
            }
        }
    }

    /// Saves to the job's own folder of checkpoints, as it ends.
    pub(crate) async fn save_last(&self, completed: bool) -> Result<(), String> {
        let _after_periodic = self.saving_periodically.lock().await;
        let save = async |folder: &Path| {
            let written = self.write(folder).await?;
            if (completed || self.has_trained(&written.1)) && !self.is_repetition(&written.1).await
            {
                self.commit(written).await.map(Some)
            } else {
                Ok(None)
            }
        };
        let (folder, fallback) = (self.own_checkpoints(), self.dir.checkpoints());
        let saved = match save(&folder).await {
            Ok(saved) => saved,
            Err(error) => {
                let rescue =
                    if folder == fallback { None } else { save(&fallback).await.unwrap_or(None) };
                let rescue = rescue.map(|path| format!("; it is in {} instead", path.display()));
                return Err(format!(
                    "the last checkpoint could not be saved: {error}{}",
                    rescue.unwrap_or_default()
                ));
            }
        };
        // Without a period, a run that broke off must not cost the model of one that completed.
        if completed || (saved.is_some() && self.stored.job.checkpoints.period.is_some()) {
            self.prune().await;
        }
        Ok(())
    }
}
