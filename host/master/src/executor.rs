//! Asks the planner, has the outcome stored, and only then carries out its actions.
//!
//! So a successor knows of all that was done, and a master that was superseded does nothing new:
//! the store refuses it.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sateen_cluster::{Exit, Launch, Progress};
use sateen_coord::{Records, StateLog};
use sateen_model::{ContainerId, LaunchId, Request, Trainer};
use sateen_spec::{Group, SERVERS, var, write_versioned};
use sateen_wire::Attempts;
use tokio::sync::{Mutex, Notify};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::heartbeats::TICKS;
use crate::master::{Master, off_thread};
use crate::planner::{Action, Input};
use crate::{Event, JobState, Parting, Status, handlers, staging};

/// The stored status is read only if no master answers, so a burst of changes can share one write.
const STATUS_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct Executor {
    master: Rc<Master>,
    groups: BTreeMap<String, Group>,
    /// The actions that wait for the store.
    outbox: RefCell<Vec<Action>>,
    /// There may be something to store, and there was.
    unstored: Notify,
    stored: Notify,
    /// Held while the status is written, so that an earlier one cannot replace the last.
    writing_status: Arc<Mutex<()>>,
}

impl Executor {
    pub(crate) fn new(master: Rc<Master>) -> Rc<Self> {
        let groups =
            master.stored.job.all_groups().map(|group| (group.name.clone(), group)).collect();
        let (outbox, unstored, stored, writing_status) = Default::default();
        let this = Rc::new(Self { master, groups, outbox, unstored, stored, writing_status });
        // It goes on after the job's end, to answer late commands.
        spawn_local(this.clone().reconcile());
        this
    }

    /// Returns when the job's end is recorded. It needs [`Self::keep_storing`] beside it.
    pub(crate) async fn run(self: &Rc<Self>) -> io::Result<()> {
        let master = &self.master;
        let handlers = handlers::start(master);
        let chores = async {
            let tell = |offers| master.observe(Input::Nodes(offers));
            tokio::join!(
                self.keep_status(),
                self.find_silent(),
                master.find_silent_servers(),
                master.keep_storing_step(),
                master.keep_history(),
                master.keep_switching(),
                master.save_periodically(),
                master.save_before_faults(),
                master.keep_reviewing(),
                master.cluster.patrol(&tell),
                master.keep_registry()
            )
        };
        let state = tokio::select! {
            Ok(state) = master.until(|planner| Ok(planner.outcome())) => state,
            _ = chores => unreachable!("most never return"),
        };
        master.take_sample();
        let ending = match (state, master.planner.borrow().reason()) {
            (JobState::Completed, _) => Event::JobCompleted,
            (_, None) => Event::JobStopped,
            (_, Some(reason)) => Event::JobFailed { reason: reason.into() },
        };
        if !std::mem::replace(&mut master.book.borrow_mut().tally.concluded, true) {
            master.record(ending.clone());
        }
        master.durable().await;
        handlers::finish(master, handlers, ending).await;
        master.durable().await;
        let dir = master.dir.clone();
        if let Err(error) = off_thread(move || staging::remove(&dir)).await {
            tracing::warn!("cannot remove the staging folder: {error}");
        }
        let shards = master.last_shards.take();
        let status = Status { state, activity: None, supervised: false, shards, ..master.status() };
        self.write_status(status).await.map_err(io::Error::other)
    }

    async fn write_status(&self, status: Status) -> Result<(), String> {
        let (file, turn) =
            (self.master.dir.status_file(), self.writing_status.clone().lock_owned().await);
        off_thread(move || (write_versioned(&file, &status), drop(turn)).0).await
    }

    /// Plans whenever something has happened or a deadline has come.
    async fn reconcile(self: Rc<Self>) {
        let master = &self.master;
        loop {
            let (changed, began) = (master.changed.notified(), master.now());
            self.plan();
            self.unstored.notify_one();
            let of_fleet = master.book.borrow().fleet.deadline().filter(|&due| due > began);
            let deadline = master.planner.borrow().deadline().into_iter().chain(of_fleet).min();
            tokio::select! {
                () = changed => {}
                () = sleep(deadline.unwrap_or_default().saturating_sub(master.now())), if deadline.is_some() => {}
            }
        }
    }

