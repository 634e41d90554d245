//! A master's process: it wins the election, takes the job over, and leads until the job has ended
//! or another master may have taken its place.
//!
//! A master never steps down and keeps running. It exits, and its shim starts a new one.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;
use std::{fs, io};

use sateen_cluster::{Cluster, Local, MasterSlot};
use sateen_coord::trees::MasterSessions;
use sateen_coord::{Claim, StateLog, trees};
use sateen_job_folder::{JobDir, reserve};
use sateen_machine::write_atomically;
use sateen_model::store::StoreError;
use sateen_model::{ContainerId, LaunchId, Levels, Signal};
use sateen_planner::Input;
use sateen_spec::{MASTER, StoredJob};
use sateen_wire::{Listener, StopSignals, off_thread, serve_master};
use tokio::task::spawn_local;
use tokio::time::{sleep, timeout};

use crate::core::Core;
use crate::executor::Executor;
use crate::history::History;
use crate::master::Master;
use crate::service::Service;
use crate::tenure::{Departure, ELECTION, Tenure};

/// The number of heartbeats within one time-out, so that a few can be late.
const BEATS: u32 = 4;
/// How long the master waits before it exits, so that the last answers reach their commands.
const EXIT_GRACE: Duration = Duration::from_secs(1);

/// Runs the job that is stored in `dir` to its end.
pub fn run(
    dir: &JobDir,
    slot: MasterSlot,
    set_levels: Box<dyn Fn(&Levels)>,
) -> Result<(), Departure> {
    crate::heap::share();
    sateen_wire::block_on(async {
        let (stored, local) = (dir.stored_job()?, Local::of(dir)?);
        let id = ContainerId::new(MASTER, slot.number);
        let (shim, interval) =
            (local.latest(&id), stored.job.coordination.heartbeat_timeout / BEATS);
        let beat = async {
            loop {
                local.beat(&shim);
                sleep(interval).await;
            }
        };
        let work = async {
            if !dir.has_ended() {
                reserve::keep(dir);
                let mut own = LaunchId { id: id.clone(), launch: std::process::id().into() };
                if !stored.job.is_local() {
                    // A master that moves to another pod can get the same process id again.
                    own.launch |= shim.launch << u32::BITS;
                    trees::plant_from_within(dir, &stored.job).await?;
                }
                let stores = Rc::new(MasterSessions::open(dir, &stored.job.coordination, &own)?);
                let candidate = Candidate { dir, stored, stores: stores.clone(), own, slot };
                tokio::select! {
                    led = candidate.lead(set_levels) => led?,
                    error = stores.host() => return Err(error.into()),
                }
            }
            if dir.has_ended() {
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
    // A missing address tells clients that the job is over. An earlier master may have removed it.
    let _ = fs::remove_file(dir.address_file());
    reserve::release(dir);
    if let Err(error) = trees::remove(dir).await {
        tracing::warn!("cannot remove the job from the store: {error}");
    }
}

struct Candidate<'a> {
    dir: &'a JobDir,
    stored: StoredJob,
    stores: Rc<MasterSessions>,
    /// This master's identity in the store, where its launch number is its process id.
    own: LaunchId,
    slot: MasterSlot,
}

impl Candidate<'_> {
    async fn lead(self, set_levels: Box<dyn Fn(&Levels)>) -> Result<(), Departure> {
        let mut signals = StopSignals::catch()?;
        let _live = self.stores.shared.stay_live()?;
        let (claim, log) = tokio::select! {
            elected = self.be_elected() => elected?,
            () = signals.next() => return Err(Departure::Superseded("it was told to before it led")),
        };
        if self.dir.has_ended() {
            return Ok(());
        }

        let Self { dir, stored, stores, own, slot } = self;
        let tenure = Tenure { id: own.id, epoch: log.epoch(), claim, stores };
        let listener = listen(dir)?.with_master_token(dir.master_token()?);
        let cluster = sateen_cluster::open_cluster(dir, &stored.job, listener.address()).await?;
        let master = Rc::new(Master::new(
            Core::new(dir, stored, tenure, log.records(), cluster)?,
            set_levels,
        )?);
        let core = master.core.clone();
        master.commands.resume();
        master.registry.has_leftovers.notify_one();
        if slot.rescues {
            core.observe(Input::Stop { force: false });
        }
        let shared = core.clone();
        spawn_local(async move {
            loop {
                signals.next().await;
                shared.observe(Input::Stop { force: false });
            }
        });

        let (history, (executor, recent)) = (History::open(dir)?, Executor::start(master.clone())?);
        let (address, commanders_gone) =
            (listener.address().to_owned(), listener.commanders_gone());
        // Write the address before any launch. A container that finds none takes the job as over.
        if core.leads() {
            write_address(dir, &address).await?;
        }
        let connections = Cell::new(0);
        spawn_local(serve_master(listener.with_tickets(core.tickets.clone()), move |right| {
            connections.update(|count| count + 1);
            Service { master: master.clone(), connection: connections.get(), right }
        }));
        let fence = log.fence().clone();
        let finish = async {
            tokio::select! {
                finished = executor.run(history, recent) => finished?,
                error = keep_address(&core, &address) => return Err(error),
            }
            let _ =
                (fs::remove_file(dir.address_file()), timeout(EXIT_GRACE, commanders_gone).await);
            Ok(())
        };
        tokio::select! {
            biased;
            () = core.tenure.claim.lost(&fence) => Err(Departure::Superseded("it has lost its session")),
            departure = executor.keep_storing(log) => Err(departure),
            finished = finish => Ok(finished?),
        }
    }

    async fn be_elected(&self) -> Result<(Claim, StateLog), StoreError> {
        // A shim starts a master only after the last has exited, so its session is not waited out.
        let is_dead = |other: &LaunchId| {
            let is_ours =
                other.id == self.own.id || (self.slot.rescues && other.id.group == MASTER);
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

/// Listens on the last master's port if that is free, since tickets name it.
fn listen(dir: &JobDir) -> io::Result<Listener> {
    let last = fs::read_to_string(dir.port_file()).ok().and_then(|port| port.parse().ok());
    let credentials = dir.credentials()?;
    let listener = Listener::bind_port(credentials.clone(), last.unwrap_or(0))
        .or_else(|_| Listener::bind(credentials))?;
    // If this fails, the holders of tickets ask the servers for the next master.
    let _ = fs::write(dir.port_file(), listener.port()?.to_string());
    Ok(listener)
}

async fn write_address(dir: &JobDir, address: &str) -> io::Result<()> {
    let (file, address) = (dir.address_file(), address.to_owned());
    off_thread(move || write_atomically(&file, address.as_bytes())).await.map_err(io::Error::other)
}

/// Keeps the address file current, since a paused earlier master can still overwrite it late.
async fn keep_address(core: &Core, address: &str) -> io::Error {
    loop {
        if core.dir.master_address().as_deref() != Some(address)
            && core.tenure.claim.won().await.is_ok()
            && let Err(error) = write_address(&core.dir, address).await
        {
            return error;
        }
        sleep(core.stored.job.coordination.session_timeout / BEATS).await;
    }
}
