//! Runs the planner, stores the resulting state, and only then carries out the planner's actions.
//!
//! So a successor knows of all that was done, and a master that was superseded does nothing new:
//! the store refuses it.

mod environment;

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{io, iter};

use futures::TryFutureExt;
use sateen_cluster::{Launch, Progress};
use sateen_coord::StateLog;
use sateen_job_folder::write_versioned;
use sateen_journal::{JournalReader, JournalWriter};
use sateen_model::{ContainerId, Exit, LaunchId, Records, Request, Trainer};
use sateen_planner::{Action, Input, TICKS};
use sateen_spec::{Group, Rotation};
use sateen_status::{Event, JobState, Recorded, ShardsStatus, Status};
use sateen_wire::{Attempts, off_thread};
use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::core::Core;
use crate::history::History;
use crate::master::Master;
use crate::tenure::Departure;

/// The stored status is read only if no master answers, so a burst of changes can share one write.
const STATUS_PAUSE: Duration = Duration::from_millis(250);
/// How much of the journal a new master reads. That holds more events than a handler can lag by.
const RECENT_EVENT_BYTES: u64 = 8 << 20;

pub(crate) struct Executor {
    master: Rc<Master>,
    core: Rc<Core>,
    journal: RefCell<JournalWriter>,
    groups: BTreeMap<String, Group>,
    /// The actions that wait until the state is stored.
    outbox: RefCell<Vec<Action>>,
    /// `unstored` fires when there may be something to store, and `stored` after each commit.
    unstored: Notify,
    stored: Notify,
    /// Held while the status is written, so that an earlier one cannot replace the last.
    writing_status: Arc<Mutex<()>>,
    /// The shards' status from before the job began to end, for the job's final status.
    last_shards: Cell<Option<ShardsStatus>>,
}

impl Executor {
    /// Starts planning. Also returns the journal's last events, for the handlers to catch up with.
    pub(crate) fn start(master: Rc<Master>) -> io::Result<(Rc<Self>, Vec<Recorded>)> {
        let (core, events) = (master.core.clone(), master.core.dir.events());
        let mut journal = JournalReader::recent(&events, RECENT_EVENT_BYTES)?;
        let recent: Vec<Recorded> = iter::from_fn(|| journal.read()).collect();
        let journaled = recent.iter().map(|it| it.number).max().unwrap_or(0);
        core.state.borrow_mut().events.retain(|event| event.number > journaled);
        let this = Rc::new(Self {
            groups: core.stored.job.all_groups().map(|group| (group.name.clone(), group)).collect(),
            journal: JournalWriter::open(&events, Rotation::default())?.into(),
            outbox: RefCell::default(),
            unstored: Notify::new(),
            stored: Notify::new(),
            writing_status: Arc::default(),
            last_shards: Cell::new(None),
            master,
            core,
        });
        // Planning goes on after the job's end, to answer late commands.
        spawn_local(this.clone().reconcile());
        Ok((this, recent))
    }

    /// Returns when the job's end is recorded. [`Self::keep_storing`] must run beside it.
    pub(crate) async fn run(&self, mut history: History, recent: Vec<Recorded>) -> io::Result<()> {
        let (core, handlers) = (&self.core, self.master.handlers.start(recent));
        let chores = async {
            let tell = |offers| core.observe(Input::Nodes(offers));
            tokio::join!(
                self.keep_status(),
                self.find_silent(),
                self.master.find_silent_servers(),
                self.master.keep_storing_step(),
                history.keep(core),
                self.master.swaps.keep_switching(),
                self.master.saves.save_periodically(),
                self.master.rewinds.save_before_faults(),
                core.keep_reviewing(),
                core.keep_counting_tables(),
                core.cluster.monitor(&tell),
                self.end_in_time(),
                crate::heap::keep_trimming(),
                self.master.registry.keep()
            )
        };
        let state = tokio::select! {
            Ok(state) = core.until(|planner| Ok(planner.outcome())) => state,
            _ = chores => unreachable!("most never return"),
        };
        history.take_sample(core);
        let ending = match (state, core.planner.borrow().reason()) {
            (JobState::Completed, _) => Event::JobCompleted,
            (_, None) => Event::JobStopped,
            (_, Some(reason)) => Event::JobFailed { reason: reason.into() },
        };
        if !std::mem::replace(&mut core.state.borrow_mut().run.concluded, true) {
            core.record(ending.clone());
        }
        core.durable().await;
        self.master.handlers.finish(handlers, ending).await;
        core.durable().await;
        let dir = core.dir.clone();
        if let Err(error) = off_thread(move || dir.remove_staging()).await {
            tracing::warn!("cannot remove the staging folder: {error}");
        }
        let shards = self.last_shards.take();
        let status =
            Status { state, activity: None, supervised: false, shards, ..self.master.status() };
        self.write_status(status).await.map_err(io::Error::other)
    }

