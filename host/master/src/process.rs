//! A master's process: it wins the election, takes the job over, and leads until the job has ended
//! or another master may have taken its place.
//!
//! It never steps down and carries on. It exits, and its shim starts a new one.

use std::path::Path;
use std::rc::Rc;
use std::time::Duration;
use std::{fs, io};

use sateen_cluster::kubernetes::Kubernetes;
use sateen_cluster::{Cluster, Local, Signal};
use sateen_coord::{Claim, StateLog};
use sateen_model::store::StoreError;
use sateen_model::{ContainerId, LaunchId, Levels};
use sateen_spec::{JobDir, MASTER, StoredJob, write_atomically};
use sateen_wire::{Listener, serve_master};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::control::has_ended;
use crate::executor::Executor;
use crate::master::{Master, Tenure, off_thread};
use crate::planner::Input;
use crate::reserve;
use crate::service::Service;
use crate::stores::{self, Stores};

pub(crate) const ELECTION: &str = "master";
/// Within the time-out, so that a few can be late.
const BEATS: u32 = 4;
/// For the last answers to reach their commands, before the master exits.
const FAREWELL: Duration = Duration::from_secs(1);

/// Which of a job's masters a process is.
pub struct Role {
    /// From 0. A standby has its own, and keeps it when it takes over.
    pub slot: u32,
    /// It was started only to stop a job whose masters are all dead.
    pub rescues: bool,
}

#[derive(Debug, thiserror::Error)]
pub enum Parting {
    /// The binary must exit with [`sateen_cluster::GIVES_WAY`].
    #[error("this master gives way, because {0}")]
    Superseded(&'static str),
    #[error(transparent)]
    Failed(#[from] io::Error),
}

impl From<StoreError> for Parting {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Conflict(..) => Self::Superseded("another has taken over"),
            other => io::Error::other(other).into(),
        }
    }
}

/// Runs the job that is stored in `dir` to its end. `sateen` is this binary.
pub fn run(
    dir: &JobDir,
    role: Role,
    sateen: &Path,
    set_levels: impl Fn(&Levels) + 'static,
) -> Result<(), Parting> {
    sateen_wire::block_on(async {
        let (stored, local) = (dir.stored_job()?, Local::new(&dir.containers(), sateen));
        let id = ContainerId::new(MASTER, role.slot);
        let (shim, interval) =
            (local.latest(&id), stored.job.coordination.heartbeat_timeout / BEATS);
        let beat = async {
            loop {
                local.beat(&shim);
                sleep(interval).await;
            }
        };
        let work = async {
            if !has_ended(dir) {
                reserve::keep(dir);
                let mut own = LaunchId { id: id.clone(), launch: std::process::id().into() };
                if stored.job.kubernetes.is_some() {
                    // Each pod has the same process ids anew.
                    own.launch |= shim.launch << u32::BITS;
                    stores::plant_from_within(dir, &stored.job).await?;
                }
                let stores = Rc::new(Stores::open(dir, &stored.job.coordination, &own)?);
                let candidate =
                    Candidate { dir, stored, stores: stores.clone(), own, role, sateen };
                tokio::select! {
                    led = candidate.lead(Box::new(set_levels)) => led?,
                    error = stores.host() => return Err(error.into()),
                }
            }
            if has_ended(dir) {
                clear_away(dir, &local, &id).await;
            }
            Ok(())
        };
        tokio::select! {
            done = work => done.inspect_err(|_| reserve::release_if_full(dir)),
            never = beat => never,
        }
    })?
}

async fn clear_away(dir: &JobDir, local: &Local, own: &ContainerId) {
    let others = local.known_of(MASTER).into_iter().filter(|id| id != own);
    others.for_each(|id| local.signal(&local.latest(&id), Signal::Kill));
    // It tells clients that the job is over. An earlier master may have removed it.
    let _ = fs::remove_file(dir.address_file());
    reserve::release(dir);
    if let Err(error) = stores::remove(dir).await {
        tracing::warn!("cannot remove the job from the store: {error}");
    }
}

struct Candidate<'a> {
    dir: &'a JobDir,
    stored: StoredJob,
    stores: Rc<Stores>,
    /// In the store, a master's launch is its process id.
    own: LaunchId,
    role: Role,
    sateen: &'a Path,
}