    fn plan(self: &Rc<Self>) {
        let master = &self.master;
        let (mut actions, mut seen) = (Vec::new(), None);
        // The fleet comes first, since the planner goes by its census, and again if the servers change.
        loop {
            let view = master.planner.borrow().view();
            if seen.replace(view.clone()).as_ref() == Some(&view) {
                break;
            }
            master.plan_fleet(view);
            actions.extend(master.planner.borrow_mut().plan(master.now()));
        }
        for action in actions {
            match action {
                // These reach nothing outside the master.
                Action::Record(_) | Action::Answer(..) | Action::Place { .. } => {
                    self.execute(action)
                }
                _ => self.outbox.borrow_mut().push(action),
            }
        }
        master.planned.notify_waiters();
    }

    /// Planning goes on while the store is written, so a burst of changes shares a few commits.
    pub(crate) async fn keep_storing(self: &Rc<Self>, mut log: StateLog) -> Parting {
        loop {
            self.unstored.notified().await;
            if let Err(parting) = self.store(&mut log).await {
                return parting;
            }
        }
    }

    async fn store(self: &Rc<Self>, log: &mut StateLog) -> Result<(), Parting> {
        let master = &self.master;
        self.plan();
        let (changes, actions, snapshot) =
            (master.changes.get(), self.outbox.take(), master.snapshot());
        let (records, events) = self.records(log).map_err(io::Error::other)?;
        if !(log.holds(&records) && actions.is_empty() && master.leads()) {
            log.replace(records).await?;
            self.stored.notify_one();
            if !master.planner.borrow().is_ending() {
                master.last_shards.set(master.shards_status());
            }
        }
        master.show(snapshot);
        master.publish_events(events);
        actions.into_iter().for_each(|action| self.execute(action));
        master.stored_changes.send_replace(changes);
        Ok(())
    }

    /// The master's whole state, and how many events it holds.
    fn records(&self, log: &StateLog) -> serde_json::Result<(Records, usize)> {
        let (master, mut records) = (&self.master, Records::default());
        let (planner, mut book) = (master.planner.borrow(), master.book.borrow_mut());
        if planner.is_ending() {
            book.tally.step = master.step.get();
        }
        planner.store(&mut records)?;
        book.store(&mut records)?;
        if !log.holds(&records) {
            book.tally.time = master.now();
            records.put("tally", &book.tally)?;
        }
        Ok((records, book.events.len()))
    }

    async fn keep_status(&self) {
        let master = &self.master;
        loop {
            self.stored.notified().await;
            if master.tenure.claim.won().await.is_ok()
                && let Err(error) = self.write_status(master.status()).await
            {
                tracing::warn!("cannot record the status: {error}");
            }
            sleep(STATUS_PAUSE).await;
        }
    }

    async fn find_silent(&self) {
        let master = &self.master;
        loop {
            sleep(master.stored.job.coordination.heartbeat_timeout / TICKS).await;
            let has_ended = |which: &LaunchId| master.planner.borrow().has_ended(which);
            let silent = master.book.borrow_mut().heartbeats.tick(has_ended);
            silent.into_iter().for_each(|which| master.observe(Input::Silent(which.id)));
        }
    }

    /// What takes time goes on a task of its own, whose outcome the planner observes.
    fn execute(self: &Rc<Self>, action: Action) {
        let (master, this) = (&self.master, self.clone());
        match action {
            Action::Record(event) => master.record(event),
            Action::Answer(ticket, answer) => master.answer(ticket, answer),
            Action::Signal(which, signal) => {
                tracing::debug!("sending {signal:?} to {}", which.id);
                master.cluster.signal(&which, signal);
            }
            Action::Place { policy, request } => self.observe(async move {
                tracing::debug!(
                    "asking `{policy}` about {} on {} nodes",
                    request.container,
                    request.nodes.len()
                );
                Input::Ranked { ranking: this.master.rank(&policy, request).await, policy }
            }),
            Action::Launch { which, node, instances } => {
                let launch = self.launch(&which, node.clone(), instances);
                self.observe(async move {
                    let exit = this.supervise(&which, &node, launch).await;
                    this.master.has_leftovers.notify_one();
                    Input::Exited(which.id, exit)
                });
            }
            Action::Confer(events) => self.observe(async move {
                handlers::catch_up(&this.master).await;
                Input::Conferred(events)
            }),
            Action::Assign => {
                _ = spawn_local(async move {
                    if let Err(why) = this.master.assign().await {
                        this.master.observe(Input::Broken(why));
                    }
                })
            }
            Action::Dismiss(trainer) => {
                _ = spawn_local(async move {
                    let grace = this.groups[&trainer.group].stop_grace;
                    let _ = timeout(grace, this.tell_roster(&trainer, Request::Dismiss)).await;
                })
            }
            Action::Settle { trainer, leaves } => self.observe(async move {
                this.tell_roster(&trainer, |trainer| Request::Exit { trainer, leaves }).await;
                Input::Settled(trainer)
            }),
            Action::Save { completed } => {
                self.observe(async move { Input::Saved(this.master.save_last(completed).await) })
            }
        }
    }

