//! What all parts of a master share: the planner, the stored state, and the waits for both.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use sateen_cluster::Cluster;
use sateen_credentials::{Credentials, Redactor};
use sateen_fleet::Limits;
use sateen_job_folder::JobDir;
use sateen_journal::timestamp;
use sateen_model::{ContainerId, Records, Refusal, Role};
use sateen_planner::{Answer, Input, MasterState, Planner, Ticket, Time, since_1970};
use sateen_spec::StoredJob;
use sateen_status::{Event, PluginUsage, Recorded};
use sateen_wire::{Maps, Network, Router, Tickets};
use tokio::sync::{Mutex, Notify, watch};
use tokio::time::Instant;

use crate::figures::{Clients, MemoryTrends, Tables};
use crate::tenure::Tenure;

pub(crate) struct Core {
    pub(crate) dir: JobDir,
    pub(crate) stored: StoredJob,
    pub(crate) credentials: Credentials,
    pub(crate) tenure: Tenure,
    pub(crate) cluster: Box<dyn Cluster>,
    /// When this master began, by its own clock and by the job's.
    began: (Instant, Time),

    // These two fields are stored, and those below are not.
    pub(crate) planner: RefCell<Planner>,
    pub(crate) state: RefCell<MasterState>,

    /// `changed` fires when there is something new to plan with, and `planned` after each plan.
    pub(crate) changed: Notify,
    pub(crate) planned: Notify,
    /// How many changes there have been, and how many of them are stored.
    pub(crate) changes: Cell<u64>,
    pub(crate) stored_changes: watch::Sender<u64>,
    /// Each plugin's calls and faults. A successor goes on from the last recorded status.
    pub(crate) plugin_usage: RefCell<BTreeMap<String, PluginUsage>>,
    pub(crate) clients: RefCell<Clients>,
    pub(crate) tables: Tables,
    pub(crate) memory_trends: RefCell<MemoryTrends>,

    /// Routes calls to the servers, by the last shard map that was stored.
    pub(crate) router: Router,
    /// The servers' memory limits, as they were last stored and shown to them.
    pub(crate) limits: watch::Sender<Limits>,
    /// The tickets that are valid, likewise. This master's own listener admits them too.
    pub(crate) tickets: Tickets,
    /// Held while the servers' optimizers change, and while a checkpoint is saved.
    pub(crate) switching: Mutex<()>,
    /// The highest step that the servers have reported since the job last rewound.
    pub(crate) step: Cell<u64>,
}

impl Core {
    /// Goes on from `records`, which are empty for a job's first master.
    pub(crate) fn new(
        dir: &JobDir,
        stored: StoredJob,
        tenure: Tenure,
        records: &Records,
        cluster: Box<dyn Cluster>,
    ) -> io::Result<Self> {
        let damaged = |error| io::Error::other(format!("the master's state is damaged: {error}"));
        let offers = cluster.nodes(&stored.job.nodes);
        let nodes = offers.iter().map(|offer| offer.node.clone()).collect();
        let planner = Planner::restore(&stored.job, stored.shards, nodes, records);
        let (planner, state) = (
            planner.map_err(damaged)?,
            MasterState::restore(&stored, records, SystemTime::now()).map_err(damaged)?,
        );
        let (credentials, epoch) = (dir.credentials()?, tenure.epoch);

        let elapsed = since_1970(SystemTime::now()).saturating_sub(state.run.began);
        let last = dir.status().unwrap_or_default();
        let core = Self {
            dir: dir.clone(),
            began: (Instant::now(), elapsed.max(state.run.time)),
            changed: Notify::new(),
            planned: Notify::new(),
            changes: Cell::new(0),
            stored_changes: watch::Sender::new(0),
            plugin_usage: last.plugin_usage.into(),
            clients: RefCell::default(),
            tables: Tables::new(last.parameters),
            memory_trends: RefCell::default(),
            router: Router::new(
                Network::for_control(credentials.clone()),
                Maps::new(Refusal::Failed("the servers are not ready".into())),
            ),
            limits: watch::Sender::default(),
            tickets: Tickets::new(state.tickets.clone()),
            switching: Mutex::new(()),
            step: Cell::new(state.run.step),
            planner: RefCell::new(planner),
            state: RefCell::new(state),
            stored,
            credentials,
            tenure,
            cluster,
        };
        core.observe(Input::Nodes(offers));
        if core.cluster.queues() {
            core.observe(Input::ClusterQueues);
        }
        for (policy, active) in
            core.state.borrow().plugins.placements.iter().filter(|it| it.1.swapped)
        {
            core.observe(Input::PolicySwapped {
                policy: policy.clone(),
                plugin: active.plugin.clone(),
            });
        }
        if !records.is_empty() {
            core.record(Event::MasterChanged { epoch: epoch.0, pid: std::process::id() });
        }
        Ok(core)
    }

    pub(crate) fn now(&self) -> Time {
        self.began.1 + self.began.0.elapsed()
    }

    /// Whether it is certain that no other master has taken over.
    pub(crate) fn leads(&self) -> bool {
        self.tenure.claim.fence().is_some()
    }

    /// Notes that the planner or the stored state may have changed, which triggers a plan.
    pub(crate) fn touch(&self) {
        self.changes.update(|changes| changes + 1);
        self.changed.notify_waiters();
    }

    /// Returns once the current state is stored for a successor, and this master still leads. Every
    /// answer and every outside effect must come after this.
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
        let failed = self.state.borrow_mut().commands.close(ticket, answer);
        if let Some((handler, reason)) = failed.filter(|_| !self.planner.borrow().is_ending()) {
            self.record(Event::ActionFailed { handler, reason });
        }
        self.touch();
    }

    /// Records an event. The journal and the handlers get it once it is stored with its change.
    pub(crate) fn record(&self, event: Event) {
        if let Event::PluginFault { role, name, .. } = &event {
            self.plugin_usage.borrow_mut().entry(role.key(name)).or_default().faults += 1;
        }
        let mut state = self.state.borrow_mut();
        state.run.events += 1;
        let number = state.run.events;
        state.events.push(Recorded { time: timestamp(), number, event });
        self.touch();
    }

    pub(crate) fn announce(&self, event: Event) -> String {
        let line = event.to_string();
        self.record(event);
        line
    }

    pub(crate) fn count_calls(&self, role: Role, name: &str, calls: u64, time: Duration) {
        let all = &mut *self.plugin_usage.borrow_mut();
        let usage = all.entry(role.key(name)).or_default();
        usage.calls = usage.calls.saturating_add(calls);
        usage.seconds += time.as_secs_f64();
    }

    pub(crate) fn own_checkpoints(&self) -> PathBuf {
        self.dir.checkpoints_of(&self.stored.job)
    }

    /// A trainer's latest incarnation, or 0.
    pub(crate) fn incarnation(&self, trainer: &ContainerId) -> u32 {
        self.state.borrow().incarnations.get(&trainer.to_string()).copied().unwrap_or(0)
    }

    /// Sanitizes a container's text for a status: short, on one line, and without secrets.
    pub(crate) fn fit_to_show(&self, text: &str) -> String {
        const MOST_CHARS: usize = 400;
        let mut bytes = text.as_bytes().to_vec();
        Redactor::in_file(self.dir.secrets().hidden_file()).hide(&mut bytes);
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

    /// Waits until the servers, if there are any, are ready. The planner's time-out bounds this.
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
