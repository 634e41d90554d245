//! One launch, from creating its pod to deleting it.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::rc::Rc;
use std::time::Duration;
use std::{fs, io};

use sateen_model::{LaunchId, Refusal};
use sateen_spec::{
    JournalReader, JournalWriter, SERVERS, at_path, read_versioned, write_versioned,
};
use sateen_wire::{CallError, PodStub};
use serde::{Deserialize, Serialize};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use super::api::{Api, Error, Kind};
use super::pods::{DELETED, Pod, Stage};
use super::{Kubernetes, Line};
use crate::local::log_of;
use crate::pod::{Call, Link, News, PORT, layout};
use crate::{Exit, Launch, LogLine, Progress, Signal};

/// After a call to the API server has failed.
const API_PAUSE: Duration = Duration::from_secs(2);
/// After the pod's first process did not answer.
const LINK_PAUSE: Duration = Duration::from_millis(200);
/// A volume that is being bound, or a pod that is just leaving, makes the scheduler refuse for a moment.
const SCHEDULING_LIMIT: Duration = Duration::from_secs(5);
/// For the first process to kill its container. After that the node is taken for lost.
const KILL_LIMIT: Duration = Duration::from_secs(3);
/// For the API server to confirm what the first process has said, and the other way round.
const HEARSAY_LIMIT: Duration = Duration::from_millis(500);
/// A deleted pod that outlasts its grace by this is on a node that is lost.
const OVERDUE: Duration = Duration::from_secs(15);
/// It holds a log's last line.
const TAIL_BYTES: u64 = 128 << 10;

const RECORD: &str = "pod.json";

/// Of a container's latest launch. It is written once the pod exists and before anything runs in it, so
/// that no successor takes a pod that was deleted meanwhile for one that is yet to be created.
#[derive(Default, Serialize, Deserialize)]
struct Record {
    launch: u64,
    exit: Option<Exit>,
}

pub(super) struct Attendance<'a> {
    cluster: &'a Kubernetes,
    which: &'a LaunchId,
    /// `None` leaves it to the scheduler.
    node: Option<&'a str>,
    launch: &'a Launch,
    tell: &'a dyn Fn(Progress),
    name: String,
    line: Rc<Line>,
    log: PathBuf,
    /// The time of the last line that is in it.
    logged: RefCell<String>,
    address: watch::Sender<Option<IpAddr>>,
    removal: watch::Sender<Option<String>>,
    is_started: Cell<bool>,
    is_evicted: Cell<bool>,
}

