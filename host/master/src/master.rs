//! What the executor, the handlers and the RPC service share.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sateen_cluster::Cluster;
use sateen_model::{ContainerId, Levels, Refusal, TrainerId};
use sateen_sandbox::Sandbox;
use sateen_spec::{Hidden, JobDir, JournalWriter, StoredJob, Token, timestamp};
use tokio::sync::{Mutex, Notify, oneshot};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use crate::control::master_id;
use crate::levels::LogLevels;
use crate::planner::{Input, Planner, Ticket, Time};
use crate::policies::{Loader, Policies};
use crate::servers::Servers;
use crate::{Event, GroupStatus, InstanceState, MasterStatus, Recorded, Status, handlers};

pub(crate) struct Master<C> {
    pub(crate) dir: JobDir,
    pub(crate) stored: StoredJob,
    pub(crate) token: Token,
    pub(crate) cluster: C,
    pub(crate) began: Instant,
    pub(crate) planner: RefCell<Planner>,
    /// There is something new to plan with, and then a new plan.
    pub(crate) changed: Notify,
    pub(crate) planned: Notify,
    /// How and when the job has ended.
    pub(crate) ending: OnceCell<(Event, Instant)>,
    journal: RefCell<JournalWriter>,

    pub(crate) loader: Loader,
    pub(crate) policies: RefCell<Policies>,
    pub(crate) handlers: RefCell<Vec<handlers::Queue>>,

    numbers: Cell<u64>,
    /// The commands that wait for the planner.
    pub(crate) tickets: RefCell<BTreeMap<Ticket, oneshot::Sender<Result<String, Refusal>>>>,
    pub(crate) levels: RefCell<LogLevels>,
    pub(crate) set_own_levels: Box<dyn Fn(&Levels)>,
    /// For each, a number that changes with its value.
    pub(crate) secrets: RefCell<BTreeMap<String, u64>>,
    pub(crate) metrics: RefCell<BTreeMap<String, Option<f64>>>,

    /// By server, as they are published.
    pub(crate) addresses: RefCell<BTreeMap<u32, String>>,
    pub(crate) servers: OnceCell<Servers>,
    /// Each trainer's latest. It is locked while the trainer is settled.
    pub(crate) incarnations: BTreeMap<TrainerId, Mutex<u32>>,
    /// Held while a checkpoint is saved.
    pub(crate) saving: Mutex<()>,
    pub(crate) checkpoint: RefCell<Option<PathBuf>>,
    /// The highest that the servers have told.
    pub(crate) step: Cell<u64>,
}

impl<C: Cluster> Master<C> {
    pub(crate) fn new(
        dir: &JobDir,
        cluster: C,
        sateen: &Path,
        set_own_levels: Box<dyn Fn(&Levels)>,
    ) -> io::Result<Self> {
        let stored = dir.stored_job()?;
        Ok(Self {
            dir: dir.clone(),
            token: dir.token()?,
            began: Instant::now(),
            planner: RefCell::new(Planner::new(&stored.job, cluster.nodes(&stored.job.nodes))),
            cluster,
            changed: Notify::new(),
            planned: Notify::new(),
            ending: OnceCell::new(),
            journal: JournalWriter::open(&dir.events(), Default::default())?.into(),
            loader: Loader { sandbox: Arc::new(Sandbox::new(sateen)?), dir: dir.clone() },
            policies: RefCell::default(),
            handlers: RefCell::default(),
            numbers: Cell::new(0),
            tickets: RefCell::default(),
            levels: RefCell::default(),
            set_own_levels,
            secrets: RefCell::new(
                dir.secrets().names().into_iter().map(|name| (name, 0)).collect(),
            ),
            metrics: RefCell::default(),
            addresses: RefCell::default(),
            servers: OnceCell::new(),
            incarnations: stored.job.trainers().map(|id| (id, Mutex::new(0))).collect(),
            saving: Mutex::new(()),
            checkpoint: RefCell::default(),
            step: Cell::new(stored.start.step),
            stored,
        })
    }

    pub(crate) fn now(&self) -> Time {
        self.began.elapsed()
    }

    /// Counts up from 1.
    pub(crate) fn next_number(&self) -> u64 {
        self.numbers.update(|number| number + 1);
        self.numbers.get()
    }

    pub(crate) fn observe(&self, input: Input) {
        self.planner.borrow_mut().observe(input, self.now());
        self.changed.notify_waiters();
    }

