//! What the executor, the handlers and the RPC service share.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::SystemTime;
use std::{io, iter};

use sateen_cluster::Cluster;
use sateen_coord::{Claim, Endpoint, Records};
use sateen_model::{ContainerId, Epoch, Levels, Refusal};
use sateen_sandbox::Sandbox;
use sateen_spec::{
    Credentials, Hidden, JobDir, JournalReader, JournalWriter, MASTER, StoredJob, read_versioned,
    timestamp,
};
use sateen_wire::Router;
use tokio::sync::{Mutex, Notify, watch};
use tokio::task::spawn_blocking;
use tokio::time::Instant;

use crate::book::{Answer, Book, since_1970};
use crate::history::History;
use crate::last_save::LastSave;
use crate::links::Links;
use crate::planner::{Input, Planner, Ticket, Time};
use crate::policies::{Loader, Policies};
use crate::stores::Stores;
use crate::{Event, PluginUsage, Recorded, ShardsStatus, Status, handlers};

/// How far back a new master reads the journal. It holds more events than a handler can be behind.
const RECENT_EVENT_BYTES: u64 = 8 << 20;

/// What makes a master the one that leads.
pub(crate) struct Tenure {
    pub(crate) id: ContainerId,
    pub(crate) epoch: Epoch,
    pub(crate) claim: Claim,
    pub(crate) stores: Rc<Stores>,
}

pub(crate) struct Master {
    pub(crate) dir: JobDir,
    pub(crate) stored: StoredJob,
    pub(crate) credentials: Credentials,
    pub(crate) tenure: Tenure,
    pub(crate) cluster: Box<dyn Cluster>,
    /// When this master began, by its own clock and by the job's.
    began: (Instant, Time),

    // These two are stored, and all below is not.
    pub(crate) planner: RefCell<Planner>,
    pub(crate) book: RefCell<Book>,

    /// There is something new to plan with, and then a new plan.
    pub(crate) changed: Notify,
    pub(crate) planned: Notify,
    /// How many changes there have been, and how many of them are stored.
    pub(crate) changes: Cell<u64>,
    pub(crate) stored_changes: watch::Sender<u64>,
    /// How and when the job has ended.
    pub(crate) ending: OnceCell<(Event, Instant)>,
    journal: RefCell<JournalWriter>,
    pub(crate) history: RefCell<History>,
    /// The journal's end, for the handlers to catch up with.
    pub(crate) recent_events: Cell<Vec<Recorded>>,

    pub(crate) loader: Loader,
    pub(crate) policies: RefCell<Policies>,
    pub(crate) handlers: RefCell<Vec<handlers::Queue>>,
    /// A successor goes on from the last status that was recorded.
    pub(crate) plugin_usage: RefCell<BTreeMap<String, PluginUsage>>,

    pub(crate) connections: Cell<u64>,
    pub(crate) set_own_levels: Box<dyn Fn(&Levels)>,
    /// For each, a number that changes with its value.
    pub(crate) secrets: RefCell<BTreeMap<String, u64>>,
    pub(crate) services: RefCell<BTreeMap<String, Vec<Endpoint>>>,
    /// A container has ended, and may have entries in the store.
    pub(crate) has_leftovers: Notify,

