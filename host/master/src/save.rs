//! The master's part in saving a checkpoint.
//!
//! The job is held at one step only until the owners have frozen their shards. They write them while
//! training goes on.

use std::cell::Cell;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::join_all;
use sateen_model::{Lineage, Mode, Position, Refusal, ServerId};
use sateen_params::checkpoint::{Checkpoint, Contents, Manifest, Pending};
use sateen_spec::ActivePlugin;
use sateen_wire::{CallError, FrozenStub, HoldStub, Increments};
use tokio::sync::MutexGuard;
use tokio::time::Instant;

use crate::master::{Master, off_thread};
use crate::resume::verify_quickly;
use crate::{Event, reserve};

/// A master that hangs in the middle of a save keeps training waiting no longer than this.
const LEASE: Duration = Duration::from_secs(10);

/// A job goes back no further than this many of its run's checkpoints.
const REMEMBERED: usize = 64;

/// A checkpoint that lacks only its commit.
type Written = (Pending, Manifest);

/// Why a checkpoint is saved.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Occasion {
    Request,
    Period,
    /// The run has been stopped, has failed, or is about to meet a fault again.
    BreakOff,
    Completion,
}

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
        Position { step, trainers, pieces, first_step, notes, amendments, dropped }: Position,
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
        let manifest = Manifest {
            job: job.name.clone(),
            // These two are set as it is committed.
            lineage: Lineage::default(),
            is_periodic: false,
            step,
            trainers,
            pieces,
            first_step,
            notes,
            amendments,
            dropped,
            seed: job.seed,
            plugins,
            declared,
            contents,
        };
        Ok((pending, manifest))
    }
}

