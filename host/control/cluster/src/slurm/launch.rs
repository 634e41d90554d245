//! One launch, from submitting its task to that task's end.

use std::cell::{Cell, RefCell};
use std::convert::Infallible;
use std::io;
use std::rc::Rc;
use std::time::Duration;

use sateen_model::{ANY_NODE, Backoff, LaunchId};
use sateen_wire::CallError;
use tokio::process::Child;
use tokio::sync::{Mutex, Notify};
use tokio::time::{Instant, sleep, timeout};

use super::queue::{Entry, LEAST_AGE, Submitted};
use super::task::{End, Record, TaskLink};
use super::{Channel, IDLE_POLL, Slurm};
use crate::{Exit, Launch, Progress, Signal};

/// Bounds on the pause between two looks at a task that waits or does not answer. It grows with the
/// time that this has lasted.
const SOONEST_POLL: Duration = Duration::from_secs(2);
const LATEST_POLL: Duration = Duration::from_secs(30);
/// A task that has waited this long for the policy's node may start on any.
const PIN_LIMIT: Duration = Duration::from_secs(10);
/// The time limit for a task to kill its container. After that, its node is considered lost.
const KILL_LIMIT: Duration = Duration::from_secs(3);
/// How long to wait for Slurm to say why it has ended a task.
const FATE_LIMIT: Duration = Duration::from_secs(5);
const KILLED: i32 = rustix::process::Signal::KILL.as_raw();

pub(super) struct TaskLaunch<'a> {
    cluster: &'a Slurm,
    which: &'a LaunchId,
    /// The node to ask for. `None` leaves the choice to Slurm.
    node: Option<&'a str>,
    launch: &'a Launch,
    tell: &'a dyn Fn(Progress),
    channel: Rc<Channel>,
    /// Slurm's id of the task, once that is known.
    id: RefCell<Option<String>>,
    /// The `srun` of a step, which alone can be cancelled while the step waits.
    srun: Mutex<Option<Child>>,
    is_submitting: Cell<bool>,
    is_started: Cell<bool>,
    /// Notified when the task stops answering.
    unlinked: Notify,
}

