//! The master's process: asks the planner, carries out its actions, and reports what happens.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;
use std::{fs, io};

use sateen_cluster::{Cluster, Exit, Launch, Local};
use sateen_model::{ContainerId, Levels, Sharding, Trainer};
use sateen_spec::{Group, Home, JobDir, var, write_atomically, write_versioned};
use sateen_wire::{CallError, Listener, serve_master};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_local;
use tokio::time::{sleep, sleep_until, timeout};

use crate::master::{Master, off_thread};
use crate::planner::{Action, Input};
use crate::servers::{Failure, Servers};
use crate::service::Service;
use crate::{Event, JobState, Status, handlers, staging};

/// A dead server's connection closes a moment before its exit is known, and the exit says more.
const EXIT_LAG: Duration = Duration::from_secs(3);
/// The stored status is read only if the master dies, so a burst of changes can share one write.
const STATUS_PAUSE: Duration = Duration::from_millis(250);
/// For the last answers to reach their commands, before the master exits.
const FAREWELL: Duration = Duration::from_secs(1);

/// Runs the job that is stored in `dir` to its end. `sateen` is this binary.
pub fn run(
    home: &Home,
    dir: &JobDir,
    sateen: &Path,
    set_levels: impl Fn(&Levels) + 'static,
) -> io::Result<()> {
    sateen_wire::block_on(async {
        let cluster = Local::new(&dir.containers(), sateen);
        let master = Rc::new(Master::new(dir, cluster, sateen, Box::new(set_levels))?);
        for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
            let (mut signals, master) = (signal(kind)?, master.clone());
            spawn_local(async move {
                while signals.recv().await.is_some() {
                    master.observe(Input::Stop { force: false });
                }
            });
        }
        let listener = Listener::bind(master.token.clone())?.with_master_token(dir.master_token()?);
        write_atomically(&dir.address_file(), listener.address().as_bytes())?;
        let commanders_gone = listener.commanders_gone();
        spawn_local(serve_master(listener, Rc::new(Service(master.clone()))));

        let groups =
            master.stored.job.all_groups().map(|group| (group.name.clone(), group)).collect();
        let executor =
            Rc::new(Executor { master, groups, home: home.path().to_string_lossy().into() });
        let recorded = executor.run().await;
        let gone = fs::remove_file(dir.address_file());
        let _ = timeout(FAREWELL, commanders_gone).await;
        recorded.and(gone)
    })?
}

struct Executor<C> {
    master: Rc<Master<C>>,
    groups: BTreeMap<String, Group>,
    home: String,
}

impl<C: Cluster> Executor<C> {
    async fn run(self: &Rc<Self>) -> io::Result<()> {
        let master = &self.master;
        let handlers = handlers::start(master);
        let state = tokio::select! {
            state = self.reconcile() => state,
            _ = async { tokio::join!(self.keep_status(), master.cluster.enforce_limits()) } => unreachable!("neither returns"),
        };
        master.tickets.take();
        let ending = match (state, master.planner.borrow().reason()) {
            (JobState::Completed, _) => Event::JobCompleted,
            (_, None) => Event::JobStopped,
            (_, Some(reason)) => Event::JobFailed { reason: reason.into() },
        };
        master.record(ending.clone());
        handlers::finish(master, handlers, ending).await;
        let dir = master.dir.clone();
        if let Err(error) = off_thread(move || staging::remove(&dir)).await {
            tracing::warn!("cannot remove the staging folder: {error}");
        }
        write_versioned(&master.dir.status_file(), &Status { state, ..master.status() })
    }

    /// Plans whenever something has happened or a deadline has come, until the job has ended.
    async fn reconcile(self: &Rc<Self>) -> JobState {
        let master = &self.master;
        loop {
            let changed = master.changed.notified();
            let actions = master.planner.borrow_mut().plan(master.now());
            actions.into_iter().for_each(|action| self.execute(action));
            master.planned.notify_waiters();
            if let Some(state) = master.planner.borrow().outcome() {
                return state;
            }
            let deadline = master.planner.borrow().deadline();
            tokio::select! {
                () = changed => {}
                () = sleep_until(master.began + deadline.unwrap_or_default()), if deadline.is_some() => {}
            }
        }
    }

    async fn keep_status(&self) {
        let master = &self.master;
        loop {
            let planned = master.planned.notified();
            if let Err(error) = write_versioned(&master.dir.status_file(), &master.status()) {
                tracing::warn!("cannot record the status: {error}");
            }
            tokio::join!(planned, sleep(STATUS_PAUSE));
        }
    }

