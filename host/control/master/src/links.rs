//! Keeps a connection to each server, to send it the stored shard map, the optimizer plan, the
//! tickets and its memory limit, and to receive its reports.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};
use std::convert::Infallible;
use std::rc::Rc;

use sateen_fleet::{Limits, View};
use sateen_model::{Epoch, OptimizerPlan, Refusal, Report, Role, ServerId, ShardMap, TicketDigest};
use sateen_status::Event;
use sateen_wire::{Attempts, CallError, Link, Order, ServerStub};
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::sleep;

use crate::core::Core;
use crate::rewinds::Rewinds;

pub(crate) struct Links {
    core: Rc<Core>,
    rewinds: Rc<Rewinds>,
    plan: watch::Sender<OptimizerPlan>,
    tasks: RefCell<BTreeMap<ServerId, JoinHandle<()>>>,
    /// The servers that admit exactly the stored tickets.
    admitting: RefCell<BTreeSet<ServerId>>,
}

/// What is sent to the servers, once the state that it was taken from is stored.
pub(crate) struct Snapshot {
    view: View,
    map: Result<ShardMap, Refusal>,
    plan: OptimizerPlan,
    limits: Limits,
    tickets: BTreeSet<TicketDigest>,
}

impl Links {
    pub(crate) fn new(core: Rc<Core>, rewinds: Rc<Rewinds>) -> Self {
        Self {
            core,
            rewinds,
            plan: Default::default(),
            tasks: Default::default(),
            admitting: Default::default(),
        }
    }

    /// Whether every server has the stored tickets.
    pub(crate) fn have_tickets(&self, view: &View) -> bool {
        view.servers.keys().all(|server| self.admitting.borrow().contains(server))
    }

    pub(crate) fn snapshot(&self) -> Snapshot {
        let (planner, fleet) = (self.core.planner.borrow(), &self.core.state.borrow().fleet);
        let why = || match planner.is_ending() {
            true => planner.ending_refusal(),
            false => Refusal::Failed("the servers are not ready".into()),
        };
        let map = fleet.map().filter(|_| planner.is_serving()).cloned().ok_or_else(why);
        Snapshot {
            view: planner.view(),
            map,
            plan: fleet.optimizers().clone(),
            limits: fleet.limits(),
            tickets: self.core.state.borrow().tickets.clone(),
        }
    }

    pub(crate) fn show(self: &Rc<Self>, Snapshot { view, map, plan, limits, tickets }: Snapshot) {
        if self.core.tickets.send_if_modified(|old| std::mem::replace(old, tickets) != *old) {
            self.admitting.take();
        }
        self.admitting.borrow_mut().retain(|server| view.servers.contains_key(server));
        self.core.limits.send_if_modified(|old| std::mem::replace(old, limits) != *old);
        match map {
            Ok(map) => self.core.router.offer(map),
            Err(why) => self.core.router.abandon(why),
        }
        if self.plan.borrow().revision < plan.revision {
            self.plan.send_replace(plan);
        }
        let tasks = &mut *self.tasks.borrow_mut();
        tasks.extract_if(.., |id, _| !view.servers.contains_key(id)).for_each(|(_, it)| it.abort());
        for (id, server) in view.servers {
            tasks
                .entry(id)
                .or_insert_with(|| spawn_local(self.clone().keep_connected(id, server.address)));
        }
    }

    /// Keeps reconnecting to a server. An unreachable one is silent, which the fleet notices.
    async fn keep_connected(self: Rc<Self>, id: ServerId, address: String) {
        let mut attempts = Attempts::default();
        loop {
            let Err(error) = self.sync_server(id, &address).await;
            tracing::debug!("lost the server at {address}: {error}");
            sleep(attempts.pause()).await;
        }
    }

    async fn sync_server(&self, id: ServerId, address: &str) -> Result<Infallible, CallError> {
        let (server, epoch) =
            (ServerStub::connect(address, &self.core.credentials).await?, self.core.tenure.epoch);
        let reports = async {
            let mut seen = None;
            loop {
                let report = server.report(epoch, seen.as_ref()).await?;
                seen = Some(report.server_state.clone());
                self.heard(id, report);
            }
        };
        let maps = async {
            let mut shown = Epoch::default();
            loop {
                let map = self.core.router.later_than(shown).await;
                server.exchange(&map).await?;
                shown = map.epoch();
            }
        };
        let plans = async {
            let mut plans = self.plan.subscribe();
            loop {
                let plan = plans.borrow_and_update().clone();
                server.order::<()>(epoch, &Order::Follow(plan)).await?;
                let _ = plans.changed().await;
            }
        };
        let limits = async {
            let (mut limits, mut told) = (self.core.limits.subscribe(), None);
            loop {
                let limit = limits.borrow_and_update().of(id);
                if told.replace(limit) != Some(limit) {
                    server.order::<()>(epoch, &Order::Limit(limit)).await?;
                }
                let _ = limits.changed().await;
            }
        };
        let tickets = async {
            let mut tickets = self.core.tickets.subscribe();
            loop {
                let valid = tickets.borrow_and_update().clone();
                server.order::<()>(epoch, &Order::Admit(valid)).await?;
                if tickets.has_changed().is_ok_and(|has_changed| !has_changed) {
                    self.admitting.borrow_mut().insert(id);
                    self.core.touch();
                }
                let _ = tickets.changed().await;
            }
        };
        tokio::select! {
            ended = tickets => ended,
            ended = limits => ended,
            ended = reports => ended,
            ended = maps => ended,
            ended = plans => ended,
        }
    }

    fn heard(&self, from: ServerId, report: Report) {
        for (name, &(calls, time)) in &report.calls {
            self.core.count_calls(Role::Optimizer, name, calls, time);
        }
        if report.step.is_some() {
            self.core.clients.borrow_mut().hear_roster(&report.held_up, self.core.now());
        }
        let has_stepped = report.step.is_some_and(|step| self.core.note_step(step));
        if let Some(failure) = &report.server_state.failure {
            self.rewinds.meet_failure(failure);
        }
        let last = self.core.state.borrow().fleet.report(from).map(|it| it.server_state.clone());
        let (known, known_overflow) = last.map(|it| (it.full, it.overflow)).unzip();
        if let (Some(known), Some((_, reason))) = (known_overflow, &report.server_state.overflow)
            && known != report.server_state.overflow
        {
            self.core.record(Event::UpdateLeftOut { reason: reason.clone() });
        }
        let container = self.core.planner.borrow().server(from);
        // A server's first report records no event, since its news can predate this master.
        if let (Some(known), Some((_, reason)), Some(container)) =
            (known, &report.server_state.full, container)
            && known != report.server_state.full
        {
            self.core.record(Event::MemoryFull { container, reason: reason.clone() });
        }
        let fleet = &mut self.core.state.borrow_mut().fleet;
        match fleet.census().is_settled {
            true => {
                self.core.memory_trends.borrow_mut().add(from, report.memory_used, self.core.now())
            }
            false => self.core.memory_trends.borrow_mut().clear(),
        }
        let is_on_probation =
            fleet.optimizers().by_name.values().any(|versions| versions.stack.len() > 1);
        let has_freed =
            fleet.report(from).is_some_and(|last| last.memory_used > report.memory_used);
        // Most reports only show that a server lives, and are not worth a plan.
        if fleet.report(from).is_none_or(|last| last.server_state != report.server_state)
            || !fleet.census().is_settled
            || (is_on_probation && has_stepped)
            || (has_freed && self.core.limits.borrow().is_uneven)
        {
            self.core.touch();
        }
        fleet.heard(from, report);
    }
}