    fn observe(&self, outcome: impl Future<Output = Input> + 'static) {
        let master = self.master.clone();
        spawn_local(async move { master.observe(outcome.await) });
    }

    async fn supervise(&self, which: &LaunchId, node: &str, launch: Launch) -> Exit {
        let (master, id) = (&self.master, &which.id);
        let tell = |progress| {
            master.observe(match progress {
                Progress::Held(why) => Input::Held(id.clone(), master.fit_to_show(&why)),
                Progress::Started(pid) => Input::Launched(id.clone(), pid),
                Progress::Evicted => Input::Evicted(id.clone()),
            })
        };
        let exit = master.cluster.run(which, node, &launch, &tell).await;
        if self.groups[&id.group].trainer {
            // This may end the job, and the servers with it, so their step is read first.
            master.refresh_step().await;
        }
        exit
    }

    fn launch(&self, LaunchId { id, launch }: &LaunchId, node: String, instances: u32) -> Launch {
        let (dir, job, group) =
            (&self.master.dir, &self.master.stored.job, &self.groups[&id.group]);
        let (files, secrets, asks) =
            (staging::folders(dir, id), dir.secrets(), group.needs.resources);
        let own = [
            (var::HOME, Some(dir.home().to_string_lossy().into())),
            (var::JOB, Some(job.name.clone())),
            (var::GROUP, Some(id.group.clone())),
            (var::INSTANCE, Some(id.instance.to_string())),
            (var::INSTANCES, Some(instances.to_string())),
            (var::NODE, Some(node)),
            (var::FILES, Some(files.1.to_string_lossy().into())),
            (var::SECRETS, Some(secrets.folder().to_string_lossy().into())),
            (var::LOG, Some(self.master.book.borrow().levels.of(&id.group).to_string())),
            (var::CPUS, (asks.millicpus > 0).then(|| asks.cpus().to_string())),
            (var::MEMORY, group.needs.usable_memory().map(|bytes| bytes.to_string())),
        ];
        let mut env = job.env.clone();
        env.extend(group.env.clone());
        let mut unset = Vec::new();
        for (name, value) in own {
            match value {
                Some(value) => _ = env.insert(name.into(), value),
                None => {
                    env.remove(name);
                    unset.push(name.into());
                }
            }
        }
        let mut command = group.command.clone();
        command.extend((id.group == SERVERS).then(|| launch.to_string()));
        Launch {
            command,
            folder: job.folder.clone(),
            env,
            unset,
            bin: dir.bin(),
            spare_daemons: false,
            revive: None,
            memory_limit: (asks.memory > 0).then_some(asks.memory),
            files: Some(files),
            logs: job.logs,
            hidden: secrets.hidden_file().to_owned(),
        }
    }

    /// It fails only when the roster is lost or broken, of which the planner learns otherwise.
    async fn tell_roster(&self, container: &ContainerId, request: impl Fn(Trainer) -> Request) {
        let master = &self.master;
        let Some(id) = master.stored.job.trainer(&container.group, container.instance) else {
            return;
        };
        let request = request(Trainer { id, incarnation: master.incarnation(container) });
        if let Err(why) = master.router.ask(&mut Attempts::default(), &request).await {
            tracing::debug!("cannot tell the servers of {container}: {why}");
        }
    }
}
