//! A server, as `sateen_server` drives its shard store: what its tasks share, and the calls that
//! trainers and the master make.

mod peers;
mod steps;

use std::cell::Cell;
use std::rc::Rc;

use parking_lot::Mutex;
use sateen_model::{
    OptimizerPlan, Parameter, ParameterId, Part, Position, Purpose, Refusal, Report, ServerId,
    ServerState, ShardId, Stamp, Version,
};
use sateen_storage::{ApplyError, Receipt, ShardStore, Worker};

use crate::job::trainer_id;
use crate::optimizer::{Proved, tag_of};
use crate::router::Router;
use crate::runtime::{MS, Process, check, fail, now, one_in, random, sleep, trace};
use crate::waiting::{Notify, timeout};
use crate::world::World;

const REPORT_EVERY: u64 = 100 * MS;

pub(crate) struct Server {
    world: Rc<World>,
    pub(crate) process: Rc<Process>,
    pub(crate) shard_store: ShardStore,
    pub(crate) workers: [Mutex<Worker>; 1],
    router: Router,
    proved: Proved,
    wakes: Wakes,
    mark: Cell<(u64, u64)>,
    /// The highest that any master has presented.
    master: Cell<u64>,
    /// It reports that it has no room for another shard.
    pub(crate) is_full_until: Cell<u64>,
}

/// Each is notified just when the real one is, so a wake-up that is missing there hangs a job here.
#[derive(Default)]
struct Wakes {
    acknowledged: Notify,
    changed: Notify,
    marked: Notify,
    written: Notify,
    news: Notify,
}

impl Server {
    pub(crate) fn start(world: &Rc<World>, id: ServerId) -> Rc<Self> {
        let (job, process) = (&world.job, Process::new());
        let shard_store = ShardStore::new(id, job.mode, 0, job.sharding, u64::MAX);
        let (shard_store, router) =
            (shard_store.with_safeguards(world.safeguards), Router::new(world, &process));
        let (world, (workers, proved, wakes, mark, master, is_full_until)) =
            (world.clone(), Default::default());
        let it = Rc::new(Self {
            world,
            process,
            shard_store,
            workers,
            router,
            proved,
            wakes,
            mark,
            master,
            is_full_until,
        });
        it.process.spawn(it.clone().follow_maps());
        it.process.spawn(it.clone().copy_to_learner());
        it.process.spawn(it.clone().drive_steps());
        it
    }

    fn roles_changed(&self) {
        let Wakes { acknowledged, changed, marked, written, news } = &self.wakes;
        [acknowledged, changed, marked, written, news].into_iter().for_each(Notify::notify);
    }

    async fn until(&self, holds: impl Fn() -> Result<bool, Refusal>) -> Result<(), Refusal> {
        let probe = || holds().map(|holds| holds.then_some(())).transpose();
        self.wakes.acknowledged.until(probe).await
    }

    async fn serving(&self, shards: &[ShardId]) -> Result<(), Refusal> {
        for &shard in shards {
            self.until(|| self.shard_store.is_serving(shard)).await?;
        }
        Ok(())
    }

    async fn safe(&self, receipts: impl IntoIterator<Item = Receipt>) -> Result<(), Refusal> {
        for receipt in receipts {
            self.until(|| self.shard_store.is_safe(&receipt)).await?;
            self.world.history.borrow_mut().acknowledged(self.shard_store.id(), receipt);
        }
        Ok(())
    }

    /// Stands for the pool's threads: anything else can happen before each item.
    async fn each<I, T>(
        &self,
        items: impl IntoIterator<Item = I>,
        work: impl Fn(I, &mut Worker) -> Result<T, ApplyError>,
    ) -> Result<Vec<T>, Refusal> {
        let mut results = Vec::new();
        for item in items {
            sleep(random(1..200)).await;
            let worker = &mut *self.workers[0].lock();
            let outcome = work(item, worker);
            if worker.has_fallen_back() {
                self.wakes.news.notify();
            }
            results.push(outcome.map_err(|error| match error {
                ApplyError::Refused(refusal) => refusal,
                ApplyError::Fault(fault) => {
                    fail(format!("server {} has failed: {fault}", self.shard_store.id()));
                    Refusal::Failed(fault)
                }
            })?);
        }
        Ok(results)
    }

    /// As [`Self::each`], for work that may add to the logs.
    async fn write<I, T>(
        &self,
        items: impl IntoIterator<Item = I>,
        work: impl Fn(I, &mut Worker) -> Result<T, ApplyError>,
    ) -> Result<Vec<T>, Refusal> {
        (self.each(items, work).await, self.wakes.written.notify()).0
    }