    pub(crate) fn record(&self, event: Event) {
        tracing::info!("{event}");
        let recorded = Recorded { time: timestamp(), event };
        if let Err(error) = self.journal.borrow_mut().append(&recorded) {
            tracing::warn!("cannot record an event: {error}");
        }
        handlers::tell(&self.handlers.borrow(), &recorded, self.now());
    }

    /// Makes a container's own words fit for a status: short, on one line, and without secrets.
    pub(crate) fn fit_to_show(&self, text: &str) -> String {
        const MOST_CHARS: usize = 400;
        let mut bytes = text.as_bytes().to_vec();
        Hidden::in_file(self.dir.secrets().hidden_file()).hide(&mut bytes);
        let plain = |letter: char| if letter.is_control() { ' ' } else { letter };
        String::from_utf8_lossy(&bytes).chars().take(MOST_CHARS).map(plain).collect()
    }

    /// Asks `probe` now and after each plan, until it has an answer.
    pub(crate) async fn until<T>(
        &self,
        probe: impl Fn(&mut Planner) -> Result<Option<T>, Refusal>,
    ) -> Result<T, Refusal> {
        loop {
            let planned = self.planned.notified();
            if let Some(answer) = probe(&mut self.planner.borrow_mut())? {
                return Ok(answer);
            }
            planned.await;
        }
    }

    /// Waits until the servers are ready, which the planner limits. `None` if the job has none.
    pub(crate) async fn await_ready(&self) -> Result<Option<&Servers>, Refusal> {
        self.until(|planner| match planner.is_ready() {
            ready if planner.is_broken() || (planner.is_ending() && !ready) => {
                Err(planner.ending_refusal())
            }
            ready => Ok(ready.then(|| self.servers.get())),
        })
        .await
    }

    pub(crate) async fn await_servers(&self) -> Result<&Servers, Refusal> {
        self.await_ready().await?.ok_or_else(|| Refusal::Invalid("this job has no servers".into()))
    }

    pub(crate) async fn refresh_step(&self) {
        if let Some(servers) = self.servers.get()
            && let Some(step) = servers.step().await
        {
            self.step.update(|known| known.max(step));
        }
    }

    /// Its state is never a final one, which comes only once the master has done all else.
    pub(crate) fn status(&self) -> Status {
        let mut status = Status {
            step: self.step.get(),
            master: MasterStatus { pid: Some(std::process::id()), ..MasterStatus::default() },
            secrets: self.secrets.borrow().keys().cloned().collect(),
            metrics: self.metrics.borrow().clone(),
            checkpoint: self.checkpoint.borrow().clone(),
            ..bare_status(&self.stored, &self.planner.borrow())
        };
        for (name, GroupStatus { log_levels, .. }) in &mut status.groups {
            *log_levels = self.levels.borrow().of(name).to_string();
        }
        status
    }

    /// The status, with what has to be asked for.
    pub(crate) async fn measure(&self) -> Status {
        // Taken first, so that whatever it shows as running has begun when it is measured.
        let mut status = self.status();
        let (usage, ()) = tokio::join!(self.cluster.usage(), self.refresh_step());
        status.step = self.step.get();
        let of = |id: ContainerId| {
            usage.get(&id).map(|used| (used.memory_bytes, used.cpu_seconds)).unzip()
        };
        (status.master.memory_bytes, status.master.cpu_seconds) = of(master_id());
        for (name, group) in &mut status.groups {
            for it in group.instances.iter_mut().filter(|it| it.state == InstanceState::Running) {
                (it.memory_bytes, it.cpu_seconds) = of(ContainerId::new(name, it.id));
            }
        }
        status
    }
}

/// What can be said of a job without a master.
pub(crate) fn bare_status(stored: &StoredJob, planner: &Planner) -> Status {
    Status {
        name: stored.job.name.clone(),
        state: planner.state(),
        reason: planner.reason().map(str::to_owned),
        step: stored.start.step,
        master: MasterStatus::default(),
        groups: planner.groups(),
        nodes: planner.nodes(),
        plugins: stored.plugins.clone(),
        secrets: Vec::new(),
        metrics: BTreeMap::new(),
        checkpoint: None,
    }
}

/// A slow disk or plugin must not keep the master from answering.
pub(crate) async fn off_thread<T: Send + 'static, E: ToString>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, String> {
    let done = spawn_blocking(|| work().map_err(|error| error.to_string())).await;
    done.map_err(|error| error.to_string())?
}
