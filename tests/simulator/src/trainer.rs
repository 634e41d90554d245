//! A trainer, as a program that uses `sateen_client` behaves.

use std::cell::{Cell, RefCell};
use std::collections::BTreeSet;
use std::rc::Rc;
use std::sync::Arc;

use sateen_model::{
    Mode, Parameter, ParameterId, Part, Pieces, Progress, PushId, Refusal, Reply, Request, ShardId,
    ShardMap, Stamp, Take, Trainer,
};

use crate::Event;
use crate::history::Record;
use crate::job::{FIRST_ROW, INITIAL, UNIT};
use crate::network::long_time;
use crate::router::Router;
use crate::runtime::{Process, check, count, fail, one_in, random, sleep, trace};
use crate::server::Server;
use crate::waiting::join_all;
use crate::world::World;

struct Session {
    world: Rc<World>,
    process: Rc<Process>,
    router: Router,
    trainer: Trainer,
    step: Cell<u64>,
    /// The number of its next push.
    sequence: Cell<u64>,
    pushed: RefCell<BTreeSet<ParameterId>>,
}

/// The master has admitted it from `step` on.
pub(crate) fn start(
    world: &Rc<World>,
    trainer: Trainer,
    step: u64,
    map: &Arc<ShardMap>,
) -> Rc<Process> {
    let (process, (sequence, pushed)) = (Process::new(), Default::default());
    let (world, router, step) = (world.clone(), Router::new(world, &process), step.into());
    router.offer(map);
    let it = Rc::new(Session { world, process, router, trainer, step, sequence, pushed });
    let process = it.process.clone();
    process.spawn(it.clone().follow_maps());
    process.spawn(async move {
        let (outcome, trainers) = (it.run().await, &it.world.trainers);
        match outcome {
            Ok(()) => {}
            Err(Refusal::Fenced(_)) if !trainers.stays(trainer) => {}
            Err(refusal) => fail(format!("{} was refused: {refusal}", trainer.id)),
        }
        trainers.exit(trainer.id.instance, trainers.stays(trainer));
    });
    process
}

fn dismissed() -> Result<(), Refusal> {
    Err(Refusal::Fenced("it is told that it was scaled away".into()))
}

impl Session {
    async fn follow_maps(self: Rc<Self>) {
        let world = &self.world;
        while let Ok(known) = self.router.map() {
            let later = || {
                let master = world.master()?;
                master.router.map().ok().filter(|map| map.epoch() > known.epoch()).zip(Some(master))
            };
            let (map, master) = world.shown.until(later).await;
            let lag = if one_in(4) { long_time() } else { 0 };
            sleep(lag + world.network.transit(&master.process, &self.process)).await;
            if master.process.lives() {
                self.router.offer(&map);
            }
        }
    }

    fn is_sync(&self) -> bool {
        self.world.job.mode == Mode::Sync
    }

    async fn run(&self) -> Result<(), Refusal> {
        let job = &self.world.job;
        if self.is_sync() {
            self.router.ask(Request::AwaitStep(self.step.get())).await?;
        }
        self.open().await?;
        match &job.pieces {
            Some(pieces) => self.take(pieces).await?,
            None => {
                while self.step.get() < job.steps {
                    self.work(None).await?;
                    self.end_step().await?;
                }
            }
        }
        // Exiting does the same.
        if one_in(2) {
            self.router.ask(Request::Finish(self.trainer)).await?;
            sleep(long_time()).await;
        }
        Ok(())
    }

    async fn open(&self) -> Result<(), Refusal> {
        let (job, dense) = (&self.world.job, self.world.job.dense.id());
        self.declare(&job.table).await?;
        if let Some(ballast) = &job.ballast
            && self.declare(ballast).await? < job.ballast_rows()
        {
            for shard in job.sharding.shards() {
                self.initialize(ballast.id(), job.ballast_part(shard)).await?;
            }
        }
        let turn = Request::AwaitTurn(dense, Some(self.trainer.id));
        if self.declare(&job.dense).await? == 0 && self.router.ask(turn).await? == Reply::Turn(true)
        {
            self.initialize(dense, job.dense_part(INITIAL)).await?;
        }
        self.router.ask(Request::Initialized(dense)).await.map(drop)
    }

    async fn declare(&self, parameter: &Parameter) -> Result<u64, Refusal> {
        let (it, mut shards) = (Rc::new(parameter.clone()), self.world.job.sharding.shards());
        let declare =
            async move |to: &Rc<Server>, shards: &[ShardId]| to.declare(&it, shards).await;
        let first = self.router.scatter(shards.next(), declare.clone()).await?;
        Ok(self.router.scatter(shards, declare).await?.iter().chain(&first).sum())
    }

    async fn initialize(&self, of: ParameterId, part: Part) -> Result<(), Refusal> {
        let (shard, part) = (part.shard, Rc::new(part));
        let initialize = async move |to: &Rc<Server>, _: &[ShardId]| to.initialize(of, &part).await;
        self.router.scatter([shard], initialize).await.map(drop)
    }