    pub(crate) async fn declare(&self, it: &Parameter, shards: &[ShardId]) -> Result<u64, Refusal> {
        self.serving(shards).await?;
        let declared =
            self.write(shards, |&shard, _| Ok(self.shard_store.declare(shard, it)?)).await?;
        let (keys, receipts): (Vec<_>, Vec<_>) = declared.into_iter().unzip();
        self.safe(receipts).await.map(|()| keys.iter().sum())
    }

    pub(crate) async fn initialize(&self, of: ParameterId, part: &Part) -> Result<(), Refusal> {
        self.serving(&[part.shard]).await?;
        let schema = self.shard_store.schema(of)?;
        self.safe(self.write([part], |it, _| Ok(self.shard_store.initialize(&schema, it)?)).await?)
            .await
    }

    pub(crate) async fn pull(&self, part: &Part, step: u64) -> Result<Vec<f32>, Refusal> {
        self.serving(&[part.shard]).await?;
        self.shard_store.pull(&*self.shard_store.schema(self.world.job.table.id())?, part, step)
    }

    /// Those of `parts` that are for `shards`. Each comes with its place in the history.
    pub(crate) async fn push(
        &self,
        (of, stamp): (ParameterId, Stamp),
        parts: &[(usize, Part)],
        shards: &[ShardId],
    ) -> Result<(), Refusal> {
        self.serving(shards).await?;
        let (schema, history) = (self.shard_store.schema(of)?, &self.world.history);
        let parts = parts.iter().filter(|(_, part)| shards.contains(&part.shard));
        let push = |(place, part): &(usize, Part), worker: &mut Worker| {
            let purpose = &Purpose::default();
            self.shard_store.check_push(&schema, purpose, part, worker)?;
            let room = self.shard_store.make_room(
                &schema,
                (stamp.id, purpose),
                std::slice::from_ref(part),
            )?;
            let receipt =
                self.shard_store.push(&schema, (stamp, purpose), part.clone(), &room, worker)?;
            Ok((receipt, history.borrow_mut().written(*place, receipt)))
        };
        for (receipt, is_stale) in self.write(parts, push).await? {
            self.safe([receipt]).await?;
            // A step can close without a trainer that has left, whose push then changes nothing.
            check!(
                !is_stale || !self.world.trainers.stays(stamp.id.trainer),
                "shard {} has two owners: server {} acknowledged a push after it was superseded",
                receipt.shard,
                self.shard_store.id()
            );
        }
        Ok(())
    }

    pub(crate) async fn report(
        &self,
        master: u64,
        seen: Option<&ServerState>,
    ) -> Result<Report, Refusal> {
        self.check_master(master)?;
        let is_news = || (seen != Some(&self.shard_store.server_state())).then_some(());
        timeout(REPORT_EVERY, self.wakes.news.until(is_news)).await;
        let memory_limit = if now() < self.is_full_until.get() { 0 } else { u64::MAX };
        Ok(Report { memory_limit, ..self.shard_store.report() })
    }

    fn check_master(&self, master: u64) -> Result<(), Refusal> {
        if master < self.master.get() {
            return Err(Refusal::Fenced("a later master has called".into()));
        }
        if self.master.replace(master) < master {
            self.shard_store.release(None);
            self.roster_changed();
        }
        Ok(())
    }

    pub(crate) async fn follow(&self, master: u64, plan: &OptimizerPlan) -> Result<(), Refusal> {
        self.check_master(master)?;
        sleep(random(1..20 * MS)).await;
        let load = |version: &Version| {
            let tag = tag_of(&version.plugin);
            let plugin = self.world.plugins.borrow()[tag];
            let is_candidate = plan.candidate.as_ref().is_some_and(|it| it.1.id == version.id);
            match is_candidate && one_in(plugin.unfit_odds) {
                true => Err("it does not load here".to_owned()),
                false => Ok(plugin.load(tag, &self.proved)),
            }
        };
        for line in plan.by_name.values() {
            let proved = [&line.stack[0]].into_iter().chain(line.passes.then(|| line.running()));
            self.proved.lock().extend(proved.map(|version| tag_of(&version.plugin)));
        }
        trace!("server {} follows revision {}", self.shard_store.id(), plan.revision);
        if let Err(why) = self.shard_store.follow(plan, &self.workers, load) {
            fail(format!("server {} cannot follow the plan: {why}", self.shard_store.id()));
        }
        self.wakes.news.notify();
        Ok(())
    }

    pub(crate) async fn fill(&self, shards: &[ShardId], trainers: u64) -> Result<(), Refusal> {
        let (trainers, start) =
            (Vec::from_iter((0..trainers).map(trainer_id)), Position::default());
        let fill =
            |&shard, _: &mut Worker| Ok(self.shard_store.fill(shard, &trainers, &start, None)?);
        self.each(shards, fill).await.map(drop)
    }
}
