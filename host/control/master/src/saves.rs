//! Saves checkpoints, reads them back, and removes those that are no longer needed.

mod last;
mod periodic;
mod writing;

use std::cell::{Cell, RefCell};
use std::path::{Path, PathBuf};
use std::rc::Rc;

use sateen_checkpoint::{Checkpoint, Manifest};
use sateen_model::Refusal;
use sateen_planner::LastSave;
use sateen_planner::saves::{Occasion, has_trained, has_trainers};
use sateen_status::Event;
use sateen_wire::{HoldStub, off_thread};
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::core::Core;
use writing::{Saving, Written};

pub(crate) struct Saves {
    core: Rc<Core>,
    /// Held while checkpoints are verified, committed, removed, or chosen to go back to.
    pub(crate) committing: Mutex<()>,
    /// Held until a periodic checkpoint is committed, so that the job's last save comes after it.
    periodic: Mutex<()>,
    /// When the latest save attempt stopped waiting for other work, and began its own.
    began: Cell<Instant>,
    pub(crate) last: RefCell<LastSave>,
}

impl Saves {
    pub(crate) fn new(core: Rc<Core>) -> Self {
        Self {
            core,
            committing: Default::default(),
            periodic: Default::default(),
            began: Instant::now().into(),
            last: Default::default(),
        }
    }

    pub(crate) async fn save_on_request(&self, folder: PathBuf) -> Result<String, Refusal> {
        self.core.await_servers().await?;
        if self.core.planner.borrow().is_ending() && self.last.borrow().trouble().is_none() {
            return Err(Refusal::Failed(
                "the job is ending, and saves its last checkpoint itself".into(),
            ));
        }
        let saved = self.save(&folder, Occasion::Request, None).await;
        let path =
            saved.map_err(|why| Refusal::Failed(format!("the checkpoint was not saved: {why}")))?;
        self.last.borrow_mut().hear_saved();
        Ok(path.unwrap_or_default().display().to_string())
    }

