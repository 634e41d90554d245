//! The master's part in saving a checkpoint.

use std::path::{Path, PathBuf};

use sateen_cluster::Cluster;
use sateen_model::{Mode, Position};
use sateen_params::checkpoint::{Contents, Manifest, Pending, prune};
use sateen_spec::ActivePlugin;
use sateen_wire::HoldStub;

use crate::Event;
use crate::master::{Master, off_thread};
use crate::servers::{ANSWER_LIMIT, each};

impl<C: Cluster> Master<C> {
    /// Adds a checkpoint to `folder`, and returns its path.
    pub(crate) async fn save(&self, folder: &Path) -> Result<PathBuf, String> {
        let _alone = self.steady().await.map_err(|refusal| refusal.to_string())?;
        self.commit(self.write(folder).await?).await
    }

    pub(crate) fn own_checkpoints(&self) -> PathBuf {
        self.stored.job.checkpoints.dir.clone().unwrap_or_else(|| self.dir.checkpoints())
    }

    /// A resume has no optimizer to fall back to, so it must not get one that has faulted.
    async fn write(&self, folder: &Path) -> Result<(Pending, Manifest), String> {
        loop {
            let written = self.write_once(folder).await?;
            if !self.catch_up().await.map_err(|refusal| refusal.to_string())? {
                return Ok(written);
            }
        }
    }

    async fn write_once(&self, folder: &Path) -> Result<(Pending, Manifest), String> {
        let (job, plugins) = (&self.stored.job, self.book.borrow().plugins.clone());
        let (folder, dir, held) = (folder.to_owned(), self.dir.clone(), plugins.clone());
        let pending = off_thread(move || {
            let pending = Pending::begin(&folder)?;
            let add = |(_, _, it): (_, _, &ActivePlugin)| {
                pending.add_plugin(it, &dir.plugin_file(&it.digest))
            };
            held.iter().try_for_each(add).map(|()| pending)
        })
        .await?;

        let stubs = self.stubs().await.map_err(|refusal| refusal.to_string())?;
        let holds = stubs.iter().map(|stub| stub.hold(self.tenure.epoch));
        let holds = each(ANSWER_LIMIT, holds).await.map_err(|failure| failure.to_string())?;
        let Position { step, trainers } = agree(job.mode, holds.iter().map(HoldStub::position));
        let shares =
            each(job.timeout, holds.iter().map(|hold| hold.save(pending.path(), step))).await;
        drop(holds);

        let mut contents = Contents::default();
        for share in shares.map_err(|failure| failure.to_string())? {
            contents.merge(serde_json::from_slice(&share).map_err(|error| error.to_string())?);
        }
        let declared = job.uses().map(|(role, name, it)| (role.key(name), it.clone())).collect();
        let (job, seed) = (job.name.clone(), job.seed);
        Ok((pending, Manifest { job, step, trainers, seed, plugins, declared, contents }))
    }

    async fn commit(&self, (pending, manifest): (Pending, Manifest)) -> Result<PathBuf, String> {
        let step = manifest.step;
        self.durable().await;
        let path = off_thread(move || pending.commit(&manifest)).await?;
        self.record(Event::CheckpointSaved { path: path.clone(), step });
        self.step.update(|known| known.max(step));
        self.book.borrow_mut().tally.checkpoint = Some(path.clone());
        Ok(path)
    }

    /// Saves to the job's own folder of checkpoints, as it ends.
    pub(crate) async fn save_last(&self, completed: bool) -> Result<(), String> {
        let _alone = self.steady().await.map_err(|refusal| refusal.to_string())?;
        let (job, stored) = (&self.stored.job, &self.stored);
        let save = async |folder: &Path| {
            let (pending, manifest) = self.write(folder).await?;
            let trained =
                manifest.step > stored.start.step || manifest.updates() != stored.start_updates;
            // Otherwise it would only hide the last checkpoint that is worth resuming.
            if completed || trained {
                self.commit((pending, manifest)).await.map(Some)
            } else {
                Ok(None)
            }
        };
        let fallback = self.dir.checkpoints();
        let folder = self.own_checkpoints();
        if let Err(error) = save(&folder).await {
            let rescue =
                if folder == fallback { None } else { save(&fallback).await.unwrap_or(None) };
            let rescue = rescue.map(|path| format!("; it is in {} instead", path.display()));
            return Err(format!(
                "the last checkpoint could not be saved: {error}{}",
                rescue.unwrap_or_default()
            ));
        }
        // A run that broke off must not cost the model of one that completed.
        if let Some(keep) = job.checkpoints.keep.filter(|_| completed) {
            let name = job.name.clone();
            self.durable().await;
            if let Err(error) = off_thread(move || prune(&folder, &name, keep as usize)).await {
                tracing::warn!("cannot remove an old checkpoint: {error}");
            }
        }
        Ok(())
    }
}

/// The position of a checkpoint, from those at which the servers are held.
fn agree<'a>(mode: Mode, held: impl Iterator<Item = &'a Position>) -> Position {
    if mode == Mode::Sync {
        // A step that one server has closed is one that all can.
        return Position { step: held.map(|it| it.step).max().unwrap_or(0), trainers: Vec::new() };
    }
    // There is no such moment here, so this only says what the checkpoint holds at least.
    let least = |a: Position, b: Position| Position {
        step: a.step.min(b.step),
        trainers: a.trainers.into_iter().zip(b.trainers).map(|(a, b)| a.min(b)).collect(),
    };
    held.cloned().reduce(least).unwrap_or_default()
}