impl Master {
    /// Adds a checkpoint to `folder`, and returns its path. There is none if it was not requested and
    /// is of no use, or if the job has left the step that is `held`.
    pub(crate) async fn save(
        &self,
        folder: &Path,
        occasion: Occasion,
        held: Option<HoldStub>,
    ) -> Result<Option<PathBuf>, String> {
        let (is_of_step, held) = (held.is_some(), Cell::new(held));
        let attempt = async || match held.take() {
            None if is_of_step => Ok(None),
            held => self.write_once(folder, held).await.map(Some),
        };
        loop {
            // It outlasts the death of any server that the job does.
            let written = self.persist(self.stored.job.timeout, &attempt).await;
            let Some((pending, manifest)) = written.map_err(|it| it.to_string())? else {
                return Ok(None);
            };
            let _alone = self.committing.lock().await;
            if self.is_needless(&manifest, folder, occasion).await {
                return Ok(None);
            }
            if let Some(twin) = self.twin_of(&manifest, occasion).await {
                return Ok(self.end_with(twin, occasion).await);
            }
            // Nothing rests on a copy that goes elsewhere, unless it stands in for the last save.
            let is_last = self.last_save.borrow().trouble().is_some();
            if occasion != Occasion::Request || folder == self.own_checkpoints() || is_last {
                match self.verify(pending.as_checkpoint(&manifest)).await {
                    Ok(_) => {}
                    // The damage may be in a file that it shares with the last. A whole save has none.
                    Err(reason) if self.break_off_series() => {
                        self.record(Event::CheckpointFailed { reason });
                        continue;
                    }
                    Err(reason) => return Err(reason),
                }
            }
            let saved = self.commit((pending, manifest), occasion).await?;
            self.remove_surplus(&saved, occasion).await;
            return Ok(Some(saved.path().to_owned()));
        }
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

    /// It fails as stale if the job has gone back from the step that is `held`, or in sync mode on.
    async fn write_once(
        &self,
        folder: &Path,
        held: Option<HoldStub>,
    ) -> Result<Written, CallError> {
        let saving = self.begin_saving().await?;
        tracing::debug!("saving a checkpoint to {}", folder.display());
        self.save_began.set(Instant::now());
        let (dir, to) = (self.dir.clone(), folder.to_owned());
        off_thread(move || reserve::keep_beside(&dir, &to)).await.map_err(Refusal::Failed)?;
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
        // If the hold has lapsed, an amendment can have come between two shards' freezing.
        if is_sync && self.ask_for_review().await?.amendments != position.amendments {
            return Err(Refusal::StaleMap.into());
        }
        drop((held, hold));
        saving.write(folder, position, frozen).await
    }

    /// Whether the checkpoint would only hide one that is worth resuming.
    async fn is_needless(&self, manifest: &Manifest, folder: &Path, occasion: Occasion) -> bool {
        let has_trained = self.stored.start.is_before(manifest.step, &manifest.trainers)
            || manifest.step != self.stored.start.step
            || manifest.amendments != self.stored.start.amendments
            || manifest.updates() != self.stored.start_updates;
        match occasion {
            Occasion::Request => false,
            Occasion::Period => !has_trained,
            Occasion::BreakOff => !has_trained && self.is_start_readable().await,
            Occasion::Completion => {
                let (folder, job) = (folder.to_owned(), manifest.job.clone());
                manifest.is_blank()
                    && off_thread(move || Checkpoint::open_for(&folder, &job)).await.is_ok()
            }
        }
    }

    /// Whether what this run began with is still to be had without its servers.
    pub(crate) async fn is_start_readable(&self) -> bool {
        let Some(resume) = self.stored.resume.clone() else { return true };
        off_thread(move || verify_quickly(&Checkpoint::open(&resume)?)).await.is_ok()
    }

    /// The last checkpoint, if it holds just the same, is readable, and can stand for this one.
    async fn twin_of(&self, manifest: &Manifest, occasion: Occasion) -> Option<Checkpoint> {
        let (last, own) = {
            let tally = &self.book.borrow().tally;
            (tally.checkpoint.clone(), tally.own_checkpoint.clone())
        };
        if last.is_none() && occasion == Occasion::Completion {
            return self.unchanged_start(manifest).await;
        }
        let last = last.filter(|it| Some(it) == own.as_ref() && occasion != Occasion::Request)?;
        let last = off_thread(move || Checkpoint::open(&last)).await.ok()?;
        let can_stand = occasion == Occasion::Period || last.manifest().is_periodic;
        (can_stand && last.manifest().holds_the_same(manifest)).then_some(())?;
        self.verify(last).await.ok()
    }

    /// The resumed checkpoint, if the run has changed nothing and it is the job's own newest. A copy
    /// of it would take the place of an older model.
    async fn unchanged_start(&self, manifest: &Manifest) -> Option<Checkpoint> {
        let resumed = self.stored.resume.clone().filter(|_| self.stored.renamed.is_empty())?;
        let (folder, job) = (self.own_checkpoints(), manifest.job.clone());
        let newest = off_thread(move || Checkpoint::open_for(&folder, &job)).await.ok()?;
        (newest.path() == resumed && newest.manifest().says_the_same(manifest)).then_some(())?;
        let newest = self.verify(newest).await.ok()?;
        self.book.borrow_mut().tally.checkpoint = Some(resumed);
        Some(newest)
    }

    /// Lets an earlier checkpoint be the one that a run ends with.
    async fn end_with(&self, mut twin: Checkpoint, occasion: Occasion) -> Option<PathBuf> {
        (occasion != Occasion::Period).then_some(())?;
        let path = twin.path().to_owned();
        self.durable().await;
        match off_thread(move || twin.keep_for_good().map(|()| twin)).await {
            Ok(twin) => self.remove_surplus(&twin, occasion).await,
            Err(error) => tracing::warn!("the last checkpoint still counts as periodic: {error}"),
        }
        Some(path)
    }

    /// Reads every file back, on one core while training needs the others.
    async fn verify(&self, checkpoint: Checkpoint) -> Result<Checkpoint, String> {
        let verify =
            if self.planner.borrow().is_ending() { verify_quickly } else { Checkpoint::verify };
        off_thread(move || verify(&checkpoint).map(|()| checkpoint)).await
    }

    /// Makes the next save a whole one. False if this one was.
    fn break_off_series(&self) -> bool {
        let last = self.book.borrow_mut().tally.own_checkpoint.take();
        last.is_some() && self.stored.job.checkpoints.increments > 0
    }

    async fn commit(
        &self,
        (pending, mut manifest): Written,
        occasion: Occasion,
    ) -> Result<Checkpoint, String> {
        self.book.borrow_mut().tally.saves += 1;
        manifest.lineage = self.stored.lineage.at(self.book.borrow().tally.saves);
        manifest.is_periodic = occasion == Occasion::Period;
        self.durable().await;
        let saved = off_thread(move || Checkpoint::open(&pending.commit(&manifest)?)).await?;
        let (path, step) = (saved.path().to_owned(), saved.manifest().step);
        self.record(Event::CheckpointSaved { path: path.clone(), step });
        self.note_step(step);
        let tally = &mut self.book.borrow_mut().tally;
        tally.saved.drain(..tally.saved.len().saturating_sub(REMEMBERED - 1));
        tally.saved.push(path.clone());
        tally.checkpoint = Some(path.clone());
        if path.parent() == Some(&self.own_checkpoints()) {
            tally.own_checkpoint = Some(path);
        }
        Ok(saved)
    }

    /// Removes what `checkpoint.keep` has no room for, now that `newest` is known to be readable.
    async fn remove_surplus(&self, newest: &Checkpoint, occasion: Occasion) {
        if occasion == Occasion::Request || newest.path().parent() != Some(&self.own_checkpoints())
        {
            return;
        }
        self.durable().await;
        // Otherwise the servers may be reading one of them.
        if !self.planner.borrow().is_ready() {
            return;
        }
        let (newest, policy) = (newest.clone(), self.stored.job.checkpoints.clone());
        let mut saved = self.book.borrow().tally.saved.clone();
        let remove = move || {
            newest.remove_surplus(&policy, occasion == Occasion::Completion).map(|()| {
                saved.retain(|path| path.exists());
                saved
            })
        };
        match off_thread(remove).await {
            Ok(saved) => self.book.borrow_mut().tally.saved = saved,
            Err(error) => tracing::warn!("cannot remove an old checkpoint: {error}"),
        }
    }
}