    async fn write_status(&self, status: Status) -> Result<(), String> {
        let (file, turn) =
            (self.core.dir.status_file(), self.writing_status.clone().lock_owned().await);
        off_thread(move || (write_versioned(&file, &status), drop(turn)).0).await
    }

    /// Plans whenever something has happened or a deadline has come.
    async fn reconcile(self: Rc<Self>) {
        let core = &self.core;
        loop {
            let (changed, began) = (core.changed.notified(), core.now());
            self.plan();
            self.unstored.notify_one();
            let of_fleet = core.state.borrow().fleet.deadline().filter(|&due| due > began);
            let deadline = core.planner.borrow().deadline().into_iter().chain(of_fleet).min();
            tokio::select! {
                () = changed => {}
                () = sleep(deadline.unwrap_or_default().saturating_sub(core.now())), if deadline.is_some() => {}
            }
        }
    }

    fn plan(self: &Rc<Self>) {
        let core = &self.core;
        let (mut actions, mut seen) = (Vec::new(), None);
        // Plan the fleet first, as the planner uses its census, and repeat if the servers change.
        loop {
            let view = core.planner.borrow().view();
            if seen.replace(view.clone()).as_ref() == Some(&view) {
                break;
            }
            self.master.plan_fleet(view);
            actions.extend(core.planner.borrow_mut().plan(core.now()));
        }
        for action in actions {
            match action {
                // These have no effect outside the master, so they need not be stored first.
                Action::Record(_) | Action::Answer(..) | Action::Place { .. } => {
                    self.execute(action)
                }
                _ => self.outbox.borrow_mut().push(action),
            }
        }
        core.planned.notify_waiters();
    }

    /// Planning goes on while the store is written, so a burst of changes shares a few commits.
    pub(crate) async fn keep_storing(self: &Rc<Self>, mut log: StateLog) -> Departure {
        loop {
            self.unstored.notified().await;
            if let Err(departure) = self.store(&mut log).await {
                return departure;
            }
        }
    }

    async fn store(self: &Rc<Self>, log: &mut StateLog) -> Result<(), Departure> {
        let core = &self.core;
        self.plan();
        let (changes, actions, snapshot) =
            (core.changes.get(), self.outbox.take(), self.master.links.snapshot());
        let (records, events) = self.records(log).map_err(io::Error::other)?;
        if !(log.holds(&records) && actions.is_empty() && core.leads()) {
            log.replace(records).await?;
            self.stored.notify_one();
            if !core.planner.borrow().is_ending() {
                self.last_shards.set(self.master.shards_status());
            }
        }
        self.master.links.show(snapshot);
        self.publish_events(events);
        actions.into_iter().for_each(|action| self.execute(action));
        core.stored_changes.send_replace(changes);
        Ok(())
    }

    /// Publishes the first `count` of the state's events, which have been stored.
    fn publish_events(&self, count: usize) {
        let events = Vec::from_iter(self.core.state.borrow_mut().events.drain(..count));
        for recorded in events {
            tracing::info!("{}", recorded.event);
            if let Err(error) = self.journal.borrow_mut().append(&recorded) {
                tracing::warn!("cannot record an event: {error}");
            }
            self.master.handlers.tell(&recorded);
        }
    }

    /// The master's whole state, and how many events it holds.
    fn records(&self, log: &StateLog) -> serde_json::Result<(Records, usize)> {
        let (core, mut records) = (&self.core, Records::default());
        let (planner, mut state) = (core.planner.borrow(), core.state.borrow_mut());
        if planner.is_ending() {
            state.run.step = core.step.get();
        }
        planner.store(&mut records)?;
        state.store(&mut records)?;
        if !log.holds(&records) {
            state.run.time = core.now();
            records.put("tally", &state.run)?;
        }
        Ok((records, state.events.len()))
    }

    async fn keep_status(&self) {
        let core = &self.core;
        loop {
            self.stored.notified().await;
            if core.tenure.claim.won().await.is_ok()
                && let Err(error) = self.write_status(self.master.status()).await
            {
                tracing::warn!("cannot record the status: {error}");
            }
            sleep(STATUS_PAUSE).await;
        }
    }

    /// Saves and ends the job before its cluster would kill it.
    async fn end_in_time(&self) {
        let reason = self.core.cluster.expiring().await;
        if !self.core.planner.borrow().is_ending() {
            self.core.observe(Input::Fail(reason));
        }
    }

