//! Directs a run: strikes the job for a while, and then lets it finish.

use std::rc::Rc;

use sateen_model::{Holders, Mode, ServerId};

use crate::job::{MAX_SERVERS, MAX_TRAINERS};
use crate::master::Master;
use crate::network::{Odds, long_time};
use crate::optimizer::Plugin;
use crate::runtime::{MS, Process, count, fail, now, one_in, pick, random, sleep, trace};
use crate::waiting::timeout;
use crate::world::World;
use crate::{Event, follower, verdict};

/// For the job to finish in once the faults have stopped: many times what it needs.
const GRACE: u64 = 180_000 * MS;
const LOOK_EVERY: u64 = 100 * MS;

/// `None` if there was nothing to strike.
type Strike = fn(&Rc<World>) -> Option<()>;

const STRIKES: [Strike; 12] = [
    crash_server,
    crash_trainer,
    crash_master,
    pause_server,
    pause_other,
    part,
    fill_server,
    scale_servers,
    restart_servers,
    scale_trainers,
    swap,
    save,
];

pub(crate) async fn direct(world: Rc<World>) {
    count(match world.job.mode {
        Mode::Sync => Event::SyncJob,
        Mode::Async => Event::AsyncJob,
        Mode::Bounded { .. } => Event::BoundedJob,
    });
    world.network.odds.set(Odds::pick());
    trace!("{:?}, {:?}", world.job, world.network.odds.get());
    Master::start(&world);
    if one_in(2) {
        follower::start(&world);
    }
    // Each seed has its own mix, since some bugs need one fault many times and no other.
    let mix = STRIKES.map(|strike| vec![strike; pick([0, 0, 1, 1, 4]).unwrap_or(0)]).concat();
    if !one_in(8) {
        world.changed.until(|| world.map.borrow().as_ref().map(drop)).await;
    }
    if world.job.is_long() {
        swap(&world);
    }
    for _ in 0..random(1..40) {
        sleep(long_time()).await;
        // The moments after a decision are short, and the most delicate.
        if one_in(2) && timeout(200 * MS, world.shown.notified()).await.is_some() {
            sleep(random(0..4 * MS)).await;
        }
        pick(&mix).filter(|_| !world.trainers.are_done()).and_then(|strike| strike(&world));
        world.changed.notify();
    }
    trace!("the faults stop");
    world.network.odds.take();
    for _ in 0..GRACE / LOOK_EVERY {
        sleep(LOOK_EVERY).await;
        if verdict::awaited(&world).is_none() {
            return verdict::judge(&world);
        }
    }
    let awaited = verdict::awaited(&world).unwrap_or_default();
    fail(format!("the faults have stopped, but the job does not finish: {awaited}"));
}

/// On either side of the failover timeout.
fn outage(world: &World) -> u64 {
    if one_in(2) { long_time() } else { random(0..3 * world.job.failover_timeout) }
}

/// Mostly one that the job can do without.
fn crash_server(world: &Rc<World>) -> Option<()> {
    let (map, is_reckless) = (world.map.borrow().clone(), one_in(20));
    let can_go = |id: &ServerId| {
        let is_other = |other: &ServerId| other != id && world.server(*other).is_some();
        let is_safe = |holders: &Holders| holders.copies.iter().any(is_other);
        is_reckless || map.iter().flat_map(|map| map.holders()).all(is_safe)
    };
    let id = pick(world.servers.borrow().keys().copied().filter(can_go))?;
    trace!("server {id} crashes");
    count(Event::ServerCrash);
    world.crash(id);
    Some(())
}

fn crash_trainer(world: &Rc<World>) -> Option<()> {
    let (instance, _) = pick(world.trainers.running())?;
    trace!("trainer {instance} crashes");
    count(Event::TrainerCrash);
    world.history.borrow_mut().has_lost_a_trainer = true;
    match random(0..6) {
        0 => world.trainers.reconnect(instance),
        // It says that all is well, and never comes back.
        1 => world.trainers.exit(instance, instance > 0 && world.job.is_elastic),
        _ => world.trainers.exit(instance, false),
    }
    Some(())
}

