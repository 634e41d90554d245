//! A job, running or finished, as the commands see it from outside.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use futures::future::join_all;
use sateen_cluster::{Local, LogLine, Logs};
use sateen_model::ContainerId;
use sateen_spec::{JobDir, JournalReader, MASTER, read_versioned};
use sateen_wire::{CallError, Command, MasterStub};
use tokio::time::{sleep, timeout};

use crate::planner::{unknown_group, unknown_instance};
use crate::remote::Remote;
use crate::{Error, Status};

/// For what a master answers without waiting on anything but a server's step and the store.
const ANSWER_LIMIT: Duration = Duration::from_secs(5);
/// Between two attempts to reach a master.
const RETRY: Duration = Duration::from_millis(10);

/// Whether a master has recorded the job's end.
pub(crate) fn has_ended(dir: &JobDir) -> bool {
    read_versioned(&dir.status_file()).is_ok_and(|status: Status| status.state.is_final())
}

pub struct Control {
    pub(crate) dir: JobDir,
    pub(crate) cluster: Local,
    /// While anything of the job is on Kubernetes. After that it is like any finished job.
    pub(crate) remote: Option<Remote>,
}

impl Control {
    pub(crate) fn new(dir: JobDir, sateen: &Path) -> Self {
        Self { cluster: Local::new(&dir.containers(), sateen), dir, remote: None }
    }

    /// Waits out a `sateen run` that is setting the job up. `sateen` is this binary.
    pub async fn open(dir: JobDir, sateen: &Path) -> Result<Self, Error> {
        if let Ok(lock) = File::open(dir.lock_file())
            && !dir.deployment_file().exists()
        {
            // Without the lock, the worst case is a starting job shown as one without a master.
            let _ = lock.lock_shared();
        }
        Ok(Self { remote: Remote::open(&dir).await?, ..Self::new(dir, sateen) })
    }

    /// Whether it has a master, or will have one again.
    pub async fn goes_on(&self) -> Result<bool, Error> {
        match &self.remote {
            Some(remote) => remote.goes_on().await,
            None => Ok(self.is_supervised()),
        }
    }

    /// Brings the events and the history up to date for their readers, and the logs that are `wanted`. Returns whether more
    /// may come.
    pub async fn refresh(&self, wanted: &dyn Fn(&ContainerId) -> bool) -> Result<bool, Error> {
        match &self.remote {
            Some(remote) => remote.refresh(wanted).await,
            None => Ok(self.is_supervised()),
        }
    }

    /// After [`Self::ended`]: copies what a job on Kubernetes has left, and removes it from the cluster.
    pub async fn collect(&self, warn: impl Fn(String)) -> Result<(), Error> {
        match &self.remote {
            Some(remote) => remote.collect(false, &warn).await,
            None => Ok(()),
        }
    }

    /// For a new run of the job.
    pub(crate) async fn make_way(&self, warn: &dyn Fn(String)) -> Result<(), Error> {
        if self.goes_on().await? {
            return Err(crate::launch::still_running(self.dir.name(), ""));
        }
        self.collect(warn).await
    }

    pub(crate) fn masters(&self) -> Vec<ContainerId> {
        self.cluster.known_of(MASTER)
    }

    /// Whether a master lives on this machine, or a shim that will start one.
    pub(crate) fn is_supervised(&self) -> bool {
        self.masters().iter().any(|id| self.cluster.is_alive(id))
    }

    /// Connects to the master that leads, and waits while there is hope of one.
    async fn reach(&self) -> Result<MasterStub, CallError> {
        if let Some(remote) = &self.remote {
            return remote
                .reach()
                .await
                .map_err(|error| sateen_model::Refusal::Failed(error.to_string()).into());
        }
        loop {
            match MasterStub::connect_to_command(&self.dir).await {
                Err(CallError::Refused(_)) if self.is_supervised() && !has_ended(&self.dir) => {}
                Err(CallError::Lost(_)) if self.is_supervised() => {}
                outcome => return outcome,
            }
            sleep(RETRY).await;
        }
    }

    /// Makes `call` on one master after another, until one answers. Each must come within `patience`.
    pub(crate) async fn ask<T>(
        &self,
        patience: Duration,
        call: impl AsyncFn(&MasterStub) -> Result<T, CallError>,
    ) -> Result<T, CallError> {
        loop {
            let late = |_| CallError::Lost(format!("{} within {patience:?}", self.absence()));
            match call(&timeout(patience, self.reach()).await.map_err(late)??).await {
                Err(CallError::Lost(_)) => sleep(RETRY).await,
                outcome => return outcome,
            }
        }
    }

    /// For a job that is supervised, where no master answers.
    pub(crate) fn absence(&self) -> String {
        match self.dir.stored_job().ok().and_then(|stored| stored.job.coordination.zookeeper) {
            Some(ensemble) => {
                format!("no master has been elected in ZooKeeper at {}", ensemble.servers)
            }
            None => "no master has taken over".into(),
        }
    }