    /// Adds a checkpoint to `folder`, and returns its path. Returns `None` if an unrequested save
    /// is needless, or if the job has left the step that is `held`.
    pub(crate) async fn save(
        &self,
        folder: &Path,
        occasion: Occasion,
        held: Option<HoldStub>,
    ) -> Result<Option<PathBuf>, String> {
        let (is_of_step, held) = (held.is_some(), Cell::new(held));
        let attempt = async || match held.take() {
            None if is_of_step => Ok(None),
            held => {
                let saving = Saving::begin(&self.core).await?;
                self.began.set(Instant::now());
                saving.save(folder, held).await.map(Some)
            }
        };
        loop {
            // The save is retried through any server's death that the job survives.
            let written = self.core.retry(self.core.stored.job.timeout, &attempt).await;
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
            // A requested save to another folder is not verified, unless it replaces the last save.
            let is_last = self.last.borrow().trouble().is_some();
            if occasion != Occasion::Request || folder == self.core.own_checkpoints() || is_last {
                match self.verify(pending.as_checkpoint(&manifest)).await {
                    Ok(_) => {}
                    // The damage may be in a file shared with the last checkpoint, so save in full.
                    Err(reason) if self.break_off_series() => {
                        self.core.record(Event::CheckpointFailed { reason });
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

    /// Whether the checkpoint would only hide one that is worth resuming.
    async fn is_needless(&self, manifest: &Manifest, folder: &Path, occasion: Occasion) -> bool {
        let has_trained = has_trained(&self.core.stored, &manifest.position, manifest.updates());
        match occasion {
            Occasion::Request => false,
            Occasion::Period => !has_trained && !self.was_loaded(manifest).await,
            Occasion::BreakOff => {
                !has_trained && !self.was_loaded(manifest).await && self.is_start_readable().await
            }
            Occasion::Completion => {
                let (folder, job) = (folder.to_owned(), manifest.job.clone());
                manifest.is_blank()
                    && off_thread(move || Checkpoint::open_for(&folder, &job)).await.is_ok()
            }
        }
    }

    /// Whether readers have added to the model of a job without trainers.
    async fn was_loaded(&self, manifest: &Manifest) -> bool {
        let keys = |it: &Manifest| it.parameters().map(|saved| saved.keys).sum::<u64>();
        let before = match self.core.stored.resume.clone() {
            _ if has_trainers(&self.core.stored) => return false,
            None => Ok(0),
            Some(path) => {
                off_thread(move || Checkpoint::open(&path).map(|it| keys(it.manifest()))).await
            }
        };
        before.ok() != Some(keys(manifest))
    }

    /// Whether the model that this run began with can still be restored without its servers.
    async fn is_start_readable(&self) -> bool {
        let Some(resume) = self.core.stored.resume.clone() else { return true };
        off_thread(move || Checkpoint::open(&resume)?.verify_on_all_cores()).await.is_ok()
    }

    /// The last checkpoint, if it has the same contents, is readable, and can stand for this one.
    async fn twin_of(&self, manifest: &Manifest, occasion: Occasion) -> Option<Checkpoint> {
        if self.core.state.borrow().run.saves.last.is_none() && occasion == Occasion::Completion {
            return self.unchanged_start(manifest).await;
        }
        let last = self.core.state.borrow().run.saves.possible_twin(occasion)?;
        let last = off_thread(move || Checkpoint::open(&last)).await.ok()?;
        let can_stand = occasion == Occasion::Period || last.manifest().is_periodic;
        (can_stand && last.manifest().holds_the_same(manifest)).then_some(())?;
        self.verify(last).await.ok()
    }

    /// The resumed checkpoint, if the run has changed nothing and it is the job's own newest. A
    /// copy of it would take the place of an older model.
    async fn unchanged_start(&self, manifest: &Manifest) -> Option<Checkpoint> {
        let resumed =
            self.core.stored.resume.clone().filter(|_| self.core.stored.renamed.is_empty())?;
        let (folder, job) = (self.core.own_checkpoints(), manifest.job.clone());
        let newest = off_thread(move || Checkpoint::open_for(&folder, &job)).await.ok()?;
        (newest.path() == resumed && newest.manifest().same_except_files(manifest)).then_some(())?;
        let newest = self.verify(newest).await.ok()?;
        self.core.state.borrow_mut().run.saves.last = Some(resumed);
        Some(newest)
    }

    /// Makes an identical earlier checkpoint the one that the run ends with.
    async fn end_with(&self, mut twin: Checkpoint, occasion: Occasion) -> Option<PathBuf> {
        (occasion != Occasion::Period).then_some(())?;
        let path = twin.path().to_owned();
        self.core.durable().await;
        match off_thread(move || twin.keep_for_good().map(|()| twin)).await {
            Ok(twin) => self.remove_surplus(&twin, occasion).await,
            Err(error) => tracing::warn!("the last checkpoint still counts as periodic: {error}"),
        }
        Some(path)
    }

    /// Reads every file back, on one core while training needs the others.
    async fn verify(&self, checkpoint: Checkpoint) -> Result<Checkpoint, String> {
        let verify = if self.core.planner.borrow().is_ending() {
            Checkpoint::verify_on_all_cores
        } else {
            Checkpoint::verify
        };
        off_thread(move || verify(&checkpoint).map(|()| checkpoint)).await
    }

    /// Makes the next save a full one rather than an increment. False if this one was full.
    fn break_off_series(&self) -> bool {
        let last = self.core.state.borrow_mut().run.saves.last_own.take();
        last.is_some() && self.core.stored.job.checkpoints.increments > 0
    }

    async fn commit(
        &self,
        (pending, mut manifest): Written,
        occasion: Occasion,
    ) -> Result<Checkpoint, String> {
        self.core.state.borrow_mut().run.saves.count += 1;
        manifest.lineage = self.core.stored.lineage.at(self.core.state.borrow().run.saves.count);
        manifest.is_periodic = occasion == Occasion::Period;
        self.core.durable().await;
        let saved = off_thread(move || Checkpoint::open(&pending.commit(&manifest)?)).await?;
        let (path, step) = (saved.path().to_owned(), saved.manifest().position.step);
        self.core.record(Event::CheckpointSaved { path: path.clone(), step });
        self.core.note_step(step);
        let is_own = path.parent() == Some(&self.core.own_checkpoints());
        self.core.state.borrow_mut().run.saves.add(path, is_own);
        Ok(saved)
    }

    /// Removes the checkpoints beyond `checkpoint.keep`, once `newest` is known to be readable.
    async fn remove_surplus(&self, newest: &Checkpoint, occasion: Occasion) {
        if occasion == Occasion::Request
            || newest.path().parent() != Some(&self.core.own_checkpoints())
        {
            return;
        }
        self.core.durable().await;
        // Servers that are not ready may be filling their shards from one of the old checkpoints.
        if !self.core.planner.borrow().is_ready() {
            return;
        }
        let (newest, policy) = (newest.clone(), self.core.stored.job.checkpoints.clone());
        let mut saved = self.core.state.borrow().run.saves.kept.clone();
        let remove = move || {
            newest.remove_surplus(&policy, occasion == Occasion::Completion).map(|()| {
                saved.retain(|path| path.exists());
                saved
            })
        };
        match off_thread(remove).await {
            Ok(saved) => self.core.state.borrow_mut().run.saves.kept = saved,
            Err(error) => tracing::warn!("cannot remove an old checkpoint: {error}"),
        }
    }
}