impl<'a> TaskLaunch<'a> {
    pub(super) fn new(
        cluster: &'a Slurm,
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
            channel: cluster.channel(which),
            id: RefCell::default(),
            srun: Mutex::default(),
            is_submitting: Cell::new(false),
            is_started: Cell::new(false),
            unlinked: Notify::new(),
        }
    }

    fn record(&self) -> Option<Record> {
        Record::read(&self.cluster.local, self.which)
    }

    pub(super) async fn run(self) -> Exit {
        let outcome = tokio::select! {
            end = self.attend() => Ok(end),
            exit = self.watch() => self.record().and_then(|record| record.end).ok_or(exit),
            () = self.killed() => {
                self.cancel().await;
                return Exit::Signal(KILLED);
            }
        };
        self.channel.link.take();
        match outcome {
            Ok(End { exit, was_cut_short }) => self.explain(exit, was_cut_short).await,
            Err(exit) => exit,
        }
    }

    /// Returns after a kill order: at once before the start, or else after the task's time limit.
    async fn killed(&self) {
        drop(self.channel.signal.subscribe().wait_for(|&it| it == Some(Signal::Kill)).await);
        if self.is_started.get() {
            sleep(KILL_LIMIT).await;
        }
        // The job could not be cancelled without its id.
        while self.is_submitting.get() {
            sleep(Duration::from_millis(20)).await;
        }
    }

    async fn cancel(&self) {
        self.cluster.killed.borrow_mut().insert(self.which.clone());
        let _ = self.srun.lock().await.as_mut().map(Child::start_kill);
        let (queue, mut id) = (&self.cluster.queue, self.id.take());
        if id.is_none() {
            let listing = queue.try_listing(Duration::ZERO).await.ok();
            id = listing.and_then(|listing| Some(listing.of(self.which)?.id.clone()));
        }
        if let Err(error) = queue.cancel(id.as_deref()).await {
            tracing::warn!("cannot cancel the task of {}: {error}", self.which.id);
        }
    }

    fn hold(&self, why: String) {
        if !self.is_started.get() {
            (self.tell)(Progress::Held(why));
        }
    }

    /// Talks to the task until it says that the container has ended.
    async fn attend(&self) -> End {
        let mut backoff = Backoff::from_millis(20, 500);
        loop {
            match self.record() {
                Some(Record { end: Some(end), .. }) => return end,
                Some(record) => match self.converse(record).await {
                    Ok(end) => return end,
                    Err(error) => {
                        self.channel.link.take().inspect(|_| self.unlinked.notify_one());
                        self.hold(format!("its task does not answer: {error}"));
                    }
                },
                None => {}
            }
            sleep(backoff.pause()).await;
        }
    }

    async fn converse(&self, record: Record) -> Result<End, CallError> {
        let link = TaskLink::connect(self.which, &record, &self.cluster.credentials).await?;
        self.channel.link.replace(Some(link.clone()));
        (self.tell)(Progress::Landed(record.node));
        if let Some(pid) = link.launch(self.launch).await? {
            self.is_started.set(true);
            (self.tell)(Progress::Started(pid));
        }
        let pass_signals = async {
            let mut signals = self.channel.signal.subscribe();
            loop {
                let due = *signals.borrow_and_update();
                if let Some(signal) = due {
                    link.signal(signal).await?;
                }
                let _ = signals.changed().await;
            }
        };
        let heed_slurm = async {
            link.cut_short().await?;
            (self.tell)(Progress::Evicted);
            std::future::pending().await
        };
        tokio::select! {
            end = link.wait() => end,
            Err::<Infallible, CallError>(error) = heed_slurm => Err(error),
            Err::<Infallible, CallError>(error) = pass_signals => Err(error),
        }
    }

    /// Submits the task unless an earlier master has, and returns when Slurm says that it is gone.
    async fn watch(&self) -> Exit {
        self.hold("it is being submitted to Slurm".into());
        // Any listing by this master has all that earlier masters submitted.
        let known = self.cluster.queue.listing(IDLE_POLL * 2).await.of(self.which).is_some();
        if !known && self.record().is_none() {
            match self.submit().await {
                Ok(Submitted::Job(id)) => _ = self.id.replace(Some(id)),
                Ok(Submitted::Step(srun)) => {
                    self.hold("it waits for its step in Slurm's allocation".into());
                    let _ = self.srun.lock().await.insert(srun).wait().await;
                    return self.vanished(None);
                }
                Err(error) => return Exit::NotStarted(error.to_string()),
            }
        }
        let (mut since, mut is_pinned) = (Instant::now(), self.node.is_some());
        let submitted = since;
        loop {
            let mut pause = (since.elapsed() / 2).clamp(SOONEST_POLL, LATEST_POLL);
            sleep(pause).await;
            if self.channel.link.borrow().is_some() {
                match timeout(IDLE_POLL, self.unlinked.notified()).await {
                    Ok(()) => (since, pause) = (Instant::now(), Duration::ZERO),
                    Err(_) => pause = IDLE_POLL,
                }
            }
            let listing = self.cluster.queue.listing(pause.min(submitted.elapsed() / 2)).await;
            let entry = match listing.of(self.which) {
                Some(entry) if entry.fate().is_none() => entry,
                ended => return self.vanished(ended),
            };
            self.id.replace(Some(entry.id.clone()));
            if entry.state == "PENDING" {
                (self.tell)(Progress::Queued(entry.delay()));
                if is_pinned && submitted.elapsed() >= PIN_LIMIT {
                    is_pinned = self.cluster.queue.unpin(&entry.id).await.is_err();
                }
            }
        }
    }

    async fn submit(&self) -> io::Result<Submitted> {
        let (Slurm { queue, job, .. }, mut node) = (self.cluster, self.node);
        let mut backoff = Backoff::from_millis(2000, 60_000);
        loop {
            self.is_submitting.set(true);
            let submitted = queue.submit(job, self.which, node, &[]).await;
            self.is_submitting.set(false);
            match submitted {
                Err(error) if error.kind() != io::ErrorKind::InvalidInput => {
                    self.hold(format!("it cannot be submitted: {error}"));
                    sleep(backoff.pause()).await;
                }
                // The group's options may rule the policy's node out.
                Err(_) if node.take().is_some() => {}
                outcome => return outcome,
            }
        }
    }

    /// The exit of a task that has left the queue without a word of its container's end.
    fn vanished(&self, entry: Option<&Entry>) -> Exit {
        let has_failed = entry.is_none_or(|entry| entry.state == "FAILED");
        match self.cluster.queue.last_words(self.which) {
            Some(why) if has_failed && self.record().is_none() && !why.contains("CANCELLED") => {
                Exit::NotStarted(why)
            }
            _ => Exit::Removed(entry.and_then(Entry::fate).unwrap_or("was ended by Slurm".into())),
        }
    }

    /// Asks Slurm about an exit that may be its doing.
    async fn explain(&self, exit: Exit, was_cut_short: bool) -> Exit {
        if !was_cut_short {
            return exit;
        }
        let fate = async {
            loop {
                let listing = self.cluster.queue.listing(Duration::ZERO).await;
                let entry = listing.of(self.which).or(listing.allocation.as_ref())?;
                if !entry.is_completing() {
                    return entry.fate();
                }
                sleep(LEAST_AGE).await;
            }
        };
        let fate = timeout(FATE_LIMIT, fate).await.ok().flatten();
        Exit::Removed(fate.unwrap_or("was ended by Slurm".into()))
    }
}