impl Candidate<'_> {
    async fn lead(self, set_levels: Box<dyn Fn(&Levels)>) -> Result<(), Parting> {
        let (mut interrupt, mut terminate) =
            (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let mut told_to_stop = async move || {
            tokio::select! {
                _ = interrupt.recv() => {}
                _ = terminate.recv() => {}
            }
        };
        let _live = self.stores.shared.stay_live()?;
        let (claim, log) = tokio::select! {
            elected = self.be_elected() => elected?,
            () = told_to_stop() => return Err(Parting::Superseded("it was told to before it led")),
        };
        if has_ended(self.dir) {
            return Ok(());
        }

        let Self { dir, stored, stores, own, role, sateen } = self;
        let tenure = Tenure { id: own.id, epoch: log.epoch(), claim, stores };
        let listener = Listener::bind(dir.credentials()?)?.with_master_token(dir.master_token()?);
        let cluster: Box<dyn Cluster> = match stored.job.kubernetes {
            Some(_) => {
                Box::new(Kubernetes::open(dir, &stored.job, listener.address(), sateen).await?)
            }
            None => Box::new(Local::new(&dir.containers(), sateen)),
        };
        let master = Master::new(dir, stored, tenure, log.records(), cluster, sateen, set_levels);
        let master = Rc::new(master?);
        master.resume_commands();
        if role.rescues {
            master.observe(Input::Stop { force: false });
        }
        let shared = master.clone();
        spawn_local(async move {
            loop {
                told_to_stop().await;
                shared.observe(Input::Stop { force: false });
            }
        });

        let (address, commanders_gone) =
            (listener.address().to_owned(), listener.commanders_gone());
        // Before any launch, since a container that finds no address takes the job for over.
        if master.leads() {
            write_address(dir, &address).await?;
        }
        let shared = master.clone();
        spawn_local(serve_master(listener, move || Service::new(shared.clone())));
        let (fence, executor) = (log.fence().clone(), Executor::new(master.clone()));
        let finish = async {
            tokio::select! {
                finished = executor.run() => finished?,
                error = keep_address(&master, &address) => return Err(error),
            }
            let _ = (fs::remove_file(dir.address_file()), timeout(FAREWELL, commanders_gone).await);
            Ok(())
        };
        tokio::select! {
            biased;
            () = master.tenure.claim.lost(&fence) => Err(Parting::Superseded("it has lost its session")),
            parting = executor.keep_storing(log) => Err(parting),
            finished = finish => Ok(finished?),
        }
    }

    async fn be_elected(&self) -> Result<(Claim, StateLog), StoreError> {
        // A shim starts a master only when the last has exited, so nobody need wait for its session.
        let is_dead = |other: &LaunchId| {
            let is_ours =
                other.id == self.own.id || (self.role.rescues && other.id.group == MASTER);
            is_ours && *other != self.own
        };
        for store in [&self.stores.own, &self.stores.shared] {
            for entry in store.owned().await?.iter().filter(|entry| is_dead(&entry.owner)) {
                store.discard(&entry.path).await?;
            }
        }
        let claim = self.stores.own.campaign(ELECTION)?;
        claim.entered().await?;
        if claim.fence().is_none() {
            tracing::info!("standing by");
        }
        let log = StateLog::take_over(self.stores.own.clone(), claim.won().await?).await?;
        Ok((claim, log))
    }
}

async fn write_address(dir: &JobDir, address: &str) -> io::Result<()> {
    let (file, address) = (dir.address_file(), address.to_owned());
    off_thread(move || write_atomically(&file, address.as_bytes())).await.map_err(io::Error::other)
}

/// Writes it again if need be, since a master that was paused just before can still write its own.
async fn keep_address(master: &Master, address: &str) -> io::Error {
    loop {
        if master.dir.master_address().as_deref() != Some(address)
            && master.tenure.claim.won().await.is_ok()
            && let Err(error) = write_address(&master.dir, address).await
        {
            return error;
        }
        sleep(master.stored.job.coordination.session_timeout / BEATS).await;
    }
}
