//! One launch, from creating its pod to deleting it.

mod conversation;
mod watching;

use std::cell::{Cell, RefCell};
use std::net::IpAddr;
use std::path::PathBuf;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{fs, io};

use sateen_job_folder::{read_versioned, write_versioned};
use sateen_journal::JournalReader;
use sateen_machine::at_path;
use sateen_model::{ANY_NODE, LaunchId};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};
use tokio::task::{spawn_blocking, spawn_local};
use tokio::time::{sleep, timeout};

use super::api::{Api, Error, Kind};
use super::{Channel, Kubernetes};
use crate::local::log_of;
use crate::{Exit, Launch, LogLine, Progress, Signal};

/// The pause after a failed call to the API server.
const API_PAUSE: Duration = Duration::from_secs(2);
/// The time limit for the agent to kill its container. After that, the node is considered lost.
const KILL_LIMIT: Duration = Duration::from_secs(3);
/// How long to wait for the API server to confirm what the agent has said, or the reverse.
const CONFIRM_LIMIT: Duration = Duration::from_millis(500);
/// Enough of a log's end to hold its last line.
const TAIL_BYTES: u64 = 128 << 10;

const RECORD: &str = "pod.json";

/// The record of a container's latest launch. It is written once the pod exists and before anything
/// runs in it, so that no later master mistakes a deleted pod for one that is yet to be created.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    launch: u64,
    exit: Option<Exit>,
}

pub(super) struct PodLaunch<'a> {
    cluster: &'a Kubernetes,
    which: &'a LaunchId,
    /// The node to pin the pod to. `None` leaves the choice to the scheduler.
    node: Option<&'a str>,
    launch: &'a Launch,
    tell: &'a dyn Fn(Progress),
    name: String,
    channel: Rc<Channel>,
    log: PathBuf,
    /// The time of the last line in `log`.
    logged: RefCell<String>,
    address: watch::Sender<Option<IpAddr>>,
    removal: watch::Sender<Option<String>>,
    is_started: Cell<bool>,
    is_evicted: Cell<bool>,
    /// Held while the record is written.
    recording: Arc<Mutex<()>>,
}

impl<'a> PodLaunch<'a> {
    pub(super) fn new(
        cluster: &'a Kubernetes,
        which: &'a LaunchId,
        node: &'a str,
        launch: &'a Launch,
        tell: &'a dyn Fn(Progress),
    ) -> Self {
        Self {
            cluster,
            which,
            node: Some(node).filter(|&node| node != ANY_NODE),
            launch,
            tell,
            name: cluster.deployment.pod(which),
            channel: cluster.channel(which),
            log: log_of(&cluster.dir.containers(), &which.id),
            logged: RefCell::default(),
            address: watch::Sender::default(),
            removal: watch::Sender::default(),
            is_started: Cell::new(false),
            is_evicted: Cell::new(false),
            recording: Arc::default(),
        }
    }

    fn record_file(&self) -> PathBuf {
        self.log.with_file_name(RECORD)
    }

    /// Writes the record on a blocking thread. Writes keep their order even if one is not awaited.
    async fn record(&self, exit: Option<Exit>) -> io::Result<()> {
        self.log.parent().map_or(Ok(()), fs::create_dir_all).map_err(at_path(&self.log))?;
        let (file, record) = (self.record_file(), Record { launch: self.which.launch, exit });
        let turn = self.recording.clone().lock_owned().await;
        spawn_blocking(move || (write_versioned(&file, &record), drop(turn)).0).await?
    }

    pub(super) async fn run(self) -> Exit {
        let Record { launch, exit } = read_versioned(&self.record_file()).unwrap_or_default();
        if launch > self.which.launch {
            return Exit::Lost;
        }
        let exists = launch == self.which.launch;
        let (exit, is_silent) = match exit.filter(|_| exists) {
            Some(exit) => (exit, false),
            None => tokio::select! {
                exit = self.live(exists) => (exit.clone(), matches!(exit, Exit::Removed(_))),
                () = self.killed() => (Exit::Signal(rustix::process::Signal::KILL.as_raw()), self.is_started.get()),
            },
        };
        if let Err(error) = self.record(Some(exit.clone())).await {
            tracing::warn!("cannot record the end of {}: {error}", self.name);
        }
        // A failover must not wait for the API server, and the job's end should find no pod left.
        let deleted = spawn_local(delete(self.cluster.api.clone(), self.name.clone(), is_silent));
        let _ = timeout(CONFIRM_LIMIT, deleted).await;
        exit
    }

