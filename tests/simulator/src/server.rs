//! The process around a server's threads, and what the history learns from them.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sateen_model::{
    Epoch, OptimizerPlan, Position, Refusal, Report, ServerId, ShardId, Trainer, Version,
};
use sateen_protocol::{CallError, Driver};
use sateen_service::{Host, Milestone, Shared};
use sateen_storage::{Receipt, ShardStore};

use crate::driver::{Simulated, Wire};
use crate::job::{FIRST_ROW, trainer_id};
use crate::network::long_time;
use crate::optimizer::{Proved, tag_of};
use crate::runtime::{MS, Process, check, fail, now, one_in, random, sleep, trace};
use crate::verdict::pull;
use crate::world::World;

/// Stands for the connection with which a real hold or freeze ends.
const LEASE: u64 = 200 * MS;

type Threaded = Rc<sateen_service::Server<Thread>>;

pub(crate) struct Server {
    world: Rc<World>,
    pub(crate) process: Rc<Process>,
    pub(crate) shared: Arc<Shared>,
    control: Threaded,
    serving: Vec<Threaded>,
    proved: Proved,
    pub(crate) notes: Rc<Notes>,
}

#[derive(Default)]
pub(crate) struct Notes {
    /// The server reports that it has no room for another shard.
    pub(crate) is_full_until: Cell<u64>,
    /// The receipts of new pushes that were written here after a successor had served.
    stale: RefCell<Vec<(Receipt, Trainer)>>,
    /// The sum in each shard's shared row, as each save has frozen it.
    frozen: RefCell<BTreeMap<u64, Vec<(ShardId, f32)>>>,
}

pub(crate) struct Thread {
    driver: Simulated,
    shared: Arc<Shared>,
    notes: Rc<Notes>,
}

impl Server {
    pub(crate) fn start(world: &Rc<World>, id: ServerId) -> Rc<Self> {
        let (job, process, notes) = (&world.job, Process::new(), Rc::<Notes>::default());
        let store = ShardStore::new(id, job.mode, 0, job.sharding, u64::MAX);
        let shared = Shared::new(store, job.threads as usize);
        let driver =
            Simulated { world: world.clone(), process: process.clone(), is_for_bulk: true };
        let thread =
            || Thread { driver: driver.clone(), shared: shared.clone(), notes: notes.clone() };
        let control = sateen_service::Server::controlling(&shared, thread());
        let serving = |number| sateen_service::Server::serving(&shared, thread(), number);
        let serving = (0..shared.workers.len()).map(serving).collect();
        let (world, proved) = (world.clone(), Proved::default());
        Rc::new(Self { world, process, shared, control, serving, proved, notes })
    }

    /// The serving thread of this number, or else the controlling one.
    pub(crate) fn thread(&self, number: Option<usize>) -> &Threaded {
        number.map_or(&self.control, |number| &self.serving[number])
    }

    pub(crate) async fn follow(&self, master: Epoch, plan: &OptimizerPlan) -> Result<(), Refusal> {
        self.shared.check_master(master)?;
        sleep(random(1..20 * MS)).await;
        let load = |version: &Version| {
            let tag = tag_of(&version.plugin);
            let plugin = self.world.plugins.borrow()[tag];
            let is_candidate = plan.candidate.as_ref().is_some_and(|it| it.1.id == version.id);
            match is_candidate && one_in(plugin.unfit_odds) {
                true => Err("it does not load here".to_owned()),
                false => Ok(plugin.load(tag, &self.proved, self.shared.workers.len())),
            }
        };
        for line in plan.by_name.values() {
            let proved = [&line.stack[0]].into_iter().chain(line.passes.then(|| line.running()));
            self.proved.lock().extend(proved.map(|version| tag_of(&version.plugin)));
        }
        trace!("server {} follows revision {}", self.shared.store.id(), plan.revision);
        if let Err(why) = self.shared.store.follow(plan, &self.shared.workers, load) {
            fail(format!("server {} cannot follow the plan: {why}", self.shared.store.id()));
        }
        self.shared.tell_news();
        Ok(())
    }

    pub(crate) async fn fill(&self, shards: &[ShardId], trainers: u64) -> Result<(), Refusal> {
        let trainers = Vec::from_iter((0..trainers).map(trainer_id));
        for &shard in shards {
            sleep(random(1..200)).await;
            self.shared.store.fill(shard, &trainers, &Position::default(), None)?;
        }
        Ok(())
    }

