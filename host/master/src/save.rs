//! The master's part in saving a checkpoint.

use std::path::{Path, PathBuf};

use sateen_cluster::Cluster;
use sateen_model::Mode;
use sateen_params::checkpoint::{Contents, Manifest, Pending, prune};
use sateen_wire::HoldStub;
use tokio::task::spawn_blocking;

use crate::master::Master;
use crate::servers::{ANSWER_LIMIT, MASTER_EPOCH, each};

impl<C: Cluster> Master<C> {
    /// Adds a checkpoint to `folder`, and returns its path.
    pub(crate) async fn save(&self, folder: &Path) -> Result<PathBuf, String> {
        let _alone = self.saving.lock().await;
        let (job, servers) =
            (&self.stored.job, self.servers.get().ok_or("the servers are not ready")?);
        let folder = folder.to_owned();
        let pending = off_thread(move || Pending::begin(&folder)).await?;

        let holds = servers.stubs.iter().map(|stub| stub.hold(MASTER_EPOCH));
        let holds = each(ANSWER_LIMIT, holds).await.map_err(|failure| failure.to_string())?;
        let steps = holds.iter().map(HoldStub::step);
        // In sync mode, a step that one server has closed is one that all can. In the others there
        // is no such moment, and the step only says what the checkpoint holds at least.
        let step = if job.mode == Mode::Sync { steps.max() } else { steps.min() }.unwrap_or(0);
        let shares =
            each(job.timeout, holds.iter().map(|hold| hold.save(pending.path(), step))).await;
        drop(holds);

        let mut contents = Contents::default();
        for share in shares.map_err(|failure| failure.to_string())? {
            contents.merge(serde_json::from_slice(&share).map_err(|error| error.to_string())?);
        }
        let optimizers = self.stored.optimizers.clone();
        let manifest =
            Manifest { job: job.name.clone(), step, seed: job.seed, optimizers, contents };
        let path = off_thread(move || pending.commit(&manifest)).await?;
        tracing::info!("saved the checkpoint {}", path.display());
        self.step.update(|known| known.max(step));
        self.checkpoint.replace(Some(path.clone()));
        Ok(path)
    }

    /// Saves to the job's own folder of checkpoints, as it ends.
    pub(crate) async fn save_last(&self, even_without_steps: bool) -> Result<(), String> {
        let job = &self.stored.job;
        self.refresh_step().await;
        if !even_without_steps && self.step.get() == self.stored.first_step {
            // It would only hide the last checkpoint that is worth resuming.
            return Ok(());
        }
        let fallback = self.dir.checkpoints();
        let folder = job.checkpoints.dir.clone().unwrap_or_else(|| fallback.clone());
        if let Err(error) = self.save(&folder).await {
            let rescue = if folder == fallback { None } else { self.save(&fallback).await.ok() };
            let rescue = rescue.map(|path| format!("; it is in {} instead", path.display()));
            return Err(format!(
                "the last checkpoint could not be saved: {error}{}",
                rescue.unwrap_or_default()
            ));
        }
        if let Some(keep) = job.checkpoints.keep {
            let name = job.name.clone();
            if let Err(error) = off_thread(move || prune(&folder, &name, keep as usize)).await {
                tracing::warn!("cannot remove an old checkpoint: {error}");
            }
        }
        Ok(())
    }
}

/// A slow disk must not keep the master from answering.
async fn off_thread<T: Send + 'static, E: ToString>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, String> {
    spawn_blocking(|| work().map_err(|error| error.to_string()))
        .await
        .map_err(|error| error.to_string())?
}
