//! The master's decisions about its servers: where each shard is, and which optimizers they run.
//! It opens no socket and reads no clock.
//!
//! [`Fleet::plan`] compares what the servers have reported with what is wanted, and changes the
//! shard map and the optimizer plan. The master stores the fleet, and only then sends both to each
//! server, repeatedly until the server has them. So a successor needs only the stored fleet.

mod limits;
mod moves;
mod reports;
mod room;
mod swaps;
mod target;

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use sateen_model::{ActivePlugin, OptimizerPlan, Report, ServerId, ShardMap, Switch};
use serde::{Deserialize, Serialize};

pub use limits::{Limits, Pool};
use moves::Moves;
pub use moves::ShardProgress;
use reports::Reports;
pub use reports::TICKS;
pub use swaps::PROBATION_STEPS;
use swaps::Swaps;

/// The running servers, as the planner sees them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct View {
    pub servers: BTreeMap<ServerId, Server>,
    /// No further server is expected. Until then, shards move only to replace lost copies.
    pub is_complete: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Server {
    pub address: String,
    /// The server's node. Servers on the same node fail together.
    pub node: usize,
    /// Whether the server is being drained, and so should hand over all its shards.
    pub leaves: bool,
}

/// A result of planning that the master must act on, or report to the user.
#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// A server has died or gone silent, and backups have taken over this many shards from it.
    TakenOver {
        from: ServerId,
        shards: usize,
        is_silent: bool,
    },
    /// Every shard has all its copies again.
    FullyReplicated,
    /// The last copy of a shard was lost with these servers. There is no shard map until the next
    /// [`Fleet::begin`].
    Lost(BTreeSet<ServerId>),
    /// All servers run the optimizer that was [offered](Fleet::offer) with this ticket.
    Swapped {
        ticket: u64,
        name: String,
        step: u64,
        slots: [Vec<sateen_model::Slot>; 2],
    },
    /// The swap failed for `reason`. With `None`, a rollback preempted it, and it can be retried.
    NotSwapped {
        ticket: u64,
        reason: Option<String>,
    },
    RolledBack {
        name: String,
        from: ActivePlugin,
        step: u64,
        reason: String,
    },
    Passed(String),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fleet {
    moves: Moves,
    #[serde(rename = "lines")]
    swaps: Swaps,
    #[serde(skip)]
    reports: Reports,
    /// While a checkpoint is saved, no shard is handed over and no optimizer changes.
    #[serde(skip)]
    pub is_saving: bool,
    /// The memory pools that servers share, each node's before its machine's. Set before each plan.
    #[serde(skip)]
    pub pools: Vec<Pool>,
}

impl Fleet {
    pub fn new(shards: u32, replicas: u32, plan: OptimizerPlan) -> Self {
        let (moves, swaps) = (Moves::new(shards, replicas), Swaps::new(plan));
        Self { moves, swaps, reports: Reports::default(), is_saving: false, pools: Vec::new() }
    }

    /// Resets a fleet that another master has stored, and withdraws any swap still being tried.
    pub fn take_over(&mut self) {
        (self.reports, self.is_saving) = Default::default();
        self.moves.forget();
        self.swaps.withdraw();
    }

    pub fn map(&self) -> Option<&ShardMap> {
        self.moves.map.as_ref()
    }

    pub fn optimizers(&self) -> &OptimizerPlan {
        &self.swaps.plan
    }

    /// A map to [begin](Self::begin) with, once these servers have filled their shards.
    pub fn first_map(&self, view: &View) -> Option<ShardMap> {
        self.moves.first_map(view)
    }

    pub fn begin(&mut self, map: ShardMap, step: u64) {
        self.moves.begin(map);
        self.swaps.rewind(step);
    }

    /// Gives up all the servers' shards. There is no shard map until the next [`Self::begin`].
    pub fn abandon(&mut self) {
        self.moves.abandon();
    }

    pub fn heard(&mut self, from: ServerId, report: Report) {
        self.reports.heard(from, report);
    }

    pub fn report(&self, of: ServerId) -> Option<&Report> {
        self.reports.of(of)
    }

    /// Counts a tick. Returns whether any server is silent: unheard for more than [`TICKS`] ticks.
    pub fn tick(&mut self) -> bool {
        self.reports.tick()
    }

    pub fn plan(&mut self, view: &View, now: Duration) -> Vec<Outcome> {
        let mut outcomes = Vec::new();
        self.reports.mind(view);
        let is_ready = |server| self.swaps.is_followed_by(self.reports.of(server));
        let (reports, pools) = (&self.reports, &self.pools);
        let facts = moves::Facts { view, reports, pools, is_ready: &is_ready, now };
        self.moves.plan(&facts, self.is_saving, &mut outcomes);
        if let Some(map) = self.moves.map.as_ref().filter(|_| !self.is_saving) {
            let reports = Vec::from_iter(map.addresses().keys().map(|&it| self.reports.of(it)));
            self.swaps.plan(&reports, &mut outcomes);
        }
        outcomes
    }

    /// The memory that each server in one of the pools may use now.
    pub fn limits(&self) -> Limits {
        // A server that has handed over all its shards is about to go, and needs no equal share.
        let is_idle = |server| self.map().is_some_and(|map| !map.addresses().contains_key(server));
        let has_idle = self.pools.iter().flat_map(|pool| &pool.servers).any(is_idle);
        limits::current(&self.pools, &self.reports, has_idle || !self.census().is_settled)
    }

    /// When [`Self::plan`] must be called again, even if nothing has happened.
    pub fn deadline(&self) -> Option<Duration> {
        self.moves.deadline()
    }

    /// How far the shard map was from its target at the last plan.
    pub fn census(&self) -> &ShardProgress {
        &self.moves.census
    }

    /// Whether all servers follow the optimizer plan, with no change under way and no known fault.
    pub fn is_steady(&self) -> bool {
        let servers = self.map().into_iter().flat_map(|map| map.addresses().keys());
        self.swaps.is_steady(&Vec::from_iter(servers.map(|&it| self.reports.of(it))))
    }

    /// Begins a swap, whose outcome will name `ticket`. False while another change is under way.
    #[must_use]
    pub fn offer(&mut self, ticket: u64, name: &str, plugin: ActivePlugin) -> bool {
        self.swaps.offer(ticket, name, plugin)
    }

    /// Whether the swap with this ticket is committed, so that it completes even under a successor.
    pub fn has_ticket(&self, ticket: u64) -> bool {
        self.swaps.has_ticket(ticket)
    }

    /// The pending switch, whose step the roster must pick. Give that step to [`Self::switched`].
    pub fn switch(&self) -> Option<Switch> {
        self.swaps.switch()
    }

    pub fn switched(&mut self, number: u64, step: u64) {
        self.swaps.switched(number, step);
    }
}