    pub async fn status(&self) -> Result<Status, Error> {
        if let Some(remote) = &self.remote {
            return remote.status().await;
        }
        let ask = self.ask(ANSWER_LIMIT, async |master| master.status().await);
        if self.is_supervised()
            && let Ok(Ok(json)) = timeout(ANSWER_LIMIT, ask).await
        {
            return serde_json::from_str(&json).map_err(Error::failed);
        }
        // In this order, because a master records the job's end before it exits.
        let supervised = self.is_supervised();
        let mut status: Status = read_versioned(&self.dir.status_file())?;
        if !status.state.is_final() {
            self.do_without_master(&mut status, supervised);
        }
        Ok(status)
    }

    /// Returns when no master is left.
    pub async fn ended(&self) -> Result<(), Error> {
        if let Some(remote) = &self.remote {
            return remote.ended().await;
        }
        while self.is_supervised() {
            join_all(self.masters().iter().map(|id| self.cluster.outlive(id))).await;
        }
        Ok(())
    }

    /// Returns once the command has taken effect, with a line for the user. It outlasts its master.
    pub async fn command(&self, command: &Command) -> Result<String, Error> {
        match &self.remote {
            Some(remote) => {
                remote.command(command, async |command| self.tell_master(command).await).await
            }
            None => {
                crate::reserve::release_if_full(&self.dir);
                self.tell_master(command).await
            }
        }
    }

    async fn tell_master(&self, command: &Command) -> Result<String, Error> {
        let name = self.dir.name();
        let job = self.dir.stored_job()?.job;
        if !self.goes_on().await? {
            let status = self.status().await?;
            let known = || status.groups.keys().map(String::as_str);
            if let Some(group) = command
                .groups()
                .into_iter()
                .find(|&it| it != MASTER && !known().any(|own| own == it))
            {
                return Err(unknown_group(group, known()).into());
            }
            if !has_ended(&self.dir) && self.remote.is_none() {
                return Err(Error::failed(status.reason.unwrap_or_default()));
            }
            let last = status.checkpoint.filter(|_| matches!(command, Command::Save(_)));
            let last = last.map(|path| format!("; its last checkpoint is {}", path.display()));
            return Err(Error::failed(format!(
                "the job `{name}` is not running{}",
                last.unwrap_or_default()
            )));
        }
        let new_pod = job.kubernetes.as_ref().map_or(Duration::ZERO, |_| job.launch_timeout);
        let takeover = job.coordination.takeover_limit() + new_pod;
        let limit = (takeover + ANSWER_LIMIT).saturating_add(match command {
            // The servers may first have to start, and an earlier save to end.
            Command::Save(_) => job.timeout * 3,
            // The same, and then compiling, and the servers' two phases.
            Command::Swap(swap) => job.timeout * 5 + swap.shadow.unwrap_or_default(),
            // Containers that it takes away again have their grace after its limit.
            Command::Change { limit, change } => limit
                .unwrap_or_else(|| job.change_limit(&change.groups()))
                .saturating_add(job.longest_grace()),
            Command::Send { limit, .. } => *limit,
            _ => Duration::ZERO,
        });
        let request = fastrand::u64(..);
        let ask = self.ask(takeover, async |master| master.command(request, command).await);
        match timeout(limit, ask).await {
            Ok(Ok(line)) => Ok(line),
            Ok(Err(CallError::Refused(refusal))) => Err(refusal.into()),
            Ok(Err(lost)) => {
                Err(Error::failed(format!("the master of `{name}` did not answer: {lost}")))
            }
            Err(_) => Err(Error::failed(format!(
                "the master of `{name}` did not answer within {limit:?}; see `sateen status {name}`"
            ))),
        }
    }

    /// Reads [`Recorded`](crate::Recorded) events, oldest first.
    pub fn events(&self) -> JournalReader {
        JournalReader::new(&self.dir.events())
    }

    /// Reads [`Sample`](crate::Sample)s, oldest first.
    pub fn history(&self) -> JournalReader {
        JournalReader::new(&self.dir.history())
    }

    /// The end of a container's log, from about `bytes` of its files.
    pub async fn last_lines(&self, id: &ContainerId, bytes: u64) -> Result<Vec<LogLine>, Error> {
        self.refresh(&|other| other == id).await?;
        Ok(self.cluster.last_lines(id, bytes)?)
    }

    /// The logs of the containers that `wanted` accepts.
    pub fn logs(&self, wanted: impl Fn(&ContainerId) -> bool + 'static) -> Logs {
        self.cluster.logs(wanted)
    }

    /// Checks that there is such a group or instance, which may have been scaled away since.
    pub async fn check_container(&self, group: &str, instance: Option<u32>) -> Result<(), Error> {
        let status = self.status().await?;
        let names = status.groups.keys().map(String::as_str).chain([MASTER]);
        if !names.clone().any(|known| known == group) {
            return Err(unknown_group(group, names).into());
        }
        self.refresh(&|id| id.group == group && instance == Some(id.instance)).await?;
        let launched = self.cluster.known_of(group).into_iter();
        let sizes = launched
            .map(|id| id.instance + 1)
            .chain(status.groups.get(group).map(|it| it.expected));
        let size = sizes.max().unwrap_or(0);
        if let Some(unknown) = instance.filter(|&instance| instance >= size) {
            return Err(unknown_instance(group, unknown, size).into());
        }
        Ok(())
    }
}