    async fn take(&self, pieces: &Pieces) -> Result<(), Refusal> {
        let (trainer, mut done) = (self.trainer, None);
        for turn in 1.. {
            let has_pushed = self.is_sync() && !self.pushed.borrow().is_empty();
            let take = Take { trainer, turn, pieces: pieces.clone(), done, has_pushed };
            let reply = self.router.ask(Request::Take(take)).await?;
            trace!("{} has done {done:?}, and gets {reply:?}", trainer.id);
            self.step.set(self.step.get().max(reply.step()));
            match reply {
                Reply::Piece { number: None, .. } => break,
                Reply::Piece { number: Some(piece), .. } => {
                    self.world.history.borrow_mut().handed_out(piece);
                    for record in pieces.locate(piece).1 {
                        self.work(Some((piece, record))).await?;
                        if !one_in(4) {
                            self.end_step().await?;
                        }
                    }
                    done = Some(piece);
                }
                Reply::Dismissed(_) => return dismissed(),
                _ => self.end_step().await?,
            }
        }
        Ok(())
    }

    /// Pushes to the table, and at the same time perhaps to the dense tensor.
    async fn work(&self, record: Option<Record>) -> Result<(), Refusal> {
        let (job, history) = (&self.world.job, &self.world.history);
        sleep(random(0..job.pace)).await;
        let row = |index| {
            let place = history.borrow_mut().send_row(job, self.trainer, self.step.get(), record);
            let id = FIRST_ROW + place as u64;
            let shard = job.sharding.of_row(id);
            let (keys, values) =
                (vec![id, job.shared_row(shard)], vec![UNIT; 2 * job.table.width()]);
            (place, Part { shard, index, keys, values })
        };
        let rows = Vec::from_iter((0..random(1..4) as u32).map(row));
        let (place, read) = rows[0].clone();
        let dense = one_in(4).then(|| {
            let place = history.borrow_mut().send_dense(self.trainer, self.step.get());
            (job.dense.id(), vec![(place, job.dense_part(UNIT))])
        });
        let (settled, mut pushes) = (self.sequence.get(), Vec::from_iter(dense));
        pushes.insert(random(0..pushes.len() as u64 + 1) as usize, (job.table.id(), rows));
        let pushed = join_all(pushes.into_iter().map(|(of, it)| self.push(of, it, settled))).await;
        pushed.into_iter().collect::<Result<(), _>>()?;
        if one_in(3) { self.read(place, read).await } else { Ok(()) }
    }

    async fn push(
        &self,
        of: ParameterId,
        parts: Vec<(usize, Part)>,
        settled: u64,
    ) -> Result<(), Refusal> {
        let sequence = self.sequence.replace(self.sequence.get() + 1);
        let id = PushId { trainer: self.trainer, sequence };
        let (stamp, parts) = (Stamp { id, settled, step: self.step.get() }, Rc::new(parts));
        self.pushed.borrow_mut().insert(of);
        let (shards, own) = (BTreeSet::from_iter(parts.iter().map(|it| it.1.shard)), parts.clone());
        let push =
            async move |to: &Rc<Server>, all: &[ShardId]| to.push((of, stamp), &own, all).await;
        self.router.scatter(shards, push).await?;
        count(Event::Push);
        parts.iter().for_each(|&(place, _)| self.world.history.borrow_mut().settled(place));
        Ok(())
    }

    /// Pulls what it has just pushed: it sees its own push, or in sync mode exactly its step.
    async fn read(&self, place: usize, part: Part) -> Result<(), Refusal> {
        let (shard, step) = (part.shard, if self.is_sync() { self.step.get() } else { 0 });
        let pull = async move |to: &Rc<Server>, _: &[ShardId]| to.pull(&part, step).await;
        let rows = self.router.scatter([shard], pull).await?.remove(0);
        let (own, shared, id) = (rows[0], rows[self.world.job.table.width()], self.trainer.id);
        if !self.is_sync() {
            self.world.history.borrow().check_applied(place, own);
        } else if self.world.trainers.stays(self.trainer) {
            let sum = self.world.history.borrow().sum_before(shard, step);
            check!(
                (own, shared) == (0.0, sum),
                "in step {step}, {id} reads {own} and {shared} from shard {shard}, not 0 and {sum}"
            );
        }
        Ok(())
    }

    async fn end_step(&self) -> Result<(), Refusal> {
        let (step, history) = (self.step.get(), &self.world.history);
        let progress =
            Progress { pushed: Vec::from_iter(self.pushed.take()), ..Progress::at(step + 1) };
        history.borrow_mut().ending(self.trainer, step);
        let reply = self.router.ask(Request::End(self.trainer, progress)).await?;
        history.borrow().check_ended(&self.world.job, self.trainer, step);
        self.step.set(step + 1);
        // A program may pay it no heed.
        if matches!(reply, Reply::Dismissed(_)) && one_in(2) { dismissed() } else { Ok(()) }
    }
}
