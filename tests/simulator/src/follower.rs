//! A process that serves the model, on the product's own follower. It checks each state that it shows.

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use sateen_model::{Mode, Refusal};
use sateen_protocol::Maps;
use sateen_serving::{Choice, Draft, Follower, Snapshot};

use crate::Event;
use crate::driver::{Router, Simulated};
use crate::history::History;
use crate::job::{FIRST_ROW, INITIAL, Job, Row, UNIT};
use crate::network::long_time;
use crate::runtime::{Process, check, count, fail, one_in, random, sleep};
use crate::trainer::follow_maps;
use crate::world::World;

#[derive(Default)]
pub(crate) struct Following {
    pub(crate) process: OnceCell<Rc<Process>>,
    shown: RefCell<Option<Arc<Snapshot>>>,
}

pub(crate) fn start(world: &Rc<World>) {
    let process = world.following.process.get_or_init(Process::new).clone();
    process.spawn(follow(Simulated {
        world: world.clone(),
        process: process.clone(),
        is_for_bulk: true,
    }));
}

async fn follow(driver: Simulated) {
    let (world, maps) = (driver.world.clone(), Maps::new(Refusal::StaleMap));
    sleep(long_time()).await;
    maps.offer(world.shown.until(|| world.master()?.router.map().ok()).await);
    driver.process.spawn(follow_maps(driver.clone(), maps.clone()));
    let (router, job, mut draft) =
        (Router::new(driver, maps), &world.job, Draft::new(Choice::default()));
    let mut follower = Follower::new(job.mode, job.sharding, 0, &mut draft);
    // A request that takes long, with the sums that it has seen.
    let mut held: Option<(Arc<Snapshot>, Vec<f32>)> = None;
    loop {
        let rewinds = world.past.borrow().len();
        let caught = match follower.catch_up(&router, &mut draft).await {
            Ok(caught) => caught,
            Err(refusal) => return fail(format!("the follower was refused: {refusal}")),
        };
        count(Event::Shown);
        if caught.was_appointed {
            count(Event::Appointed);
        }
        if caught.copies > 0 && world.following.shown.borrow().is_some() {
            count(Event::Recopied);
        }
        if let Some((snapshot, seen)) = held.take_if(|_| one_in(4)) {
            check!(shared_sums(job, &snapshot) == seen, "a follower's old state has changed");
        }
        held.get_or_insert_with(|| (caught.snapshot.clone(), shared_sums(job, &caught.snapshot)));
        check_whole(&world, rewinds, &caught.snapshot);
        world.following.shown.replace(Some(caught.snapshot));
        sleep(if one_in(20) { long_time() } else { random(0..2 * job.pace) }).await;
    }
}

/// An answer can be older than a rewind, so the state may be of any history since the first `rewinds`.
fn check_whole(world: &World, rewinds: usize, snapshot: &Snapshot) {
    let (past, present) = (world.past.borrow(), world.history.borrow());
    let flaws = past[rewinds..].iter().chain([&*present]).map(|it| flaw(&world.job, it, snapshot));
    if let Some(flaws) = flaws.collect::<Option<Vec<_>>>() {
        fail(format!("at step {}, the follower {}", snapshot.revision().step, flaws.join(", or ")));
    }
}

fn sums(job: &Job, snapshot: &Snapshot, ids: impl Iterator<Item = u64>) -> Vec<f32> {
    let (ids, width) = (Vec::from_iter(ids), Row::default().len());
    let mut rows = vec![0.0; ids.len() * width];
    snapshot.table(job.table.name()).into_iter().for_each(|table| table.pull(&ids, &mut rows));
    rows.into_iter().step_by(width).collect()
}

fn shared_sums(job: &Job, snapshot: &Snapshot) -> Vec<f32> {
    sums(job, snapshot, job.sharding.shards().map(|shard| job.shared_row(shard)))
}

fn own_sums(job: &Job, history: &History, snapshot: &Snapshot) -> Vec<f32> {
    sums(job, snapshot, (FIRST_ROW..).take(history.sent.len()))
}

/// In sync mode, the state must be exactly one step's. Otherwise each part of a push must be whole.
fn flaw(job: &Job, history: &History, snapshot: &Snapshot) -> Option<String> {
    let (step, is_sync) = (snapshot.revision().step, job.mode == Mode::Sync);
    let (mut of_shards, mut dense) = (vec![0.0; job.sharding.count()], INITIAL);
    for (sent, seen) in history.sent.iter().zip(own_sums(job, history, snapshot)) {
        let due = if sent.step < step { sent.share } else { 0.0 };
        match sent.shard {
            None => dense += due,
            Some(shard) if seen == due || (!is_sync && seen == UNIT) => {
                of_shards[shard.0 as usize] += seen
            }
            Some(_) => return Some(format!("has {seen} of a push in step {}", sent.step)),
        }
    }
    let shared = shared_sums(job, snapshot);
    let seen = snapshot.tensor(job.dense.name()).map_or(INITIAL, |it| it.values[0]);
    if shared != of_shards {
        return Some(format!("has the sums {shared:?}, not {of_shards:?}"));
    }
    (is_sync && seen != dense).then(|| format!("has {seen} in the dense tensor, not {dense}"))
}

/// Whether the follower, if there is one, shows all that the job has done.
pub(crate) fn is_current(world: &World) -> bool {
    let (job, history) = (&world.job, &*world.history.borrow());
    let Some(snapshot) = &*world.following.shown.borrow() else {
        return world.following.process.get().is_none();
    };
    let mut pushes = history.sent.iter().zip(own_sums(job, history, snapshot));
    let has_steps = match job.mode {
        Mode::Sync => snapshot.revision().step == history.closings.len() as u64,
        _ => {
            pushes.all(|(sent, seen)| seen == UNIT || !sent.is_acknowledged || sent.shard.is_none())
        }
    };
    let has_ballast = job.ballast.iter().all(|ballast| {
        job.sharding.shards().flat_map(|shard| job.ballast(shard)).all(|(id, row)| {
            let mut seen = vec![0.0; row.len()];
            snapshot.table(ballast.name()).is_ok_and(|it| {
                it.pull(&[id], &mut seen);
                seen == row
            })
        })
    });
    has_steps && has_ballast && flaw(job, history, snapshot).is_none()
}