    /// It has the last map that was stored.
    pub(crate) router: Router,
    pub(crate) links: Links,
    /// For the job's last status.
    pub(crate) last_shards: Cell<Option<ShardsStatus>>,
    /// Held while a swap's plugin is compiled, which can take much memory.
    pub(crate) compiling: Mutex<()>,
    /// Held while a secret changes, so that two changes keep their order everywhere.
    pub(crate) changing_secrets: Mutex<()>,
    /// The swaps that may have a plugin's file which the book does not name yet.
    pub(crate) placing_files: Cell<usize>,
    /// Held while the servers' optimizers change, and while a checkpoint is saved.
    pub(crate) switching: Mutex<()>,
    /// Held until a periodic checkpoint is committed, so that the last one comes after it.
    pub(crate) saving_periodically: Mutex<()>,
    /// Held while checkpoints are verified, committed, removed, or chosen to go back to.
    pub(crate) committing: Mutex<()>,
    /// The number of the setback after which this master holds the job for the saves of a replay.
    pub(crate) replay_held_after: Cell<Option<u64>>,
    /// When the latest attempt at a save stopped waiting for others, and began its own work.
    pub(crate) save_began: Cell<tokio::time::Instant>,
    pub(crate) last_save: RefCell<LastSave>,
    /// A swap that a rollback has come before.
    pub(crate) overtaken: Cell<Option<Ticket>>,
    /// The highest that the servers have told, since the job last went back.
    pub(crate) step: Cell<u64>,
}

impl Master {
    /// Goes on from `records`, which are empty for a job's first master.
    pub(crate) fn new(
        dir: &JobDir,
        stored: StoredJob,
        tenure: Tenure,
        records: &Records,
        cluster: Box<dyn Cluster>,
        sateen: &Path,
        set_own_levels: Box<dyn Fn(&Levels)>,
    ) -> io::Result<Self> {
        let damaged = |error| io::Error::other(format!("the master's state is damaged: {error}"));
        let offers = cluster.nodes(&stored.job.nodes);
        let nodes = offers.iter().map(|offer| offer.node.clone()).collect();
        let planner = Planner::restore(&stored.job, stored.shards, nodes, records);
        let (planner, mut book) =
            (planner.map_err(damaged)?, Book::restore(&stored, records).map_err(damaged)?);
        let mut journal = JournalReader::recent(&dir.events(), RECENT_EVENT_BYTES)?;
        let recent: Vec<Recorded> = iter::from_fn(|| journal.read()).collect();
        let journaled = recent.iter().map(|it| it.number).max().unwrap_or(0);
        book.events.retain(|event| event.number > journaled);
        set_own_levels(&book.levels.of(MASTER));

        let (credentials, epoch) = (dir.credentials()?, tenure.epoch);

        let elapsed = since_1970(SystemTime::now()).saturating_sub(book.tally.began);
        let master = Self {
            dir: dir.clone(),
            began: (Instant::now(), elapsed.max(book.tally.time)),
            changed: Notify::new(),
            planned: Notify::new(),
            changes: Cell::new(0),
            stored_changes: watch::Sender::new(0),
            ending: OnceCell::new(),
            journal: JournalWriter::open(&dir.events(), Default::default())?.into(),
            history: History::open(&dir.history())?.into(),
            recent_events: Cell::new(recent),
            loader: Loader {
                sandbox: Arc::new(Sandbox::new(sateen)?.with_cache(&dir.cache())),
                dir: dir.clone(),
            },
            policies: RefCell::default(),
            handlers: RefCell::default(),
            plugin_usage: read_versioned(&dir.status_file())
                .map(|last: Status| last.plugin_usage)
                .unwrap_or_default()
                .into(),
            connections: Cell::new(0),
            secrets: RefCell::new(dir.secrets().versions()),
            services: RefCell::default(),
            has_leftovers: Notify::new(),
            router: Router::new(
                credentials.clone(),
                Refusal::Failed("the servers are not ready".into()),
            ),
            links: Links::default(),
            last_shards: Cell::new(None),
            compiling: Mutex::new(()),
            changing_secrets: Mutex::new(()),
            placing_files: Cell::new(0),
            switching: Mutex::new(()),
            saving_periodically: Mutex::new(()),
            committing: Mutex::new(()),
            replay_held_after: Cell::new(None),
            save_began: tokio::time::Instant::now().into(),
            last_save: RefCell::default(),
            overtaken: Cell::new(None),
            step: Cell::new(book.tally.step),
            planner: RefCell::new(planner),
            book: RefCell::new(book),
            set_own_levels,
            stored,
            credentials,
            tenure,
            cluster,
        };
        master.observe(Input::Nodes(offers));
        for (policy, active) in
            master.book.borrow().plugins.placements.iter().filter(|it| it.1.swapped)
        {
            master.observe(Input::PolicySwapped {
                policy: policy.clone(),
                plugin: active.plugin.clone(),
            });
        }
        if !records.is_empty() {
            master.record(Event::MasterChanged { epoch: epoch.0, pid: std::process::id() });
            master.has_leftovers.notify_one();
        }
        Ok(master)
    }

