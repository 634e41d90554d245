//! Brings a job's logs, events and checkpoints from its master's pod to the user's machine.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use sateen_checkpoint::{Checkpoint, Pending};
use sateen_job_folder::read_versioned;
use sateen_machine::at_path;
use sateen_model::{ContainerId, Error, Refusal};
use sateen_spec::VOLUME;
use sateen_status::{JobState, Status};
use sateen_wire::{CallError, off_thread};
use tokio::time::{Instant, sleep};

use super::{KubernetesSite, OUTAGE_LIMIT, RemoteState};
use crate::kubernetes::Deployment;
use crate::kubernetes::agent::AgentLink;

const LOCK_POLL: Duration = Duration::from_millis(20);

/// Locks a file without blocking, since another task of this thread may hold the lock.
async fn lock(path: &Path) -> io::Result<File> {
    let file = File::create(path).map_err(at_path(path))?;
    loop {
        match file.try_lock() {
            Err(TryLockError::WouldBlock) => sleep(LOCK_POLL).await,
            outcome => return outcome.map(|()| file).map_err(|error| at_path(path)(error.into())),
        }
    }
}

/// Removes the checkpoints in `folder` that are older than `newest`. Their names sort by age.
pub(super) async fn remove_older(
    link: &AgentLink,
    folder: &Path,
    newest: &Path,
) -> Result<(), CallError> {
    let listed = link.list(folder).await?;
    let is_whole = |name: &&std::ffi::OsStr| !name.as_encoded_bytes().starts_with(b".");
    let all =
        BTreeSet::from_iter(listed.keys().filter_map(|path| path.iter().next().filter(is_whole)));
    for older in all.into_iter().map(|name| folder.join(name)).filter(|it| **it < *newest) {
        link.remove(&older).await?;
    }
    Ok(())
}

impl KubernetesSite {
    async fn lock_copies(&self) -> io::Result<File> {
        lock(&self.dir.root().join("copying")).await
    }

    /// Caches a status for when the master is away. [`Self::collect_and_remove`] stores the last.
    pub(super) async fn remember(&self, status: &Status) -> io::Result<()> {
        let _alone = self.lock_copies().await?;
        if status.state.is_final() || self.dir.has_ended() {
            return Ok(());
        }
        // Without a volume, the checkpoint would be lost with the pod.
        let has_volume =
            self.dir.stored_job()?.job.kubernetes.is_some_and(|it| it.volume.is_some());
        let checkpoint = status.checkpoint.clone().filter(|_| has_volume);
        self.dir.set_status(&Status { checkpoint, ..status.clone() })
    }

    pub(super) async fn copy_journals(
        &self,
        link: &AgentLink,
        wanted: &dyn Fn(&ContainerId) -> bool,
    ) -> Result<(), CallError> {
        let _alone = self.lock_copies().await.map_err(|it| Refusal::Failed(it.to_string()))?;
        // After the job's end the copies are the only ones, so no removal may be mirrored.
        if self.dir.has_ended() {
            return Ok(());
        }
        let is_wanted = |path: &Path| {
            let (folder, stem) =
                (path.parent().unwrap_or(path), path.file_stem().unwrap_or_default());
            match Vec::from_iter(folder.iter().filter_map(|part| part.to_str()))[..] {
                [] => stem == "events" || stem == "history",
                ["containers", group, instance] => {
                    stem == "log"
                        && instance.parse().is_ok_and(|it| wanted(&ContainerId::new(group, it)))
                }
                _ => false,
            }
        };
        link.mirror(&self.theirs.run(), &self.dir.run(), is_wanted).await
    }

    /// Copies a checkpoint from the master's pod, verifies it, and then names it. Returns its path.
    pub(super) async fn copy_checkpoint(
        &self,
        theirs: &Path,
        own: Pending,
    ) -> Result<PathBuf, Error> {
        let fetch = async |link: &AgentLink| {
            for name in
                link.list(theirs).await?.keys().filter(|name| !own.path().join(name).exists())
            {
                link.fetch(&theirs.join(name), &own.path().join(name)).await?;
            }
            Ok(())
        };
        let failed =
            |why: String| Error::failed(format!("{} could not be copied: {why}", theirs.display()));
        self.with_link(fetch).await.map_err(|error| failed(error.to_string()))?;
        let commit = move || {
            let copy = Checkpoint::open(own.path())?;
            copy.verify().and_then(|()| own.commit(copy.manifest()))
        };
        off_thread(commit).await.map_err(failed)
    }

    /// Copies what a job has left, and removes the job from the cluster. With `force`, the job need
    /// not have ended, and whatever cannot be copied is given up.
    pub(super) async fn collect_and_remove(
        &self,
        force: bool,
        warn: &dyn Fn(String),
    ) -> Result<(), Error> {
        let _alone = lock(&self.dir.lock_file()).await?;
        let began = Instant::now();
        let is_due = async |state: RemoteState| match () {
            () if force || !state.goes_on() => Ok(Some(state)),
            () if began.elapsed() < OUTAGE_LIMIT => Ok(None),
            () => {
                Err(Error::failed("the master's pod does not answer; the job stays in the cluster"))
            }
        };
        let state = self.until(is_due).await?;
        if !matches!(state, RemoteState::Collected) {
            let mut status = self.recorded_status(None).await?;
            if let Some(link) = state.link() {
                match self.copy_all(link, &mut status, warn).await {
                    Err(error) if force => warn(error.to_string()),
                    Err(error) => {
                        return Err(Error::failed(format!(
                            "{error}; the job stays in the cluster"
                        )));
                    }
                    Ok(()) => {}
                }
            }
            match &state {
                _ if status.state.is_final() => {}
                RemoteState::Lost(why) => status.give_up(JobState::Failed, Some((*why).into())),
                _ => status.give_up(JobState::Stopped, None),
            }
            let _after_all_copies = self.lock_copies().await?;
            self.dir.set_status(&status)?;
            if let RemoteState::Ended(link) = &state {
                // If this fails, the job's next run removes the folder.
                let _ = link.remove(&self.theirs.run()).await;
            }
        }
        self.remove().await
    }

    /// Removes this run from the cluster, and leaves any later run alone.
    pub(super) async fn remove(&self) -> Result<(), Error> {
        let file = self.dir.deployment_file();
        let stored = read_versioned::<Deployment>(&file);
        if stored.is_ok_and(|it| it.home() == self.objects.deployment.home()) {
            self.objects.remove().await?;
            fs::remove_file(&file).map_err(at_path(&file))?;
        }
        Ok(())
    }

    async fn copy_all(
        &self,
        link: &AgentLink,
        status: &mut Status,
        warn: &dyn Fn(String),
    ) -> Result<(), Error> {
        *status = self.recorded_status(Some(link)).await?;
        self.copy_journals(link, &|_| true).await?;
        let job = self.dir.stored_job()?.job;
        let folder = self.dir.checkpoints_of(&job);
        let stays = folder.starts_with(VOLUME);
        if let Some(last) =
            status.checkpoint.clone().filter(|last| !stays || last.starts_with(self.theirs.root()))
        {
            let folder = if stays { self.dir.checkpoints() } else { folder };
            let pending = Pending::begin(&folder).map_err(Error::failed)?;
            let copy = status.checkpoint.insert(self.copy_checkpoint(&last, pending).await?);
            if status.state == JobState::Completed {
                Checkpoint::open(copy)
                    .and_then(|copy| copy.remove_surplus(&job.checkpoints, true))
                    .unwrap_or_else(|error| warn(error.to_string()));
            }
        }
        Ok(())
    }
}
