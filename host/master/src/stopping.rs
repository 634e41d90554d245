//! Stopping a job from outside, whatever is left of its masters.

use std::fs;
use std::time::Duration;

use futures::future::join_all;
use sateen_cluster::{Cluster, Signal};
use sateen_model::LaunchId;
use sateen_spec::{SERVERS, read_versioned, write_versioned};
use sateen_wire::Command;
use tokio::time::timeout;

use crate::control::has_ended;
use crate::{Control, Error, JobState, Role, Status, reserve, staging, stores};

/// For a master to kill the job itself, which lets it tell the handlers and record the end.
const FORCE_LIMIT: Duration = Duration::from_secs(10);
pub(crate) const ASK_EVERY: Duration = Duration::from_secs(2);

impl Control {
    /// Returns when no process of the job is left. With `force`, they are killed and nothing is saved.
    pub async fn stop(&self, force: bool, warn: impl Fn(String)) -> Result<(), Error> {
        if let Some(remote) = &self.remote {
            match force {
                true => drop(timeout(FORCE_LIMIT, self.ask_to_stop(true)).await),
                false => self.stop_in_order().await?,
            }
            return remote.collect(force, &warn).await;
        }
        self.masters().iter().for_each(|id| self.cluster.wake_shim(id));
        if !force {
            self.stop_in_order().await?;
            self.rescue().await?;
        } else if !matches!(timeout(FORCE_LIMIT, self.ask_to_stop(true)).await, Ok(Ok(()))) {
            self.kill_masters().await;
        }
        self.clean_up(force, warn).await
    }

    /// Returns when no master is left, and fails if for too long there is none that leads.
    pub async fn stop_in_order(&self) -> Result<(), Error> {
        self.ask_to_stop(false).await.map_err(|error| {
            let name = self.dir.name();
            Error::failed(format!(
                "{error}; `sateen stop {name} --force` would kill the job, without a checkpoint"
            ))
        })
    }

    async fn ask_to_stop(&self, force: bool) -> Result<(), Error> {
        if let Some(remote) = &self.remote {
            return remote.ask_to_stop(self, force).await;
        }
        // Again and again, which changes nothing and shows that a master is at work.
        while self.is_supervised() {
            match self.command(&Command::Stop { force }).await {
                Err(error) if self.is_supervised() && !has_ended(&self.dir) => return Err(error),
                _ => drop(timeout(ASK_EVERY, self.ended()).await),
            }
        }
        Ok(())
    }

    /// Where all masters have died, tries to have a new one stop the job in order, so that what it
    /// has learned is saved and its end is recorded. It fails if servers are left with the model.
    pub async fn rescue(&self) -> Result<(), Error> {
        if self.remote.is_some() || has_ended(&self.dir) {
            return Ok(());
        }
        reserve::release_if_full(&self.dir);
        let lock = self.dir.lock()?;
        let launch = async {
            let _lock = lock;
            let is_due = !has_ended(&self.dir) && !self.is_supervised();
            if is_due {
                self.launch_master(&self.dir.stored_job()?.job, Role { slot: 0, rescues: true })
                    .await?;
            }
            std::io::Result::Ok(is_due)
        };
        let stopped = match launch.await {
            Ok(true) => self.stop_in_order().await,
            Ok(false) => return Ok(()),
            Err(_) => Ok(()),
        };
        if !self.cluster.running().iter().any(|which| which.id.group == SERVERS) {
            if stopped.is_err() {
                self.kill_masters().await;
            }
            return Ok(());
        }
        let name = self.dir.name();
        stopped.and(Err(Error::failed(format!(
            "no master could save the model, so the servers run on; see `sateen logs {name} master`. \
             `sateen stop {name} --force` would kill the job, without a checkpoint"
        ))))
    }

    async fn end_all(&self, all: &[LaunchId], signal: Signal) {
        all.iter().for_each(|which| self.cluster.signal(which, signal));
        join_all(all.iter().map(|which| self.cluster.wait(which))).await;
    }

    async fn kill_masters(&self) {
        let masters = Vec::from_iter(self.masters().iter().map(|id| self.cluster.latest(id)));
        self.end_all(&masters, Signal::Kill).await;
    }

    /// Does what no master did.
    async fn clean_up(&self, force: bool, warn: impl Fn(String)) -> Result<(), Error> {
        // Keeps a new run of the job out. One that has begun already is not ours to end.
        let lock = self
            .dir
            .lock()
            .inspect_err(|error| warn(format!("cannot keep a new run out: {error}")));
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
        reserve::release(&self.dir);
        stores::remove(&self.dir).await.unwrap_or_else(|error| warn(error.to_string()));
        let mut status: Status = read_versioned(&self.dir.status_file())?;
        if !status.state.is_final() {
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