    pub(crate) fn now(&self) -> Time {
        self.began.1 + self.began.0.elapsed()
    }

    /// Whether it is certain that no other master has taken over.
    pub(crate) fn leads(&self) -> bool {
        self.tenure.claim.fence().is_some()
    }

    /// The planner or the book has changed, or may have.
    pub(crate) fn touch(&self) {
        self.changes.update(|changes| changes + 1);
        self.changed.notify_waiters();
    }

    /// Returns when the state as it is now would outlive this master, and this master still leads.
    /// Whatever is told to others or done to the world comes after it.
    pub(crate) async fn durable(&self) {
        self.touch();
        let changes = self.changes.get();
        drop(self.stored_changes.subscribe().wait_for(|&stored| stored >= changes).await);
    }

    pub(crate) fn observe(&self, input: Input) {
        self.planner.borrow_mut().observe(input, self.now());
        self.touch();
    }

    pub(crate) fn answer(&self, ticket: Ticket, answer: Answer) {
        let failed = self.book.borrow_mut().commands.close(ticket, answer);
        if let Some((handler, reason)) = failed.filter(|_| !self.planner.borrow().is_ending()) {
            self.record(Event::ActionFailed { handler, reason });
        }
        self.touch();
    }

    /// It reaches the journal and the handlers once it is stored, with the change that it tells of.
    pub(crate) fn record(&self, event: Event) {
        if let Event::PluginFault { role: Some(role), name, .. } = &event {
            self.plugin_usage.borrow_mut().entry(role.key(name)).or_default().faults += 1;
        }
        let mut book = self.book.borrow_mut();
        book.tally.events += 1;
        let number = book.tally.events;
        book.events.push(Recorded { time: timestamp(), number, event });
        self.touch();
    }

    /// The first `count` of the book's events are stored.
    pub(crate) fn publish_events(&self, count: usize) {
        let events = Vec::from_iter(self.book.borrow_mut().events.drain(..count));
        for recorded in events {
            tracing::info!("{}", recorded.event);
            if let Err(error) = self.journal.borrow_mut().append(&recorded) {
                tracing::warn!("cannot record an event: {error}");
            }
            handlers::tell(&self.handlers.borrow(), &recorded, self.now());
        }
    }

    /// A trainer's latest, or 0.
    pub(crate) fn incarnation(&self, trainer: &ContainerId) -> u32 {
        self.book.borrow().incarnations.get(&trainer.to_string()).copied().unwrap_or(0)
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

    pub(crate) async fn await_ending(&self) -> Refusal {
        let ending =
            self.until(|planner| Ok(planner.is_ending().then(|| planner.ending_refusal())));
        ending.await.unwrap_or_else(|refusal| refusal)
    }

    /// Waits until any servers are ready, which the planner limits.
    pub(crate) async fn await_ready(&self) -> Result<(), Refusal> {
        self.until(|planner| match planner.is_ready() {
            ready if planner.is_broken() || (planner.is_ending() && !ready) => {
                Err(planner.ending_refusal())
            }
            ready => Ok(ready.then_some(())),
        })
        .await
    }
}

/// A slow disk or plugin must not keep the master from answering.
pub(crate) async fn off_thread<T: Send + 'static, E: ToString>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, String> {
    let done = spawn_blocking(|| work().map_err(|error| error.to_string())).await;
    done.map_err(|error| error.to_string())?
}
