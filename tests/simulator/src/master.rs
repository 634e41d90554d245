//! The master's driver: it feeds the fleet, stores it, and only then shows what it has decided.

mod links;
mod saves;
mod trainers;

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use sateen_fleet::{Fleet, Outcome, TICKS, View};
use sateen_model::{
    Epoch, OptimizerPlan, Refusal, Reply, Request, ServerId, ShardId, ShardMap, Switch,
};
use sateen_protocol::{Attempts, CallError};

use crate::Event;
use crate::driver::{Router, Simulated, Wire};
use crate::history::check_change;
use crate::network::long_time;
use crate::optimizer::named;
use crate::runtime::{MS, Process, count, fail, now, one_in, random, sleep, trace};
use crate::server::Server;
use crate::waiting::{Notify, timeout};
use crate::world::World;
pub(crate) use trainers::Trainers;

const RETRY: u64 = 20 * MS;

pub(crate) struct Master {
    world: Rc<World>,
    pub(crate) process: Rc<Process>,
    epoch: Epoch,
    pub(crate) fleet: RefCell<Fleet>,
    /// It has the map that is shown.
    pub(crate) router: Router,
    /// There is something to store, with these outcomes.
    unstored: RefCell<Option<Vec<Outcome>>>,
    planned: Notify,
    /// The silent servers that it kills, once that is stored.
    superseded: RefCell<BTreeSet<ServerId>>,
    /// The plan that is shown, and the switch that the roster is asked for.
    shown: RefCell<Option<(Rc<OptimizerPlan>, Option<Switch>)>>,
}

impl Master {
    /// Takes the place of any other, with nothing but the stored record.
    pub(crate) fn start(world: &Rc<World>) {
        let last = world.master.take().inspect(|last| last.process.kill());
        let mut fleet: Fleet = match serde_json::from_str(&world.record.borrow()) {
            Ok(fleet) => fleet,
            Err(error) => return fail(format!("the stored fleet cannot be read: {error}")),
        };
        fleet.take_over();
        let (process, epoch) = (Process::new(), Epoch(last.map_or(1, |last| last.epoch.0 + 1)));
        trace!("master {epoch} starts");
        let driver =
            Simulated { world: world.clone(), process: process.clone(), is_for_bulk: false };
        let (router, fleet) = (driver.router(), fleet.into());
        let (unstored, planned, superseded, shown) = Default::default();
        let it = Rc::new(Self {
            world: world.clone(),
            process,
            epoch,
            fleet,
            router,
            unstored,
            planned,
            superseded,
            shown,
        });
        it.process.spawn(it.clone().plan());
        it.process.spawn(it.clone().keep_storing());
        it.process.spawn(it.clone().tick());
        it.process.spawn(it.clone().switch());
        it.process.spawn(it.clone().save());
        it.tend_trainers();
        world.master.replace(Some(it));
    }

    async fn ask(&self, request: Request) -> Result<Reply, Refusal> {
        self.router.ask(&mut Attempts::default(), &request).await
    }

    /// Calls a server, whether or not the map has it.
    async fn call<T>(
        &self,
        server: ServerId,
        call: impl AsyncFnOnce(&Wire) -> Result<T, CallError>,
    ) -> Option<T> {
        let outcome = call(&self.router.driver().link(server)).await.ok();
        if outcome.is_none() {
            sleep(RETRY).await;
        }
        outcome
    }

    async fn tick(self: Rc<Self>) {
        loop {
            sleep(self.world.job.failover_timeout / u64::from(TICKS)).await;
            if self.fleet.borrow_mut().tick() {
                self.world.changed.notify();
            }
        }
    }

    async fn plan(self: Rc<Self>) {
        let (world, mut known, mut last) = (&self.world, BTreeSet::new(), None);
        let mut has_lost = false;
        loop {
            let changed = world.changed.notified();
            let view = self.view();
            let new = view.servers.keys().filter(|&&server| known.insert(server));
            new.for_each(|&server| self.attend(server));
            let time = Duration::from_micros(now());
            let outcomes = self.decide(&view, time);
            // As the planner does, it then launches the servers anew before it fills any.
            has_lost |= outcomes.iter().any(|outcome| matches!(outcome, Outcome::Lost(_)));
            let (state, deadline) = {
                let fleet = self.fleet.borrow();
                let epoch = fleet.map().map(ShardMap::epoch);
                ((epoch, fleet.optimizers().revision, fleet.switch()), fleet.deadline())
            };
            let has_map = state.0.is_some() || world.map.borrow().is_some();
            if last.replace(state) != last || !outcomes.is_empty() {
                self.unstored.borrow_mut().get_or_insert_default().extend(outcomes);
                self.planned.notify();
            }
            if !has_map && !has_lost && view.is_complete && self.has_shown_its_plan() {
                self.begin(&view).await;
            } else if let Some(deadline) = deadline.filter(|&it| it > time) {
                timeout((deadline - time).as_micros() as u64, changed).await;
            } else {
                changed.await;
            }
        }
    }

