//! Keeps a connection to each server, which shows it the stored shard map, the plan of optimizers
//! and its share of memory, and brings its reports.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::convert::Infallible;
use std::rc::Rc;

use sateen_fleet::{Limits, View};
use sateen_model::{Epoch, Refusal, ServerId, ShardMap};
use sateen_spec::Plan;
use sateen_wire::{Attempts, CallError, Order, ServerStub};
use tokio::sync::watch;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::sleep;

use crate::master::Master;

#[derive(Default)]
pub(crate) struct Links {
    plan: watch::Sender<Plan>,
    pub(crate) limits: watch::Sender<Limits>,
    tasks: RefCell<BTreeMap<ServerId, JoinHandle<()>>>,
}

/// What the servers are shown, once the state that it was taken from is stored.
pub(crate) struct Snapshot {
    view: View,
    map: Result<ShardMap, Refusal>,
    plan: Plan,
    limits: Limits,
}

impl Master {
    pub(crate) fn snapshot(&self) -> Snapshot {
        let (planner, fleet) = (self.planner.borrow(), &self.book.borrow().fleet);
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
        }
    }

    pub(crate) fn show(self: &Rc<Self>, Snapshot { view, map, plan, limits }: Snapshot) {
        self.links.limits.send_if_modified(|old| std::mem::replace(old, limits) != *old);
        match map {
            Ok(map) => self.router.offer(map),
            Err(why) => self.router.abandon(why),
        }
        if self.links.plan.borrow().revision < plan.revision {
            self.links.plan.send_replace(plan);
        }
        let tasks = &mut *self.links.tasks.borrow_mut();
        tasks.extract_if(.., |id, _| !view.servers.contains_key(id)).for_each(|(_, it)| it.abort());
        for (id, server) in view.servers {
            tasks.entry(id).or_insert_with(|| spawn_local(self.clone().attend(id, server.address)));
        }
    }

    /// A server that cannot be reached is silent, which the fleet notices by itself.
    async fn attend(self: Rc<Self>, id: ServerId, address: String) {
        let mut attempts = Attempts::default();
        loop {
            let Err(error) = self.converse(id, &address).await;
            tracing::debug!("lost the server at {address}: {error}");
            sleep(attempts.pause()).await;
        }
    }

    async fn converse(&self, id: ServerId, address: &str) -> Result<Infallible, CallError> {
        let (server, epoch) =
            (ServerStub::connect(address, &self.credentials).await?, self.tenure.epoch);
        let reports = async {
            let mut seen = None;
            loop {
                let report = server.report(epoch, seen.as_ref()).await?;
                seen = Some(report.standing.clone());
                self.heard(id, report);
            }
        };
        let maps = async {
            let mut shown = Epoch::default();
            loop {
                let map = self.router.later_than(shown).await;
                server.exchange(&map).await?;
                shown = map.epoch();
            }
        };
        let plans = async {
            let mut plans = self.links.plan.subscribe();
            loop {
                let plan = plans.borrow_and_update().clone();
                server.order::<()>(epoch, &Order::Follow(plan)).await?;
                let _ = plans.changed().await;
            }
        };
        let limits = async {
            let (mut limits, mut told) = (self.links.limits.subscribe(), None);
            loop {
                let limit = limits.borrow_and_update().of(id);
                if told.replace(limit) != Some(limit) {
                    server.order::<()>(epoch, &Order::Limit(limit)).await?;
                }
                let _ = limits.changed().await;
            }
        };
        tokio::select! {
            ended = limits => ended,
            ended = reports => ended,
            ended = maps => ended,
            ended = plans => ended,
        }
    }
}
