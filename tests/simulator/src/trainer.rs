//! A user's training program, on the product's own client.

use std::cell::RefCell;
use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sateen_model::{
    Hand, Mode, Parameter, Part, Pieces, Precision, Purpose, Refusal, Reply, Request, ShardMap,
    Trainer,
};
use sateen_protocol::{Client, Courier, Error, Keys, Maps, Parts, Pull, Push, Pushes};

use crate::Event;
use crate::driver::{Router, Simulated};
use crate::history::Record;
use crate::job::{FIRST_ROW, INITIAL, UNIT};
use crate::network::long_time;
use crate::runtime::{Process, check, count, fail, one_in, random, sleep, trace};
use crate::world::World;

/// Longer than any run, since a job that hangs is to be reported as that.
const TIME_LIMIT: Duration = Duration::from_secs(1_000_000);

type Result<T> = std::result::Result<T, Error>;

struct Program {
    world: Rc<World>,
    client: Arc<Client>,
    trainer: Trainer,
    /// The places in the history of the parts that the program does not know to be acknowledged.
    unsettled: RefCell<Vec<usize>>,
}

/// The master has admitted it from `step` on.
pub(crate) fn start(
    world: &Rc<World>,
    trainer: Trainer,
    step: u64,
    map: &Arc<ShardMap>,
) -> Rc<Process> {
    let (process, maps) = (Process::new(), Maps::new(Refusal::StaleMap));
    maps.offer(map.clone());
    let driver = Simulated { world: world.clone(), process: process.clone(), is_for_bulk: true };
    process.spawn(follow_maps(driver.clone(), maps.clone()));
    let client = Client::new(Some(Pushes::new(trainer, world.job.mode, step)));
    let (own, router) = (client.clone(), Router::new(driver, maps));
    process.spawn(async move { Courier::run(&own, router, TIME_LIMIT).await });
    let it = Program { world: world.clone(), client, trainer, unsettled: RefCell::default() };
    process.spawn(async move {
        let (outcome, trainers) = (it.run().await, &it.world.trainers);
        match outcome {
            Ok(()) => {}
            Err(Error::Refused(Refusal::Fenced(_))) if !trainers.stays(trainer) => {}
            Err(error) => fail(format!("{} was refused: {error}", trainer.id)),
        }
        trainers.exit(trainer.id.instance, trainers.stays(trainer));
    });
    process
}

pub(crate) async fn follow_maps(Simulated { world, process, .. }: Simulated, maps: Arc<Maps>) {
    while let Ok(known) = maps.map() {
        let later = || {
            let master = world.master()?;
            master.router.map().ok().filter(|map| map.epoch() > known.epoch()).zip(Some(master))
        };
        let (map, master) = world.shown.until(later).await;
        let lag = if one_in(4) { long_time() } else { 0 };
        sleep(lag + world.network.transit(&master.process, &process)).await;
        if master.process.lives() {
            maps.offer(map);
        }
    }
}

fn dismissed() -> Result<()> {
    Err(Refusal::Fenced("it is told that it was scaled away".into()).into())
}

impl Program {
    fn is_sync(&self) -> bool {
        self.world.job.mode == Mode::Sync
    }

    fn step(&self) -> u64 {
        self.client.pushes().map_or(0, |pushes| pushes.step())
    }

    async fn ask(&self, request: Request) -> Result<Reply> {
        self.client.ask(String::new(), request).await
    }

    async fn run(&self) -> Result<()> {
        let job = &self.world.job;
        if self.is_sync() {
            self.ask(Request::AwaitStep(self.step())).await?;
        }
        self.open().await?;
        match &job.pieces {
            Some(pieces) => self.take(pieces).await?,
            None => {
                while self.step() < job.steps {
                    self.work(None).await?;
                    self.end_step().await?;
                }
            }
        }
        // Exiting does the same.
        if one_in(2) {
            self.client.trainer()?.finish().await?;
            self.ask(Request::Finish(self.trainer)).await?;
            sleep(long_time()).await;
        }
        Ok(())
    }

