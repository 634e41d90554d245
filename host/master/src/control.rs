//! A job, running or finished, as the commands see it from outside.

use std::fs::{self, File};
use std::path::{self, Path, PathBuf};
use std::time::Duration;

use futures::future::join_all;
use sateen_cluster::{Cluster, ContainerId, Local, Logs, Signal};
use sateen_model::Refusal;
use sateen_spec::{JobDir, MASTER, read_versioned, suggest};
use sateen_wire::{CallError, MasterStub};
use tokio::time::timeout;

use crate::planner::GRACE;
use crate::{Error, InstanceState, JobState, Status};

/// For what a master answers without waiting on anything but a server's step.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);

/// The master runs under a shim like any container, which keeps its log and shows that it lives.
pub(crate) fn master_id() -> ContainerId {
    ContainerId::new(MASTER, 0)
}

pub struct Control {
    dir: JobDir,
    pub(crate) cluster: Local,
}

impl Control {
    pub(crate) fn new(dir: JobDir, sateen: &Path) -> Self {
        Self { cluster: Local::new(&dir.containers(), sateen), dir }
    }

    /// Waits out a `sateen run` that is setting the job up. `sateen` is this binary.
    pub fn open(dir: JobDir, sateen: &Path) -> Self {
        if let Ok(lock) = File::open(dir.lock_file()) {
            // Without the lock, the worst case is a starting job shown as one without a master.
            let _ = lock.lock_shared();
        }
        Self::new(dir, sateen)
    }

    /// Whether the master lives.
    pub fn is_supervised(&self) -> bool {
        self.cluster.is_watched(&master_id())
    }

    async fn ask<T>(
        &self,
        call: impl AsyncFnOnce(&MasterStub) -> Result<T, CallError>,
    ) -> Option<T> {
        if !self.is_supervised() {
            return None;
        }
        let call = async { call(&MasterStub::connect(&self.dir).await?).await };
        timeout(ANSWER_LIMIT, call).await.ok()?.ok()
    }

    pub async fn status(&self) -> Result<Status, Error> {
        if let Some(json) = self.ask(async |master| master.status().await).await {
            return serde_json::from_str(&json).map_err(Error::failed);
        }
        // In this order, because a master records the job's end before it exits.
        let supervised = self.is_supervised();
        let mut status: Status = read_versioned(&self.dir.status_file())?;
        if !supervised && !status.state.is_final() {
            self.explain_lost_master(&mut status);
        }
        Ok(status)
    }

    fn explain_lost_master(&self, status: &mut Status) {
        let running = self.cluster.running();
        let how = self.cluster.exit(&master_id()).map_or("is gone".into(), |exit| exit.to_string());
        let mut reason = format!("the master {how}");
        if !running.is_empty() {
            reason += &format!("; its containers run on until `sateen stop {}`", status.name);
        }
        (status.state, status.reason) = (JobState::Failed, Some(reason));
        for (name, group) in &mut status.groups {
            for instance in group.instances.iter_mut().filter(|instance| instance.exit.is_none()) {
                let id = ContainerId::new(name, instance.id);
                instance.exit = self.cluster.exit(&id).map(|exit| exit.to_string());
                instance.state = if running.contains(&id) {
                    InstanceState::Running
                } else {
                    InstanceState::Stopped
                };
            }
        }
    }

    /// Returns when the master has ended.
    pub async fn ended(&self) {
        self.cluster.wait(&master_id()).await;
    }

    /// Asks the job to stop. With `force`, its containers are killed and nothing is saved.
    pub async fn begin_stop(&self, force: bool) {
        if self.ask(async |master| master.stop(force).await).await.is_none() {
            self.cluster.signal(&master_id(), if force { Signal::Kill } else { Signal::Terminate });
        }
    }

    /// Once the master has ended, stops whatever it did not.
    pub async fn clean_up(&self, force: bool) {
        let left = self.cluster.running();
        let stop = async |signal: Signal| {
            left.iter().for_each(|id| self.cluster.signal(id, signal));
            join_all(left.iter().map(|id| self.cluster.wait(id))).await
        };
        if force || timeout(GRACE, stop(Signal::Terminate)).await.is_err() {
            stop(Signal::Kill).await;
        }
        // Tells clients that are still retrying that the job is over. Usually it is gone already.
        if !self.is_supervised() {
            let _ = fs::remove_file(self.dir.address_file());
        }
    }

    /// Adds a checkpoint to `folder`, and returns its path.
    pub async fn save(&self, folder: &Path) -> Result<PathBuf, Error> {
        let name = self.dir.name();
        if !self.is_supervised() {
            let last = self.status().await?.checkpoint;
            let last = last.map(|path| format!("; its last checkpoint is {}", path.display()));
            return Err(Error::failed(format!(
                "the job `{name}` is not running{}",
                last.unwrap_or_default()
            )));
        }
        // The servers may first have to start, and an earlier save to end.
        let (folder, limit) =
            (path::absolute(folder)?, self.dir.stored_job()?.job.timeout * 3 + ANSWER_LIMIT);
        let save = async { MasterStub::connect(&self.dir).await?.save(&folder).await };
        match timeout(limit, save).await {
            Ok(Ok(path)) => Ok(path),
            Ok(Err(CallError::Refused(Refusal::Invalid(reason)))) => Err(Error::BadInput(reason)),
            Ok(Err(error)) => Err(Error::failed(format!("the checkpoint was not saved: {error}"))),
            Err(_) => Err(Error::failed(format!(
                "the master of `{name}` did not answer within {limit:?}"
            ))),
        }
    }

    /// The logs of the containers that `wanted` accepts.
    pub fn logs(&self, wanted: impl Fn(&ContainerId) -> bool + 'static) -> Logs {
        self.cluster.logs(wanted)
    }

    /// The logs of `GROUP` or `GROUP/ID`.
    pub fn logs_of(&self, selector: &str) -> Result<Logs, Error> {
        let status: Status = read_versioned(&self.dir.status_file())?;
        let sizes = status
            .groups
            .iter()
            .map(|(name, group)| (name.as_str(), group.expected))
            .chain([(MASTER, 1)]);
        let (name, instance) =
            selector.split_once('/').map_or((selector, None), |(name, id)| (name, Some(id)));
        let Some((_, size)) = sizes.clone().find(|(known, _)| *known == name) else {
            let hint = suggest(name, sizes.map(|(known, _)| known));
            return Err(Error::bad_input(format!("the job has no group `{name}`; {hint}")));
        };
        let number = |id: &str| {
            let unknown = || {
                Error::bad_input(format!(
                    "`{name}` has no instance `{id}`; they go from 0 to {}",
                    size - 1
                ))
            };
            id.parse::<u32>().ok().filter(|&id| id < size).ok_or_else(unknown)
        };
        let (name, instance) = (name.to_owned(), instance.map(number).transpose()?);
        Ok(self.logs(move |id| {
            id.group == name && instance.is_none_or(|wanted| wanted == id.instance)
        }))
    }
}