    fn view(&self) -> View {
        let (world, cluster) = (&self.world, &mut *self.world.cluster.borrow_mut());
        cluster.tend(world, self.fleet.borrow().map());
        cluster.view(world, &self.superseded.borrow())
    }

    fn decide(&self, view: &View, time: Duration) -> Vec<Outcome> {
        let (world, fleet) = (&self.world, &mut *self.fleet.borrow_mut());
        if let Some(tag) = world.offer.get()
            && fleet.offer(tag as u64, world.plugins.borrow()[tag].optimizer, named(tag))
        {
            world.offer.take();
        }
        let (before, outcomes) = (fleet.map().cloned(), fleet.plan(view, time));
        let Some((before, after)) = before.as_ref().zip(fleet.map()) else { return outcomes };
        check_change(&world.job, before, after, &outcomes);
        for outcome in &outcomes {
            // While it has the last copy of any shard, it is worth waiting for.
            if let Outcome::TakenOver { from, is_silent: true, .. } = outcome
                && !after.addresses().contains_key(from)
            {
                self.superseded.borrow_mut().insert(*from);
            }
        }
        outcomes
    }

    fn has_shown_its_plan(&self) -> bool {
        let revision = self.fleet.borrow().optimizers().revision;
        self.shown.borrow().as_ref().is_some_and(|(plan, _)| plan.revision == revision)
    }

    /// One attempt at the first map.
    async fn begin(&self, view: &View) {
        let Some(map) = self.fleet.borrow().first_map(view) else {
            return fail("there is no first map for a complete set of servers".into());
        };
        let plan = Rc::new(self.fleet.borrow().optimizers().clone());
        let (epoch, trainers) = (self.epoch, self.world.trainers.first());
        let fill = |&id: &ServerId| {
            let all = (0..).map(ShardId).zip(map.holders());
            let own = Vec::from_iter(all.filter(|it| it.1.copies.contains(&id)).map(|it| it.0));
            let plan = plan.clone();
            let fill = async move |server: &Rc<Server>| {
                server.follow(epoch, &plan).await?;
                server.fill(&own, trainers).await
            };
            self.call(id, async move |link| link.run(fill).await)
        };
        if !join_all(map.addresses().keys().map(fill)).await.contains(&None) {
            self.fleet.borrow_mut().begin(map, 0);
        }
    }

    /// Planning goes on meanwhile, so some maps are never shown.
    async fn keep_storing(self: Rc<Self>) {
        loop {
            self.store(self.planned.until(|| self.unstored.take()).await).await;
            self.world.changed.notify();
        }
    }

    /// It can die before the record is written, or after that and before it has acted on it.
    async fn store(&self, outcomes: Vec<Outcome>) {
        let (world, fleet) = (&self.world, self.fleet.borrow().clone());
        let superseded = self.superseded.borrow().clone();
        sleep(if one_in(20) { long_time() / 4 } else { random(1..3 * MS) }).await;
        world.record.replace(serde_json::to_string(&fleet).expect("a fleet can be encoded"));
        superseded.into_iter().for_each(|server| world.evict(server));
        let map = fleet.map().cloned().map(Arc::new);
        let before = world.map.replace(map.clone());
        world.history.borrow_mut().stored(world, [&before, &map].map(Option::as_deref), &outcomes);
        if outcomes.iter().any(|outcome| matches!(outcome, Outcome::Lost(_))) {
            count(Event::Loss);
            world.start_over();
        }
        sleep(random(1..MS)).await;
        map.into_iter().for_each(|map| self.router.offer(map));
        self.shown.replace(Some((fleet.optimizers().clone().into(), fleet.switch())));
        world.shown.notify();
    }
}
