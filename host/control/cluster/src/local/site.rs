//! A job on this machine, as the user's commands start and reach it.

use std::fs::{self, File};
use std::io;
use std::time::Duration;

use async_trait::async_trait;
use futures::future::{LocalBoxFuture, join_all};
use sateen_coord::trees;
use sateen_job_folder::{JobDir, reserve};
use sateen_model::{Command, ContainerId, Error, LaunchId, Node, Refusal, Signal};
use sateen_spec::{MASTER, SERVERS};
use sateen_status::{InstanceState, JobState, Status};
use sateen_text::Problems;
use sateen_wire::{CallError, MasterStub};
use tokio::time::{sleep, timeout};

use crate::certificates::make_certificates;
use crate::listening::own_address;
use crate::site::{Result, ask_for_status};
use crate::{Cluster, Launcher, Local, MasterSlot, NewRun, Site, ToMaster, no_master_message};

/// The time limit for a master to listen. That takes milliseconds, unless the machine is starved.
const LISTEN_LIMIT: Duration = Duration::from_secs(60);
/// The pause between two attempts to reach a master.
const RETRY: Duration = Duration::from_millis(10);

pub(crate) struct LocalSite {
    dir: JobDir,
    local: Local,
}

#[async_trait(?Send)]
impl Launcher for LocalSite {
    fn furnish(&self, run: &NewRun<'_>) -> io::Result<Vec<Node>> {
        let NewRun { dir, stored, .. } = run;
        run.furnish_shared_folder()?;
        if stored.job.listen.is_some() {
            make_certificates(dir)?;
        }
        trees::plant_in_folder(dir, &stored.job.coordination)?;
        Ok(self.local.nodes(&stored.job.nodes).into_iter().map(|offer| offer.node).collect())
    }

    async fn start(self: Box<Self>, run: &NewRun<'_>, lock: File) -> Result<Box<dyn Site>> {
        for number in 0..=run.stored.job.coordination.standby_masters {
            self.local.launch_master(&self.dir, MasterSlot { number, rescues: false }).await?;
        }
        drop(lock);
        let listening = async {
            while self.dir.master_address().is_none() && self.local.has_master() {
                sleep(Duration::from_millis(2)).await;
            }
        };
        let late = |_| Error::failed(format!("the master did not listen within {LISTEN_LIMIT:?}"));
        timeout(LISTEN_LIMIT, listening).await.map_err(late)?;
        Ok(self)
    }
}

#[async_trait(?Send)]
impl Site for LocalSite {
    async fn goes_on(&self) -> Result<bool> {
        Ok(self.local.has_master())
    }

    async fn ended(&self) -> Result {
        while self.local.has_master() {
            join_all(self.masters().iter().map(|id| self.local.wait_until_dead(id))).await;
        }
        Ok(())
    }

    async fn connect(&self) -> std::result::Result<MasterStub, CallError> {
        loop {
            match MasterStub::connect_to_command(&self.dir).await {
                Err(CallError::Refused(Refusal::Failed(_)))
                    if self.local.has_master() && !self.dir.has_ended() => {}
                Err(CallError::Lost(_)) if self.local.has_master() => {}
                outcome => return outcome,
            }
            sleep(RETRY).await;
        }
    }

    async fn status(&self) -> Result<Status> {
        if self.local.has_master()
            && let Some(status) = ask_for_status(self).await?
        {
            return Ok(status);
        }
        // In this order, because a master records the job's end before it exits.
        let (supervised, mut status) = (self.local.has_master(), self.dir.status()?);
        if !status.state.is_final() {
            self.do_without_master(&mut status, supervised);
        }
        Ok(status)
    }

