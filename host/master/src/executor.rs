//! The master's process: asks the planner, carries out its actions, and reports what happens.

use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::time::Duration;
use std::{fs, io};

use sateen_cluster::{Cluster, ContainerId, Exit, Launch, Local};
use sateen_model::{Sharding, Trainer};
use sateen_spec::{Home, JobDir, var, write_atomically, write_versioned};
use sateen_wire::{CallError, Listener, serve_master};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, sleep_until};

use crate::SERVER_COMMAND;
use crate::master::Master;
use crate::planner::{Action, Event};
use crate::servers::{Failure, Servers};
use crate::service::Service;

/// A dead server's connection closes a moment before its exit is known, and the exit says more.
const EXIT_LAG: Duration = Duration::from_secs(3);

/// Runs the job that is stored in `dir` to its end. `sateen` is this binary.
pub fn run(home: &Home, dir: &JobDir, sateen: &Path) -> io::Result<()> {
    sateen_wire::block_on(async {
        let master = Rc::new(Master::new(dir, Local::new(&dir.containers(), sateen))?);
        for kind in [SignalKind::interrupt(), SignalKind::terminate()] {
            let (mut signals, master) = (signal(kind)?, master.clone());
            spawn_local(async move {
                while signals.recv().await.is_some() {
                    master.observe(Event::Stop { force: false });
                }
            });
        }
        let listener = Listener::bind(master.token.clone())?;
        write_atomically(&dir.address_file(), listener.address().as_bytes())?;
        spawn_local(serve_master(listener, Rc::new(Service(master.clone()))));

        let executor = Executor { master, home: home.path().to_string_lossy().into() };
        let recorded = executor.reconcile().await;
        fs::remove_file(dir.address_file()).and(recorded)
    })?
}

struct Executor<C> {
    master: Rc<Master<C>>,
    home: Rc<str>,
}

impl<C: Cluster> Executor<C> {
    async fn reconcile(&self) -> io::Result<()> {
        let (master, start) = (&self.master, Instant::now());
        loop {
            let changed = master.changed.notified();
            let actions = master.planner.borrow_mut().plan(start.elapsed());
            for action in actions {
                spawn_local(
                    Self { master: master.clone(), home: self.home.clone() }.execute(action),
                );
            }
            let status = master.status();
            let recorded = write_versioned(&master.dir.status_file(), &status);
            if status.state.is_final() {
                let reason = status.reason.map(|reason| format!(": {reason}")).unwrap_or_default();
                tracing::info!("the job has {}{reason}", status.state);
                return recorded;
            }
            if let Err(error) = recorded {
                tracing::warn!("cannot record the status: {error}");
            }
            let deadline = master.planner.borrow().deadline();
            tokio::select! {
                () = changed => {}
                () = sleep_until(start + deadline.unwrap_or_default()), if deadline.is_some() => {}
            }
        }
    }

    async fn execute(self, action: Action) {
        let master = &self.master;
        match action {
            Action::Launch(id) => self.supervise(id).await,
            Action::Signal(id, signal) => master.cluster.signal(&id, signal),
            Action::Assign => match self.assign_and_watch().await {
                Ok(fault) => master.observe(Event::Broken(fault)),
                Err(failure) => self.broken(failure).await,
            },
            Action::Settle { trainer, leaves } => {
                if let Err(failure) = self.settle(&trainer, leaves).await {
                    self.broken(failure).await;
                }
                master.observe(Event::Settled(trainer));
            }
            Action::Save { completed } => {
                master.observe(Event::Saved(master.save_last(completed).await));
            }
        }
    }

    async fn supervise(&self, id: ContainerId) {
        let master = &self.master;
        let exit = match master.cluster.launch(&id, &self.launch(&id)).await {
            Ok(placed) => {
                tracing::info!("{id} runs as process {}", placed.pid);
                master.observe(Event::Launched(id.clone(), placed));
                master.cluster.wait(&id).await
            }
            Err(error) => Exit::NotStarted(error.to_string()),
        };
        tracing::info!("{id} {exit}");
        // This may end the job, and the servers with it, so their step is read first.
        master.refresh_step().await;
        master.observe(Event::Exited(id, exit));
    }

    fn launch(&self, id: &ContainerId) -> Launch {
        let job = &self.master.stored.job;
        let (command, mut env, instances) = match job.group(&id.group) {
            Some(group) => (group.command.clone(), group.env.clone(), group.instances),
            None => {
                let command = ["sateen", SERVER_COMMAND, &job.name, &id.instance.to_string()]
                    .map(String::from);
                (
                    command.into(),
                    BTreeMap::new(),
                    job.servers.as_ref().map_or(0, |servers| servers.instances),
                )
            }
        };
        let own = [
            (var::HOME, self.home.to_string()),
            (var::JOB, job.name.clone()),
            (var::GROUP, id.group.clone()),
            (var::INSTANCE, id.instance.to_string()),
            (var::INSTANCES, instances.to_string()),
        ];
        env.extend(own.map(|(name, value)| (name.to_owned(), value)));
        Launch {
            command,
            folder: job.folder.clone(),
            env,
            bin: self.master.dir.bin(),
            spare_daemons: false,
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
        master.observe(Event::Assigned);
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

    async fn broken(&self, failure: Failure) {
        if matches!(failure.error, CallError::Lost(_)) {
            sleep(EXIT_LAG).await;
        }
        self.master.observe(Event::Broken(failure.to_string()));
    }
}