    async fn open(&self) -> Result<()> {
        let (job, client) = (&self.world.job, &self.client);
        client.declare(&job.table).await?;
        if let Some(ballast) = &job.ballast
            && client.declare(ballast).await? < job.ballast_rows()
        {
            for shard in job.sharding.shards() {
                let rows = Vec::from_iter(job.ballast(shard));
                let parts = rows.iter().zip(0..).map(|((id, values), index)| Part {
                    shard,
                    index,
                    keys: std::slice::from_ref(id),
                    values,
                });
                client.initialize(ballast, parts.collect()).await?;
            }
        }
        let turn = Request::AwaitTurn(job.dense.id(), Some(self.trainer.id));
        if client.declare(&job.dense).await? == 0 && self.ask(turn).await? == Reply::Turn(true) {
            client.initialize(&job.dense, Parts::from_iter([job.dense_part(&[INITIAL])])).await?;
        }
        self.ask(Request::Initialized(job.dense.id())).await.map(drop)
    }

    async fn ask_for(&self, pieces: &Pieces, hand: Hand) -> Result<Reply> {
        let mut taking = self.client.take(pieces, hand.clone()).await?;
        self.settle();
        let reply = taking.reply().await?;
        trace!("{} asks with {hand:?}, and gets {reply:?}", self.trainer.id);
        if let Reply::Piece { number: Some(piece), .. } = reply {
            self.world.history.borrow_mut().handed_out(piece);
        }
        Ok(reply)
    }

    async fn take(&self, pieces: &Pieces) -> Result<()> {
        let (mut done, mut held) = (None, VecDeque::new());
        loop {
            let wants_more = held.is_empty();
            match self.ask_for(pieces, Hand { wants_more, ..Hand::after(done) }).await? {
                Reply::Piece { number, .. } => held.extend(number),
                Reply::Dismissed(_) => return dismissed(),
                _ => {
                    self.end_step().await?;
                    continue;
                }
            }
            let Some(&piece) = held.front() else { return Ok(()) };
            for record in pieces.locate(piece).1 {
                let ahead = Hand { kept: held.clone().into(), ..Hand::after(None) };
                if one_in(6)
                    && let Reply::Piece { number: Some(next), .. } =
                        self.ask_for(pieces, ahead).await?
                {
                    count(Event::PieceAhead);
                    held.push_back(next);
                }
                self.work(Some((piece, record))).await?;
                if !one_in(4) {
                    self.end_step().await?;
                }
            }
            done = held.pop_front();
        }
    }

    /// Pushes to the table, and perhaps to the dense tensor. Unless it then waits, the pushes
    /// leave together with the step's end.
    async fn work(&self, record: Option<Record>) -> Result<()> {
        let (job, history) = (&self.world.job, &self.world.history);
        sleep(random(0..job.pace)).await;
        let row = |_| {
            let place = history.borrow_mut().send_row(job, self.trainer, self.step(), record);
            let id = FIRST_ROW + place as u64;
            (place, job.sharding.of_row(id), [id, job.shared_row(job.sharding.of_row(id))])
        };
        let (rows, values) =
            (Vec::from_iter((0..random(1..4)).map(row)), &vec![UNIT; 2 * job.table.width()]);
        let parts = rows.iter().zip(0..).map(|((_, shard, keys), index)| Part {
            shard: *shard,
            index,
            keys,
            values,
        });
        let mut pushes =
            vec![(&job.table, parts.collect(), Vec::from_iter(rows.iter().map(|row| row.0)))];
        if one_in(4) {
            let place = history.borrow_mut().send_dense(self.trainer, self.step());
            let dense = (&job.dense, Parts::from_iter([job.dense_part(&[UNIT])]), vec![place]);
            pushes.insert(random(0..2) as usize, dense);
        }
        for (parameter, parts, places) in pushes {
            self.push(parameter, parts).await?;
            self.unsettled.borrow_mut().extend(places);
        }
        if one_in(3) {
            let (place, shard, keys) = &rows[0];
            self.read(*place, Part { shard: *shard, index: 0, keys, values }).await?;
        }
        Ok(())
    }