    /// What takes time goes on a task of its own, whose outcome the planner observes.
    fn execute(self: &Rc<Self>, action: Action) {
        let (master, this) = (&self.master, self.clone());
        match action {
            Action::Record(event) => master.record(event),
            Action::Answer(ticket, answer) => {
                // Whoever asked may have gone.
                drop(master.tickets.borrow_mut().remove(&ticket).map(|asker| asker.send(answer)));
            }
            Action::Signal(id, signal) => {
                tracing::debug!("sending {signal:?} to {id}");
                master.cluster.signal(&id, signal);
            }
            Action::Place { policy, request } => self.observe(async move {
                tracing::debug!(
                    "asking `{policy}` about {} on {} nodes",
                    request.container,
                    request.nodes.len()
                );
                Input::Ranked { ranking: this.master.rank(&policy, request).await, policy }
            }),
            Action::Launch { id, node, instances } => {
                let launch = self.launch(&id, node, instances);
                self.observe(
                    async move { Input::Exited(id.clone(), this.supervise(id, launch).await) },
                );
            }
            Action::Confer(events) => self.observe(async move {
                handlers::catch_up(&this.master).await;
                Input::Conferred(events)
            }),
            Action::Assign => self.observe(async move {
                match this.assign_and_watch().await {
                    Ok(fault) => Input::Broken(fault),
                    Err(failure) => broken(failure).await,
                }
            }),
            Action::Settle { trainer, leaves } => self.observe(async move {
                if let Err(failure) = this.settle(&trainer, leaves).await {
                    this.master.observe(broken(failure).await);
                }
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

    async fn supervise(&self, id: ContainerId, launch: Launch) -> Exit {
        let master = &self.master;
        let exit = match master.cluster.launch(&id, &launch).await {
            Ok(pid) => {
                master.observe(Input::Launched(id.clone(), pid));
                master.cluster.wait(&id).await
            }
            Err(error) => Exit::NotStarted(error.to_string()),
        };
        if self.groups[&id.group].trainer {
            // This may end the job, and the servers with it, so their step is read first.
            master.refresh_step().await;
        }
        exit
    }

    fn launch(&self, id: &ContainerId, node: String, instances: u32) -> Launch {
        let (dir, job, group) =
            (&self.master.dir, &self.master.stored.job, &self.groups[&id.group]);
        let (files, secrets, asks) =
            (staging::folders(dir, id), dir.secrets(), group.needs.resources);
        let own = [
            (var::HOME, Some(self.home.clone())),
            (var::JOB, Some(job.name.clone())),
            (var::GROUP, Some(id.group.clone())),
            (var::INSTANCE, Some(id.instance.to_string())),
            (var::INSTANCES, Some(instances.to_string())),
            (var::NODE, Some(node)),
            (var::FILES, Some(files.1.to_string_lossy().into())),
            (var::SECRETS, Some(secrets.folder().to_string_lossy().into())),
            (var::LOG, Some(self.master.levels.borrow().of(&id.group).to_string())),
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
        Launch {
            command: group.command.clone(),
            folder: job.folder.clone(),
            env,
            unset,
            bin: dir.bin(),
            spare_daemons: false,
            memory_limit: (asks.memory > 0).then_some(asks.memory),
            files: Some(files),
            logs: job.logs,
            hidden: secrets.hidden_file().to_owned(),
        }
    }

    async fn assign_and_watch(&self) -> Result<String, Failure> {
        let master = &self.master;
        let Some(sharding) = Sharding::new(master.stored.shards) else {
            return Ok("the stored job has no valid number of shards".into());
        };
        let addresses = master.addresses.borrow().values().cloned().collect();
        let servers = Servers::assign(sharding, addresses, &master.token).await?;
        let servers = master.servers.get_or_init(|| servers);
        master.observe(Input::Assigned);
        let fault = servers.watch().await;
        master.refresh_step().await;
        fault
    }

    async fn settle(&self, container: &ContainerId, leaves: bool) -> Result<(), Failure> {
        let master = &self.master;
        let id = master.stored.job.trainer(&container.group, container.instance);
        let Some((id, servers)) = id.zip(master.servers.get()) else { return Ok(()) };
        let latest = master.incarnations[&id].lock().await;
        servers.settle(Trainer { id, incarnation: *latest }, leaves).await.map(drop)
    }
}

async fn broken(failure: Failure) -> Input {
    if matches!(failure.error, CallError::Lost(_)) {
        sleep(EXIT_LAG).await;
    }
    Input::Broken(failure.to_string())
}