    /// Returns where the job stands, once it has come to the hold.
    pub(crate) async fn hold(&self, master: Epoch) -> Result<Position, Refusal> {
        self.shared.check_master(master)?;
        let hold = Rc::new(self.control.hold(0).await?.1);
        self.keep(hold.clone(), random(0..LEASE));
        hold.reach(None).await
    }

    /// Returns the sum in each shard's shared row as it was frozen.
    pub(crate) async fn freeze(
        &self,
        step: u64,
        shards: &[ShardId],
    ) -> Result<Vec<(ShardId, f32)>, Refusal> {
        let frozen = self.control.freeze(step, shards.to_vec(), || None).await?;
        let sums = self.notes.frozen.borrow_mut().remove(&frozen.save);
        self.keep(frozen, LEASE);
        Ok(sums.unwrap_or_default())
    }

    fn keep(&self, guard: impl Sized + 'static, time: u64) {
        self.process.spawn(async move {
            sleep(time).await;
            drop(guard);
        });
    }
}

impl Driver for Thread {
    type Link = Wire;

    async fn connect(&self, server: ServerId, address: &str) -> Result<Wire, CallError> {
        self.driver.connect(server, address).await
    }

    fn now(&self) -> Duration {
        self.driver.now()
    }

    async fn sleep(&self, time: Duration) {
        self.driver.sleep(time).await;
    }

    fn spawn(&self, task: impl Future<Output = ()> + 'static) {
        self.driver.spawn(task);
    }
}

impl Host for Thread {
    /// Anything else can happen before each item.
    async fn each<I: Sync, T: Send>(
        &self,
        items: &[I],
        _: usize,
        work: impl Fn(&I) -> T + Sync,
    ) -> Vec<T> {
        let mut outcomes = Vec::new();
        for item in items {
            sleep(random(1..200)).await;
            outcomes.push(work(item));
        }
        outcomes
    }

    /// It may wait long for a shard's lock, so that a server misses some maps.
    async fn aside<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let lags = one_in(self.driver.world.job.lag_odds);
        sleep(if lags { long_time() } else { random(1..200) }).await;
        work()
    }

    fn shards_together(&self) -> usize {
        random(1..4) as usize
    }

    fn measure_memory(&self) {}

    fn complete(&self, report: &mut Report) {
        report.memory_limit = if now() < self.notes.is_full_until.get() { 0 } else { u64::MAX };
        if let Some(failure) = &report.server_state.failure {
            fail(format!("server {} has failed: {}", self.shared.store.id(), failure.reason));
        }
    }

    fn observe(&self, milestone: Milestone<'_>) {
        let (World { job, history, trainers, .. }, store) =
            (&*self.driver.world, &self.shared.store);
        let (history, id) = (&mut *history.borrow_mut(), store.id());
        match milestone {
            Milestone::Written(pushes, group, receipts) => {
                for (push, part) in group.parts(pushes).filter(|(push, _)| push.outcome().is_ok()) {
                    let receipt = receipts.iter().find(|it| it.shard == part.shard);
                    let place = part.keys[0].checked_sub(FIRST_ROW);
                    let Some((&receipt, place)) = receipt.zip(place) else { continue };
                    if history.written(place as usize, receipt) {
                        self.notes.stale.borrow_mut().push((receipt, push.stamp().id.trainer));
                    }
                }
            }
            Milestone::Safe(receipt) => {
                history.acknowledged(id, receipt);
                // A step can close without a trainer that has left, whose push changes nothing.
                let is_wrong =
                    |&(own, trainer): &(Receipt, _)| own == receipt && trainers.stays(trainer);
                check!(
                    !self.notes.stale.borrow().iter().any(is_wrong),
                    "shard {} has two owners: server {id} acknowledged a push after it was superseded",
                    receipt.shard
                );
            }
            Milestone::Closing(closing) => history.closed(job, closing),
            Milestone::Frozen(save, shards) => {
                let sum = |shard| pull(store, &job.table, shard, &[job.shared_row(shard)]);
                let sums =
                    shards.iter().map(|&shard| (shard, sum(shard).map_or(0.0, |row| row[0])));
                self.notes.frozen.borrow_mut().insert(save, sums.collect());
            }
        }
    }
}