    async fn push(&self, parameter: &Arc<Parameter>, parts: Parts) -> Result<()> {
        let (parameter, transfer) = (parameter.clone(), Precision::Float32);
        let (id, pushes) = (parameter.id(), self.client.trainer()?);
        let push = |parts| Push {
            parameter: parameter.clone(),
            transfer,
            purpose: Purpose::default(),
            parts,
        };
        if one_in(3) && pushes.takes_offer(id) {
            // One in vain has other values, which no row may ever show.
            let is_final = !one_in(8);
            let values = parts.values.iter().map(|it| if is_final { *it } else { it * 1000.0 });
            self.client
                .offer(push(Parts { keys: parts.keys.clone(), values: values.collect() }), 1);
            sleep(random(0..self.world.job.pace)).await;
            if is_final && pushes.confirm(id, 1) {
                count(Event::Confirmed);
                return Ok(());
            }
            count(Event::Withdrawn);
        }
        self.client.push(&mut push(parts)).await
    }

    /// Call it once the client has said that all pushes are acknowledged.
    fn settle(&self) {
        for place in self.unsettled.take() {
            count(Event::Push);
            self.world.history.borrow_mut().settled(place);
        }
    }

    /// Pulls what it has just pushed: it sees its own push, or in sync mode exactly its step.
    async fn read(&self, place: usize, part: Part<'_>) -> Result<()> {
        let (job, shard, step, id) = (&self.world.job, part.shard, self.step(), self.trainer.id);
        let pull =
            self.client.pull(&job.table, &Parts::from_iter([part]).keys, Precision::Float32).await;
        pull.arrived().await?;
        let (own, shared) = pull.with_rows(|rows| (rows[0], rows[job.table.width()]));
        if !self.world.trainers.stays(self.trainer) {
            // A push that was refused closes the client, and only its next step says so.
            return Ok(());
        }
        if self.is_sync() {
            let sum = self.world.history.borrow().sum_before(shard, step);
            check!(
                (own, shared) == (0.0, sum),
                "in step {step}, {id} reads {own} and {shared} from shard {shard}, not 0 and {sum}"
            );
        } else {
            self.world.history.borrow_mut().settled(place);
            self.world.history.borrow().check_applied(place, own);
        }
        Ok(())
    }

    /// Pulls each shard's shared row, which only some steps change.
    async fn look_ahead(&self) -> Pull {
        let (job, mut keys) = (&self.world.job, Keys::default());
        for shard in job.sharding.shards() {
            keys.add(shard, 0, &[job.shared_row(shard)], job.table.width());
        }
        self.client.pull(&job.table, &keys.into(), Precision::Float32).await
    }

    /// What was read in the step before must now be what a pull would give.
    async fn refresh(&self, ahead: &Pull) -> Result<()> {
        let (job, step, id) = (&self.world.job, self.step(), self.trainer.id);
        let pull = self.client.refresh(ahead).await;
        pull.arrived().await?;
        let rows = pull.take_rows();
        let is_active = self.world.trainers.stays(self.trainer);
        let shards = job.sharding.shards().filter(|_| is_active);
        for (shard, &seen) in shards.zip(rows.iter().step_by(job.table.width())) {
            count(Event::Refresh);
            let sum = self.world.history.borrow().sum_before(shard, step);
            check!(seen == sum, "in step {step}, {id} has {seen} from shard {shard}, not {sum}");
        }
        Ok(())
    }

    async fn end_step(&self) -> Result<()> {
        let (step, history) = (self.step(), &self.world.history);
        let ahead = if self.is_sync() && one_in(2) { Some(self.look_ahead().await) } else { None };
        history.borrow_mut().ending(self.trainer, step);
        self.client.step().await?;
        self.settle();
        history.borrow().check_ended(&self.world.job, self.trainer, step);
        if let Some(ahead) = ahead {
            self.refresh(&ahead).await?;
        }
        // A program may pay it no heed.
        if self.client.trainer()?.is_leaving() && one_in(2) { dismissed() } else { Ok(()) }
    }
}