    /// Returns after a kill order: at once before the start, or else after the agent's time limit.
    async fn killed(&self) {
        let mut signal = self.channel.signal.subscribe();
        drop(signal.wait_for(|&it| it == Some(Signal::Kill)).await);
        if self.is_started.get() {
            sleep(KILL_LIMIT).await;
        }
    }

    fn hold(&self, why: String) {
        if !self.is_started.get() {
            (self.tell)(Progress::Held(why));
        }
    }

    async fn live(&self, exists: bool) -> Exit {
        if exists {
            let last = JournalReader::recent(&self.log, TAIL_BYTES).ok();
            let last = last.and_then(|mut log| std::iter::from_fn(|| log.read::<LogLine>()).last());
            self.logged.replace(last.map(|line| line.time).unwrap_or_default());
        } else if let Err(why) = self.create().await {
            return Exit::NotStarted(why);
        }
        let mut attend = std::pin::pin!(self.attend(exists));
        let exit = tokio::select! {
            exit = &mut attend => return exit,
            exit = self.watch() => exit,
        };
        // A pod that was deleted by force keeps running for a moment.
        self.channel.signal.send_replace(Some(Signal::Kill));
        let is_linked = self.channel.link.borrow().is_some();
        if is_linked {
            let _ = timeout(CONFIRM_LIMIT, attend).await;
        }
        exit
    }

    async fn create(&self) -> Result<(), String> {
        let pod = self.cluster.manifests().pod(self.which, self.node);
        self.hold("its pod is being created".into());
        loop {
            match self.cluster.api.create(Kind::POD, &pod).await {
                Err(error) if error.is(Error::INVALID) || error.is(Error::BAD_REQUEST) => {
                    return Err(error.to_string());
                }
                // Retries on errors such as an exceeded quota. An existing pod is ours.
                Err(error) if !error.is(Error::EXISTS) => {
                    self.hold(format!("its pod cannot be created: {error}"))
                }
                _ => return self.record(None).await.map_err(|error| error.to_string()),
            }
            sleep(API_PAUSE).await;
        }
    }
}

/// Deletes the pods whose launches an earlier master has seen end.
pub(super) fn delete_leftovers(cluster: &Kubernetes) {
    for id in cluster.job.all_groups().flat_map(|group| cluster.local.known_of(&group.name)) {
        let file = log_of(&cluster.dir.containers(), &id).with_file_name(RECORD);
        let Record { launch, exit } = read_versioned(&file).unwrap_or_default();
        let (prefix, first_open) =
            (cluster.deployment.pod_prefix(&id), launch + u64::from(exit.is_some()));
        for name in cluster.pods.names_from(&prefix) {
            if name[prefix.len()..].parse().is_ok_and(|own: u64| own < first_open) {
                spawn_local(delete(cluster.api.clone(), name, false));
            }
        }
    }
}

/// Deletes a pod, retrying for as long as the master lives, since the pod holds its resources. A
/// pod that `is_silent` is deleted by force, since a lost node would never confirm its end.
async fn delete(api: Api, name: String, is_silent: bool) {
    while let Err(error) = api.delete(Kind::POD, &name, Some(u32::from(!is_silent))).await {
        tracing::debug!("cannot delete the pod {name}: {error}");
        sleep(API_PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::kubernetes::pods::DELETED;

    #[test]
    fn a_released_record_opens() {
        let fixture = PathBuf::from("../../../tests/fixtures/released/pod-1.json");
        let Record { launch, exit } = read_versioned(&fixture).unwrap();
        assert_eq!((launch, exit), (5, Some(Exit::Removed(DELETED.into()))));
    }
}