    async fn command<'a>(&self, command: Command, to_master: &ToMaster<'a>) -> Result<String> {
        if let Command::Stop { .. } = command {
            self.masters().iter().for_each(|id| self.local.wake_shim(id));
        }
        reserve::release_if_full(&self.dir);
        to_master(command).await
    }

    async fn rescue(&self, stop: LocalBoxFuture<'_, Result>) -> Result {
        if self.dir.has_ended() {
            return Ok(());
        }
        reserve::release_if_full(&self.dir);
        let lock = self.dir.lock()?;
        if self.dir.has_ended() || self.local.has_master() {
            return Ok(());
        }
        let launched =
            self.local.launch_master(&self.dir, MasterSlot { number: 0, rescues: true }).await;
        drop(lock);
        let stopped = if launched.is_ok() { stop.await } else { Ok(()) };
        if !self.local.running().iter().any(|which| which.id.group == SERVERS) {
            if stopped.is_err() {
                self.kill_masters().await;
            }
            return Ok(());
        }
        let name = self.dir.name();
        stopped.and(Err(Error::failed(format!(
            "no master could save the model, so the servers run on; see `sateen logs {name} master`. \
             `sateen stop {name} --force` would kill the job, without a checkpoint"
        ))))
    }

    async fn kill_masters(&self) {
        let masters = Vec::from_iter(self.masters().iter().map(|id| self.local.latest(id)));
        self.end_all(&masters, Signal::Kill).await;
    }

    async fn clear(&self, force: bool, warn: &dyn Fn(String)) -> Result {
        // The lock keeps a new run out. A run that has already begun must be left alone.
        let lock = self
            .dir
            .lock()
            .inspect_err(|error| warn(format!("cannot keep a new run out: {error}")));
        if self.local.has_master() {
            return Ok(());
        }
        let (left, grace) =
            (self.local.running(), self.dir.stored_job().map(|it| it.job.longest_grace()));
        if force
            || timeout(grace.unwrap_or_default(), self.end_all(&left, Signal::Terminate))
                .await
                .is_err()
        {
            self.end_all(&left, Signal::Kill).await;
        }
        // Usually both are gone already. A missing address tells clients that the job is over.
        let _ = (fs::remove_file(self.dir.address_file()), self.dir.remove_staging());
        reserve::release(&self.dir);
        trees::remove(&self.dir).await.unwrap_or_else(|error| warn(error.to_string()));
        let mut status: Status = self.dir.status()?;
        if !status.state.is_final() {
            self.do_without_master(&mut status, false);
            if force {
                (status.state, status.reason) = (JobState::Stopped, None);
            }
            self.dir.set_status(&status)?;
        }
        drop(lock);
        Ok(())
    }
}

impl LocalSite {
    pub(crate) fn of(dir: &JobDir) -> io::Result<Self> {
        Ok(Self { dir: dir.clone(), local: Local::of(dir)? })
    }

    pub(crate) async fn prepare(
        NewRun { file, dir, stored, tokens, .. }: &NewRun<'_>,
    ) -> Result<Self> {
        if let Some(name) = &stored.job.listen {
            own_address(name).map_err(|error| {
                let why = format!("`cluster.listen` must be where others reach this machine, and cannot be {name:?}: {error}");
                Error::bad_input(Problems::from(file.problem(&["cluster", "listen"], why)))
            })?;
        }
        if let Some(ensemble) = &stored.job.coordination.zookeeper {
            trees::plant_in_zookeeper(ensemble, dir.name(), tokens).await?;
        }
        Ok(Self::of(dir)?)
    }

    fn masters(&self) -> Vec<ContainerId> {
        self.local.known_of(MASTER)
    }

    async fn end_all(&self, all: &[LaunchId], signal: Signal) {
        all.iter().for_each(|which| self.local.signal(which, signal));
        join_all(all.iter().map(|which| self.local.wait(which))).await;
    }

    /// Brings the last recorded status up to date, by looking at the containers.
    fn do_without_master(&self, status: &mut Status, supervised: bool) {
        let running = Vec::from_iter(self.local.running().into_iter().map(|which| which.id));
        let lives = |&pid: &u32| self.masters().iter().any(|id| self.local.pid(id) == Some(pid));
        let pid = status.master.pid.filter(lives);
        if supervised {
            let (absence, name) = (no_master_message(&self.dir), self.dir.name());
            let reason = format!(
                "the master does not answer, and {absence} yet; see `sateen logs {name} master`"
            );
            status.lose_master(true, reason);
        } else {
            status.lose_master(false, self.abandonment(!running.is_empty()));
            status.state = JobState::Failed;
        }
        status.master.pid = pid;
        for (name, group) in &mut status.groups {
            for instance in group.instances.iter_mut().filter(|it| !it.state.is_final()) {
                let id = ContainerId::new(name, instance.id);
                instance.state = match () {
                    () if running.contains(&id) => InstanceState::Running,
                    () if supervised => InstanceState::Pending,
                    () => InstanceState::Stopped,
                };
                instance.exit = self.local.exit(&id).map(|exit| exit.to_string());
                instance.ready &= instance.state == InstanceState::Running;
                (instance.pending, instance.shards) = (None, None);
            }
        }
    }

    fn abandonment(&self, has_containers: bool) -> String {
        let exit = self.masters().iter().find_map(|id| self.local.exit(id));
        let (how, name) = (exit.map_or("is gone".into(), |exit| exit.to_string()), self.dir.name());
        let left = match () {
            () if has_containers => format!("; its containers run on until `sateen stop {name}`"),
            () if self.dir.staging().exists() => {
                format!("; `sateen stop {name}` removes its secrets and files")
            }
            () => String::new(),
        };
        format!("nothing supervises the job: its master {how}{left}")
    }
}
