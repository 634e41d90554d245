//! A job, running or finished, as the commands see it from outside.

use std::fs::{self, File};
use std::path::Path;
use std::time::Duration;

use futures::future::join_all;
use sateen_cluster::{Cluster, Local, Logs, Signal};
use sateen_model::ContainerId;
use sateen_spec::{JobDir, JournalReader, MASTER, read_versioned};
use sateen_wire::{CallError, Command, MasterStub};
use tokio::time::timeout;

use crate::planner::{unknown_group, unknown_instance};
use crate::{Error, InstanceState, JobState, Status, staging};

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

    pub async fn status(&self) -> Result<Status, Error> {
        let ask = async { MasterStub::connect(&self.dir).await?.status().await };
        if self.is_supervised()
            && let Ok(Ok(json)) = timeout(ANSWER_LIMIT, ask).await
        {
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
        } else if self.dir.staging().exists() {
            reason += &format!("; `sateen stop {}` removes its secrets and files", status.name);
        }
        (status.state, status.reason) = (JobState::Failed, Some(reason));
        for (name, group) in &mut status.groups {
            for instance in group.instances.iter_mut().filter(|instance| !instance.state.is_final())
            {
                let id = ContainerId::new(name, instance.id);
                instance.exit = self.cluster.exit(&id).map(|exit| exit.to_string());
                (instance.ready, instance.pending) = (false, None);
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
        if self.command(&Command::Stop { force }).await.is_err() {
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
        let grace =
            self.dir.stored_job().map(|stored| stored.job.longest_grace()).unwrap_or_default();
        if force || timeout(grace, stop(Signal::Terminate)).await.is_err() {
            stop(Signal::Kill).await;
        }
        // Usually these are gone already. The first tells clients that the job is over.
        if let Ok(lock) = File::open(self.dir.lock_file())
            && lock.try_lock().is_ok()
            && !self.is_supervised()
        {
            let _ = (fs::remove_file(self.dir.address_file()), staging::remove(&self.dir));
        }
    }

    /// Returns once the command has taken effect, with a line for the user.
    pub async fn command(&self, command: &Command) -> Result<String, Error> {
        let name = self.dir.name();
        let job = self.dir.stored_job()?.job;
        if !self.is_supervised() {
            let status = self.status().await?;
            let known = || status.groups.keys().map(String::as_str);
            if let Some(group) = command
                .groups()
                .into_iter()
                .find(|&it| it != MASTER && !known().any(|own| own == it))
            {
                return Err(unknown_group(group, known()).into());
            }
            let last = status.checkpoint.filter(|_| matches!(command, Command::Save(_)));
            let last = last.map(|path| format!("; its last checkpoint is {}", path.display()));
            return Err(Error::failed(format!(
                "the job `{name}` is not running{}",
                last.unwrap_or_default()
            )));
        }
        let limit = ANSWER_LIMIT.saturating_add(match command {
            // The servers may first have to start, and an earlier save to end.
            Command::Save(_) => job.timeout * 3,
            // Containers that it takes away again have their grace after its limit.
            Command::Change { limit, .. } => {
                limit.unwrap_or_else(|| job.change_limit()).saturating_add(job.longest_grace())
            }
            Command::Send { limit, .. } => *limit,
            _ => Duration::ZERO,
        });
        let ask = async { MasterStub::connect_to_command(&self.dir).await?.command(command).await };
        match timeout(limit, ask).await {
            Ok(Ok(line)) => Ok(line),
            Ok(Err(CallError::Refused(refusal))) => Err(refusal.into()),
            Ok(Err(lost)) => {
                Err(Error::failed(format!("the master of `{name}` did not answer: {lost}")))
            }
            Err(_) => Err(Error::failed(format!(
                "the master of `{name}` did not answer within {limit:?}"
            ))),
        }
    }

    /// Reads [`Recorded`](crate::Recorded) events, oldest first.
    pub fn events(&self) -> JournalReader {
        JournalReader::new(&self.dir.events())
    }

    /// The logs of the containers that `wanted` accepts.
    pub fn logs(&self, wanted: impl Fn(&ContainerId) -> bool + 'static) -> Logs {
        self.cluster.logs(wanted)
    }

    /// The logs of a group or one of its instances, which may have been scaled away since.
    pub async fn logs_of(&self, group: &str, instance: Option<u32>) -> Result<Logs, Error> {
        let status = self.status().await?;
        let names = status.groups.keys().map(String::as_str).chain([MASTER]);
        if !names.clone().any(|known| known == group) {
            return Err(unknown_group(group, names).into());
        }
        let launched = self.cluster.known().into_iter().filter(|id| id.group == group);
        let sizes = launched
            .map(|id| id.instance + 1)
            .chain(status.groups.get(group).map(|it| it.expected));
        let size = sizes.max().unwrap_or(0);
        if let Some(unknown) = instance.filter(|&instance| instance >= size) {
            return Err(unknown_instance(group, unknown, size).into());
        }
        let group = group.to_owned();
        Ok(self.logs(move |id| id.group == group && instance.is_none_or(|it| it == id.instance)))
    }
}