impl<'a> Attendance<'a> {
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
            node: cluster.deployment.sees_nodes.then_some(node),
            launch,
            tell,
            name: cluster.deployment.pod(which),
            line: cluster.line(which),
            log: log_of(&cluster.dir.containers(), &which.id),
            logged: RefCell::default(),
            address: watch::Sender::default(),
            removal: watch::Sender::default(),
            is_started: Cell::new(false),
            is_evicted: Cell::new(false),
        }
    }

    fn record_file(&self) -> PathBuf {
        self.log.with_file_name(RECORD)
    }

    fn record(&self, exit: Option<Exit>) -> io::Result<()> {
        self.log.parent().map_or(Ok(()), fs::create_dir_all).map_err(at_path(&self.log))?;
        write_versioned(&self.record_file(), &Record { launch: self.which.launch, exit })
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
        if let Err(error) = self.record(Some(exit.clone())) {
            tracing::warn!("cannot record the end of {}: {error}", self.name);
        }
        // A failover must not wait for the API server, and the job's end should find no pod left.
        let deleted = spawn_local(delete(self.cluster.api.clone(), self.name.clone(), is_silent));
        let _ = timeout(HEARSAY_LIMIT, deleted).await;
        exit
    }

    /// Returns when a signal cannot be left to the first process.
    async fn killed(&self) {
        let mut signal = self.line.signal.subscribe();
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
        let mut attend = std::pin::pin!(self.attend());
        let exit = tokio::select! {
            exit = &mut attend => return exit,
            exit = self.watch() => exit,
        };
        // A pod that was deleted by force runs on for a moment.
        self.line.signal.send_replace(Some(Signal::Kill));
        let is_linked = self.line.link.borrow().is_some();
        if is_linked {
            let _ = timeout(HEARSAY_LIMIT, attend).await;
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
                // Such as a quota that is used up. One that exists is from an earlier attempt.
                Err(error) if !error.is(Error::EXISTS) => {
                    self.hold(format!("its pod cannot be created: {error}"))
                }
                _ => return self.record(None).map_err(|error| error.to_string()),
            }
            sleep(API_PAUSE).await;
        }
    }

    /// Returns when the API server says that the pod has ended.
    async fn watch(&self) -> Exit {
        let (pods, mut last) = (&self.cluster.pods, None);
        let (mut refused_since, mut deleted_since) = (None, None);
        loop {
            let changed = pods.changed.notified();
            // The watch may not have seen it yet, so only the API server can say that it is gone.
            let pod = match pods.get(&self.name) {
                Some(pod) => Ok(Some(pod)),
                None => self
                    .cluster
                    .api
                    .get(Kind::POD, &self.name)
                    .await
                    .map(|it| it.map(|it| Rc::new(Pod::from(it)))),
            };
            match pod {
                Ok(None) => {
                    return Exit::Removed(self.removal.borrow().clone().unwrap_or(DELETED.into()));
                }
                Ok(Some(pod)) => {
                    let is_new =
                        !last.replace(pod.clone()).is_some_and(|last| Rc::ptr_eq(&last, &pod));
                    if is_new && let Some(exit) = self.take_in(&pod) {
                        return exit;
                    }
                    let is_overdue = |grace: Duration| {
                        deleted_since.get_or_insert_with(Instant::now).elapsed()
                            > grace.saturating_add(OVERDUE)
                    };
                    if pod.grace.is_some_and(is_overdue) {
                        return Exit::Removed("was lost with its node".into());
                    }
                    match &pod.stage {
                        Stage::Unschedulable(why) if self.node.is_some() => {
                            if refused_since.get_or_insert_with(Instant::now).elapsed()
                                >= SCHEDULING_LIMIT
                            {
                                return Exit::Unscheduled(why.clone());
                            }
                        }
                        _ => refused_since = None,
                    }
                }
                Err(_) => sleep(API_PAUSE).await,
            }
            let _ = timeout(API_PAUSE, changed).await;
        }
    }

    fn take_in(&self, pod: &Pod) -> Option<Exit> {
        if pod.removal.is_some() {
            self.removal.send_replace(pod.removal.clone());
        }
        match &pod.stage {
            Stage::Ended(exit) => return Some(exit.clone()),
            Stage::Running(address) => {
                self.line.revision.set(self.line.revision.get().or(Some(0)));
                self.address.send_replace(Some(*address));
                self.hold("its pod is getting the job's files".into());
            }
            Stage::Unschedulable(why) => self.hold(format!("its pod cannot be scheduled: {why}")),
            Stage::Starting(why) | Stage::Stuck(why) => self.hold(why.clone()),
        }
        None
    }

    /// Returns when the first process says that the container has ended.
    async fn attend(&self) -> Exit {
        let (mut address, mut removal) = (self.address.subscribe(), self.removal.subscribe());
        let exit = loop {
            let known = address.wait_for(Option::is_some).await.ok().and_then(|it| *it);
            let Some(address) = known.map(|ip| SocketAddr::new(ip, PORT).to_string()) else {
                return Exit::Lost;
            };
            let outcome = match PodStub::connect(&address, &self.cluster.credentials).await {
                Ok(stub) => self.converse(&Link(stub)).await,
                // A refusal comes from whoever has the address of a pod that is gone.
                Err(error) => Err(CallError::Lost(error.to_string())),
            };
            self.line.link.take();
            match outcome {
                Ok(exit) => break exit,
                Err(CallError::Refused(why)) if !self.is_started.get() => {
                    break Exit::NotStarted(why.to_string());
                }
                Err(error) => self.hold(format!("its pod does not answer: {error}")),
            }
            sleep(LINK_PAUSE).await;
        };
        if !self.is_evicted.get() && exit != Exit::Lost {
            return exit;
        }
        // Whatever its status, it has not finished its work.
        drop(timeout(HEARSAY_LIMIT, removal.wait_for(Option::is_some)).await);
        let evicted = self.is_evicted.get().then(|| "was evicted by its node".into());
        removal.borrow().clone().or(evicted).map_or(exit, Exit::Removed)
    }

    async fn converse(&self, link: &Link) -> Result<Exit, CallError> {
        let dir = &self.cluster.dir;
        if !link.look().await?.has_job {
            let files =
                Some(layout::files_archive(dir, &self.which.id.group)).filter(|it| it.exists());
            for file in files.into_iter().chain([layout::folder_archive(dir), dir.job_file()]) {
                link.send(&file, &file).await?;
            }
        }
        link.write(&dir.address_file(), self.cluster.address.as_bytes()).await?;
        let mut revisions = self.cluster.revision.subscribe();
        self.furnish(link).await?;
        self.line.link.replace(Some(link.clone()));
        let launch = Call::Launch(self.which.clone(), self.launch.clone().into());
        match link.ask::<Result<u32, Exit>>(&launch, &[]).await? {
            Ok(pid) => (self.tell)(Progress::Started(pid)),
            Err(exit) => return Ok(exit),
        }
        self.is_started.set(true);

        let keep_furnishing = async {
            while revisions.changed().await.is_ok() {
                self.furnish(link).await?;
            }
            std::future::pending::<Result<Infallible, CallError>>().await
        };
        tokio::select! {
            exit = self.follow(link) => exit,
            Err(error) = keep_furnishing => Err(error),
            Err(error) = self.pass_signals(link) => Err(error),
        }
    }

    /// Gives the pod the job's secrets as they are now, and a server's the plugins.
    async fn furnish(&self, link: &Link) -> Result<(), CallError> {
        let (dir, revision) = (&self.cluster.dir, *self.cluster.revision.borrow());
        let secrets = dir.secrets().names();
        for (name, value) in
            secrets.iter().filter_map(|name| Some((name, dir.secrets().get(name)?)))
        {
            link.ask::<()>(&Call::Secret(name.clone()), &value).await?;
        }
        let mut plugins = Vec::new();
        if self.which.id.group == SERVERS {
            let present = link.list(&dir.plugins()).await?;
            plugins.extend(
                fs::read_dir(dir.plugins())
                    .into_iter()
                    .flatten()
                    .flatten()
                    .map(|it| PathBuf::from(it.file_name())),
            );
            plugins.retain(|name| name.extension().is_some_and(|it| it == "wasm"));
            for file in plugins
                .iter()
                .filter(|it| !present.contains_key(*it))
                .map(|it| dir.plugins().join(it))
            {
                // One that is no longer used can go at any time.
                link.send(&file, &file)
                    .await
                    .or_else(|error| if file.exists() { Err(error) } else { Ok(()) })?;
            }
        }
        link.ask::<()>(&Call::Retain { secrets, plugins }, &[]).await?;
        self.line.revision.set(Some(revision));
        self.cluster.caught_up.notify_waiters();
        Ok(())
    }

    async fn pass_signals(&self, link: &Link) -> Result<Infallible, CallError> {
        let (mut signals, mut sent) = (self.line.signal.subscribe(), None);
        loop {
            sent = *signals
                .wait_for(|&due| due != sent)
                .await
                .map_err(|it| Refusal::Failed(it.to_string()))?;
            if let Some(signal) = sent {
                link.ask::<()>(&Call::Signal(signal), &[]).await?;
            }
        }
    }

    async fn follow(&self, link: &Link) -> Result<Exit, CallError> {
        let (after, mut log) =
            (self.logged.borrow().clone(), JournalWriter::open(&self.log, self.launch.logs));
        loop {
            let follow =
                Call::Follow { after: after.clone(), knows_of_eviction: self.is_evicted.get() };
            let News { lines, is_evicted, exit } = link.ask(&follow, &[]).await?;
            for line in lines {
                // A full disk costs log lines, but must not end the container.
                let _ = log.as_mut().map(|log| log.append(&line));
                self.logged.replace(line.time);
            }
            let has_time = *self.line.signal.borrow() != Some(Signal::Kill);
            if is_evicted && !self.is_evicted.replace(true) && has_time {
                (self.tell)(Progress::Evicted);
            }
            if let Some(exit) = exit {
                return Ok(exit);
            }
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

/// It tries for as long as the master lives, since the pod holds its room. A node that is lost would never
/// confirm the end of a pod that `is_silent`.
async fn delete(api: Api, name: String, is_silent: bool) {
    while let Err(error) = api.delete(Kind::POD, &name, Some(u32::from(!is_silent))).await {
        tracing::debug!("cannot delete the pod {name}: {error}");
        sleep(API_PAUSE).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_released_record_opens() {
        let fixture = PathBuf::from("../../tests/fixtures/released/pod-1.json");
        let Record { launch, exit } = read_versioned(&fixture).unwrap();
        assert_eq!((launch, exit), (5, Some(Exit::Removed(DELETED.into()))));
    }
}
