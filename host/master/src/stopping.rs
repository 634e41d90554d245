//! Stopping a job from outside, whatever is left of its masters.

use std::fs::{self, File};

use futures::future::join_all;
use sateen_cluster::{Cluster, Signal};
use sateen_model::LaunchId;
use sateen_spec::{read_versioned, write_versioned};
use sateen_wire::Command;
use tokio::time::timeout;

use crate::control::{ANSWER_LIMIT, has_ended};
use crate::{Control, Error, JobState, Role, Status, staging, stores};

impl Control {
    /// Returns when no process of the job is left. With `force`, they are killed and nothing is saved.
    pub async fn stop(&self, force: bool) -> Result<(), Error> {
        let mut overruled = false;
        if force {
            // A master that answers tells its handlers, and records the end.
            let stopped = async { self.begin_stop(true).await.is_ok() };
            overruled = timeout(ANSWER_LIMIT, stopped).await != Ok(true);
            if overruled {
                self.kill_masters().await;
            }
        } else {
            self.begin_stop(false).await?;
        }
        self.ended().await;
        if !force {
            self.rescue().await;
        }
        self.clean_up(force, overruled).await
    }

    /// Returns once a master has begun to stop the job, or none is left.
    pub async fn begin_stop(&self, force: bool) -> Result<(), Error> {
        match self.command(&Command::Stop { force }).await {
            Err(error) if self.is_supervised() && !has_ended(&self.dir) => {
                Err(Error::failed(format!(
                    "{error}; `sateen stop {} --force` would kill the job, without a checkpoint",
                    self.dir.name()
                )))
            }
            _ => Ok(()),
        }
    }

    /// Where containers have outlived all masters, tries to have a new one stop them in order, so
    /// that what they have learned is saved.
    pub async fn rescue(&self) {
        let launch = async {
            let lock = File::open(self.dir.lock_file())?;
            lock.lock()?;
            let is_due = !has_ended(&self.dir)
                && !self.is_supervised()
                && !self.cluster.running().is_empty();
            if is_due {
                self.launch_master(&self.dir.stored_job()?.job, Role { slot: 0, rescues: true })
                    .await?;
            }
            std::io::Result::Ok(is_due)
        };
        if launch.await.is_ok_and(|launched| launched) && self.begin_stop(false).await.is_err() {
            self.kill_masters().await;
        }
        self.ended().await;
    }

    async fn end_all(&self, all: &[LaunchId], signal: Signal) {
        all.iter().for_each(|which| self.cluster.signal(which, signal));
        join_all(all.iter().map(|which| self.cluster.wait(which))).await;
    }

    async fn kill_masters(&self) {
        let masters = Vec::from_iter(self.masters().iter().map(|id| self.cluster.latest(id)));
        self.end_all(&masters, Signal::Kill).await;
    }

    /// Does what no master did. `overruled` says that the masters were killed for this.
    async fn clean_up(&self, force: bool, overruled: bool) -> Result<(), Error> {
        // Keeps a new run of the job out. One that has begun already is not ours to end.
        let lock = File::open(self.dir.lock_file()).and_then(|lock| lock.lock().map(|()| lock));
        if self.is_supervised() {
            return Ok(());
        }
        let (left, grace) =
            (self.cluster.running(), self.dir.stored_job().map(|it| it.job.longest_grace()));
        if force
            || timeout(grace.unwrap_or_default(), self.end_all(&left, Signal::Terminate))
                .await
                .is_err()
        {
            self.end_all(&left, Signal::Kill).await;
        }
        // Usually these are gone already. The first tells clients that the job is over.
        let _ = (fs::remove_file(self.dir.address_file()), staging::remove(&self.dir));
        let _ = stores::remove(&self.dir).await;
        let mut status: Status = read_versioned(&self.dir.status_file())?;
        if !status.state.is_final() && (overruled || !left.is_empty()) {
            self.do_without_master(&mut status, false);
            if force {
                (status.state, status.reason) = (JobState::Stopped, None);
            }
            write_versioned(&self.dir.status_file(), &status)?;
        }
        drop(lock);
        Ok(())
    }
}