    async fn find_silent(&self) {
        let core = &self.core;
        loop {
            sleep(core.stored.job.coordination.heartbeat_timeout / TICKS).await;
            let has_ended = |which: &LaunchId| core.planner.borrow().has_ended(which);
            let silent = core.state.borrow_mut().heartbeats.tick(has_ended);
            silent.into_iter().for_each(|which| core.observe(Input::Silent(which.id)));
        }
    }

    /// Carries out an action. A slow one gets its own task, whose outcome the planner observes.
    fn execute(self: &Rc<Self>, action: Action) {
        let (core, this) = (&self.core, self.clone());
        match action {
            Action::Record(event) => {
                if matches!(event, Event::ContainerStopped { .. }) {
                    self.master.registry.has_leftovers.notify_one();
                }
                core.record(event);
            }
            Action::Answer(ticket, answer) => core.answer(ticket, answer),
            Action::Signal(which, signal) => {
                tracing::debug!("sending {signal:?} to {}", which.id);
                core.cluster.signal(&which, signal);
            }
            Action::Place { policy, request } => self.observe(async move {
                tracing::debug!(
                    "asking `{policy}` about {} on {} nodes",
                    request.container,
                    request.nodes.len()
                );
                Input::Ranked { ranking: this.master.policies.rank(&policy, request).await, policy }
            }),
            Action::Launch { which, node, instances } => {
                let launch = self.launch(&which, node.clone(), instances);
                self.observe(async move {
                    let exit = this.supervise(&which, &node, launch).await;
                    Input::Exited(which.id, exit)
                });
            }
            Action::AwaitHandlers(events) => self.observe(async move {
                this.master.handlers.catch_up().await;
                Input::HandlersCaughtUp(events)
            }),
            Action::Assign => {
                _ = spawn_local(async move {
                    let chosen = this.master.rewinds.choose_target();
                    if let Err(why) = chosen.and_then(|()| this.core.fill_servers()).await {
                        this.core.observe(Input::Broken(why));
                    }
                })
            }
            Action::Dismiss(trainer) => {
                _ = spawn_local(async move {
                    let grace = this.groups[&trainer.group].stop_grace;
                    let _ = timeout(grace, this.tell_roster(&trainer, Request::Dismiss)).await;
                })
            }
            Action::ReportExit { trainer, leaves } => self.observe(async move {
                let Group { attached, distributed, .. } = this.groups[&trainer.group];
                let retracts = (attached || distributed) && !leaves;
                this.tell_roster(&trainer, |trainer| Request::Exit { trainer, leaves, retracts })
                    .await;
                if attached {
                    this.core.ask_step().await;
                }
                Input::ExitReported(trainer)
            }),
            Action::Save { completed } => self.observe(async move {
                let (saved, ()) = tokio::join!(
                    this.master.saves.save_last(completed),
                    this.core.refresh_tables()
                );
                Input::Saved(saved)
            }),
        }
    }

    fn observe(&self, outcome: impl Future<Output = Input> + 'static) {
        let core = self.core.clone();
        spawn_local(async move { core.observe(outcome.await) });
    }

    async fn supervise(&self, which: &LaunchId, node: &str, launch: Launch) -> Exit {
        let (core, id) = (&self.core, &which.id);
        let tell = |progress| {
            core.observe(match progress {
                Progress::Held(why) => Input::Held(id.clone(), core.fit_to_show(&why)),
                Progress::Queued(why) => Input::Queued(id.clone(), core.fit_to_show(&why)),
                Progress::Landed(node) => Input::Landed(id.clone(), node),
                Progress::Started(pid) => Input::Launched(id.clone(), pid),
                Progress::Evicted => Input::Evicted(id.clone()),
            })
        };
        let exit = core.cluster.run(which, node, &launch, &tell).await;
        if self.groups[&id.group].trainer {
            // A trainer's exit may end the job and stop the servers, so read their step first.
            core.ask_step().await;
        }
        exit
    }

    /// Tells the roster. That fails only if it is lost or broken, which the planner learns anyway.
    async fn tell_roster(&self, container: &ContainerId, request: impl Fn(Trainer) -> Request) {
        let core = &self.core;
        let Some(id) = core.stored.job.trainer(&container.group, container.instance) else {
            return;
        };
        let request = request(Trainer { id, incarnation: core.incarnation(container) });
        if let Err(why) = core.router.ask(&mut Attempts::default(), &request).await {
            tracing::debug!("cannot tell the servers of {container}: {why}");
        }
    }
}