fn crash_master(world: &Rc<World>) -> Option<()> {
    let master = world.master()?;
    trace!("the master crashes");
    count(Event::MasterRestart);
    let fleet = master.fleet.borrow();
    if fleet.map().is_some_and(|map| map.holders().iter().any(|it| it.learner.is_some())) {
        count(Event::MasterRestartInMove);
    }
    if fleet.optimizers().candidate.is_some() {
        count(Event::MasterRestartInSwap);
    }
    master.process.kill();
    world.after(outage(world), Master::start);
    Some(())
}

fn pause(world: &World, process: &Process, name: &str) {
    let time = outage(world);
    trace!("{name} pauses for {} ms", time / MS);
    count(Event::Pause);
    process.pause(time);
}

fn pause_server(world: &Rc<World>) -> Option<()> {
    let servers = world.servers.borrow();
    pick(servers.iter()).map(|(id, it)| pause(world, &it.process, &format!("server {id}")))
}

fn pause_other(world: &Rc<World>) -> Option<()> {
    match random(0..5) {
        0 => world.following.process.get().map(|it| pause(world, it, "the follower")),
        1 | 2 => world.master().map(|master| pause(world, &master.process, "the master")),
        _ => pick(world.trainers.running()).map(|(_, it)| pause(world, &it, "a trainer")),
    }
}

/// One server from the master, from some or from all, or else any two halves.
fn part(world: &Rc<World>) -> Option<()> {
    let (server, some) = (pick(world.servers.borrow().values())?.process.bit, random(0..u64::MAX));
    let master = world.master().map_or(0, |master| master.process.bit);
    let sides = pick([[server, master], [server, some], [server, !server], [some, !some]])?;
    let time = outage(world);
    trace!("processes {:x} are parted from {:x} for {} ms", sides[0], sides[1], time / MS);
    count(Event::Partition);
    world.network.part(sides, time);
    Some(())
}

fn fill_server(world: &Rc<World>) -> Option<()> {
    let (servers, time) = (world.servers.borrow(), outage(world));
    let (id, server) = pick(servers.iter())?;
    trace!("server {id} is full for {} ms", time / MS);
    server.notes.is_full_until.set(now() + time);
    Some(())
}

/// Half are soon taken back, as when a scaling misses its deadline.
fn scale_servers(world: &Rc<World>) -> Option<()> {
    let scale = |world: &World, wanted| {
        trace!("{wanted} servers are wanted");
        count(Event::ServerScaling);
        world.changed.notify();
        std::mem::replace(&mut world.cluster.borrow_mut().wanted, wanted)
    };
    let before = scale(world, random(world.job.replicas..MAX_SERVERS + 1));
    one_in(2).then(|| world.after(long_time(), move |world| _ = scale(world, before)))
}

fn restart_servers(world: &Rc<World>) -> Option<()> {
    one_in(2).then(|| {
        trace!("a rolling restart begins");
        world.cluster.borrow_mut().restart();
    })
}

fn scale_trainers(world: &Rc<World>) -> Option<()> {
    world.job.is_elastic.then(|| {
        let wanted = random(1..MAX_TRAINERS + 1);
        trace!("{wanted} trainers are wanted");
        count(Event::TrainerScaling);
        world.trainers.scale(wanted);
    })
}

fn swap(world: &Rc<World>) -> Option<()> {
    world.offer.get().is_none().then(|| {
        let (plugins, plugin) =
            (&mut *world.plugins.borrow_mut(), Plugin::pick(world.history.borrow().step()));
        trace!("version {} is offered: {plugin:?}", plugins.len());
        world.offer.set(Some(plugins.len()));
        plugins.push(plugin);
    })
}

fn save(world: &Rc<World>) -> Option<()> {
    world.wants_save.set(true);
    Some(())
}
