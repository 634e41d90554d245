//! Once a job has finished, reads every copy of every shard and compares it with the history.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sateen_model::{
    Closing, Epoch, Holders, Mode, Parameter, Part, Position, Purpose, PushId, Refusal, ShardId,
    ShardMap, Stamp, Trainer,
};
use sateen_service::Shared;
use sateen_storage::{ApplyError, ByShard, HoldId, Pull, Push, Room, ShardStore};

use crate::history::{History, Sent};
use crate::job::{FIRST_ROW, INITIAL, Job, MAX_TRAINERS, Row, UNIT, trainer_id};
use crate::runtime::{check, count, fail};
use crate::server::Server;
use crate::world::World;
use crate::{Event, follower};

/// By their places in the history.
type Rows = BTreeMap<usize, Row>;

/// What one server holds of one shard.
#[derive(Debug, PartialEq)]
struct Contents {
    rows: Rows,
    shared: Row,
    dense: Option<f32>,
}

/// What keeps the job from being over, if anything.
pub(crate) fn awaited(world: &World) -> Option<&'static str> {
    let Some(master) = world.master() else { return Some("there is no master") };
    let fleet = master.fleet.borrow();
    let is_stored = fleet.map().is_some() && fleet.map() == world.map.borrow().as_deref();
    let servers = world.servers.borrow();
    let is_level = |it: &Server| {
        it.shared.store.peers().into_iter().all(|peer| it.shared.store.outgoing(peer).is_empty())
    };
    let mut holders = fleet.map().into_iter().flat_map(|map| map.addresses().keys());
    let conditions = [
        (world.trainers.are_done(), "a trainer waits"),
        (is_stored && fleet.census().is_settled, "the shards are not where they should be"),
        (world.cluster.borrow().is_settled(world), "a server is missing or does not leave"),
        (fleet.is_steady() && world.offer.get().is_none(), "a swap does not end"),
        (holders.all(|id| servers.get(id).is_some_and(|it| is_level(it))), "a backup lags"),
        (is_applied(world, fleet.map()), "the last step is not applied"),
        (follower::is_current(world), "the follower lacks the last state"),
    ];
    conditions.into_iter().find(|(holds, _)| !holds).map(|(_, why)| why)
}

/// A trainer that is dismissed need not see its last step applied.
fn is_applied(world: &World, map: Option<&ShardMap>) -> bool {
    let roster = map.and_then(|map| world.server(map.owner(world.job.sharding.roster())));
    let closed = world.history.borrow().closings.len() as u64;
    roster.is_some_and(|it| it.shared.store.step() >= Some(closed))
}

pub(crate) fn judge(world: &World) {
    if let Err(error) = compare(world, &world.job, &world.history.borrow()) {
        fail(format!("a copy cannot be read: {error}"));
    }
}

fn compare(world: &World, job: &Job, history: &History) -> Result<(), ApplyError> {
    let (map, servers) = (world.map.borrow().clone(), world.servers.borrow());
    let map = map.expect("the job has finished");
    map.addresses().keys().for_each(|id| check_memory(world, &servers[id]));
    map.addresses().keys().for_each(|id| isolate(&servers[id], &map));
    let mut counts = BTreeMap::new();
    for (shard, Holders { copies, .. }) in (0..).map(ShardId).zip(map.holders()) {
        check!(copies.len() as u64 == job.replicas, "shard {shard} ends on {copies:?}");
        let copies = copies.iter().map(|id| &*servers[id]);
        if shard == job.sharding.roster() {
            check_roster(job, history, &agreed(shard, copies.map(position))?);
            continue;
        }
        let contents = agreed(shard, copies.map(|server| read(server, shard, job, history)))?;
        for (&place, row) in contents.rows.iter().filter(|it| history.sent[*it.0].share > 0.0) {
            check_version(world, history.sent[place].step, row, &mut counts);
        }
    }
    Ok(())
}

fn agreed<T: PartialEq>(
    shard: ShardId,
    copies: impl Iterator<Item = Result<T, ApplyError>>,
) -> Result<T, ApplyError> {
    let mut copies = copies.collect::<Result<Vec<_>, _>>()?;
    check!(copies.iter().all(|it| *it == copies[0]), "the copies of shard {shard} differ");
    Ok(copies.swap_remove(0))
}

/// A server drops the slots that a plan does not name, so the same plan again must free nothing.
fn check_memory(world: &World, server: &Server) {
    let Shared { store, workers, .. } = &*server.shared;
    let Some(mut plan) = world.master().map(|it| it.fleet.borrow().optimizers().clone()) else {
        return;
    };
    plan.revision += 1;
    let before = store.report().memory_used;
    let followed = store.follow(&plan, workers, |_| Err("it is not loaded".into()));
    check!(followed.is_ok(), "server {} lacks a version of the plan", store.id());
    let is_lean = store.report().memory_used == before;
    check!(is_lean, "server {} keeps the slots of a version that is gone", store.id());
}

/// Has a server take over all that it holds, as if the others had died.
fn isolate(server: &Server, map: &ShardMap) {
    let (id, term) = (server.shared.store.id(), Epoch(u64::MAX));
    let alone = |it: &Holders| {
        let owner = if it.copies.contains(&id) { id } else { it.owner() };
        Holders { copies: vec![owner], term, learner: None }
    };
    let map =
        ShardMap::new(term, map.holders().iter().map(alone).collect(), map.addresses().clone());
    server.shared.store.install(&Arc::new(map.expect("each shard keeps one of its holders")));
}

fn position(server: &Server) -> Result<Option<Position>, ApplyError> {
    server.shared.store.hold(HoldId(0), 0)?;
    Ok(server.shared.store.reached(HoldId(0))?.0)
}

pub(crate) fn pull(
    store: &ShardStore,
    of: &Parameter,
    shard: ShardId,
    keys: &[u64],
) -> Result<Vec<f32>, Refusal> {
    let (schema, mut values) = (store.schema(of.id())?, vec![0.0; of.values_of(keys)]);
    let parts = &[Part { shard, keys, ..Part::default() }];
    let mut pulls = [Pull { schema, step: 0, parts, to: &mut values, refusal: None }];
    store.pull(&mut pulls)?;
    let [Pull { refusal, .. }] = pulls;
    refusal.map_or(Ok(values), Err)
}

fn read(it: &Server, shard: ShardId, job: &Job, history: &History) -> Result<Contents, ApplyError> {
    let (store, worker) = (&it.shared.store, &mut *it.shared.workers[0].lock());
    let pull = |of: &Parameter, keys: &[u64]| pull(store, of, shard, keys);
    let row = |id| pull(&job.table, &[id]).map(|row| Row::try_from(row).expect("it is one row"));
    let places = (0..history.sent.len()).filter(|&it| history.sent[it].shard == Some(shard));
    let rows = places.map(|place| Ok((place, row(FIRST_ROW + place as u64)?)));
    let (rows, shared) = (rows.collect::<Result<_, ApplyError>>()?, row(job.shared_row(shard))?);
    let dense =
        (job.dense_part(&[0.0]).shard == shard).then(|| pull(&job.dense, &[0])).transpose()?;
    if let Some(ballast) = &job.ballast {
        for (key, values) in job.ballast(shard) {
            check!(pull(ballast, &[key])? == values, "shard {shard} has lost an initial row");
        }
    }

    let trainer = Trainer { id: trainer_id(MAX_TRAINERS), incarnation: 1 };
    let (table, step) = (job.table.id(), history.closings.len() as u64);
    let (keys, values, purpose) = (&[job.shared_row(shard)], &Row::default(), &Purpose::default());
    let stamp = Stamp { id: PushId { trainer, sequence: 0 }, settled: 0, step };
    let parts = &[Part { shard, index: 0, keys, values }];
    let pushes = &[Push::new(store.schema(table)?, (stamp, purpose), parts, Room::default())];
    let closing =
        Closing { step, trainers: vec![trainer], pushed: [table].into(), ..Closing::default() };
    if job.mode == Mode::Sync {
        store.stage(pushes, &ByShard::of(pushes).all())?;
        store.close(&[shard], &closing, worker)?;
    } else {
        store.apply(pushes, &ByShard::of(pushes).all(), worker)?;
    }
    pushes[0].outcome()?;
    let contents = Contents { rows, shared, dense: dense.map(|values| values[0] - INITIAL) };
    check_sums(job, history, shard, &contents);
    check_slots(job, history, shard, &contents.rows, row(job.shared_row(shard))?);
    Ok(contents)
}

/// `probed` is the shared row after one more update, which brings its slots to light.
fn check_slots(job: &Job, history: &History, shard: ShardId, rows: &Rows, probed: Row) {
    let [_, tag, _, all, own] = probed;
    let updates = |by: Option<f32>| {
        let applied =
            rows.iter().filter(|(_, row)| row[0] > 0.0 && by.is_none_or(|it| row[1] == it));
        let update = |(&place, _): (&usize, _)| match job.mode {
            Mode::Sync => history.sent[place].step,
            Mode::Async | Mode::Bounded { .. } => place as u64,
        };
        BTreeSet::from_iter(applied.map(update)).len() as f32 + 1.0
    };
    let due = [updates(None), if own > 0.0 { updates(Some(tag)) } else { 0.0 }];
    check!([all, own] == due, "slots on shard {shard} count {all} and {own} updates, not {due:?}");
}

fn check_sums(job: &Job, history: &History, shard: ShardId, contents: &Contents) {
    let Contents { rows, shared, dense } = contents;
    let (is_sync, mut sum) = (job.mode == Mode::Sync, 0.0);
    for (&place, &[own, ..]) in rows {
        let Sent { trainer, step, share, .. } = history.sent[place];
        match is_sync {
            true => check!(own == share, "{} added {own} in step {step}, not {share}", trainer.id),
            false => history.check_applied(place, own),
        }
        sum += own;
    }
    check!(shared[0] == sum, "the pushes to shard {shard} add up to {}, not {sum}", shared[0]);

    let pushes = || history.sent.iter().filter(|sent| sent.shard.is_none());
    let acknowledged = pushes().filter(|sent| sent.is_acknowledged).count();
    let [least, most] = match is_sync {
        true => [pushes().map(|sent| sent.share).sum(); 2],
        false => [acknowledged, pushes().count()].map(|count| count as f32 * UNIT),
    };
    dense.inspect(|sum| {
        check!((least..=most).contains(sum), "the dense tensor has {sum}, not {least} to {most}");
    });
}

/// In sync mode, all shards switch at the step that the master has named, and share an update
/// count. Only a fault is exempt.
fn check_version(world: &World, step: u64, row: &Row, counts: &mut BTreeMap<u64, f32>) {
    let (history, &[_, tag, count, ..]) = (world.history.borrow(), row);
    let due = history.swaps.iter().rfind(|(_, first)| **first <= step).map_or(0, |(&tag, _)| tag);
    let is_sound = world.plugins.borrow()[due].faults_from.is_none();
    let is_due = if is_sound { tag == due as f32 } else { tag <= due as f32 };
    check!(is_due, "version {tag} has applied part of step {step}, which is that of version {due}");
    let other = *counts.entry(step).or_insert(count);
    check!(!is_sound || other == count, "step {step} has the update counts {other} and {count}");
}

fn check_roster(job: &Job, history: &History, position: &Option<Position>) {
    let Some(position) = position else { return fail("the roster never comes to rest".into()) };
    let Some(pieces) = &job.pieces else {
        return check!(position.step == job.steps, "the job ends at step {}", position.step);
    };
    let covered = history.covered(job, position.step);
    for piece in 0..pieces.count().unwrap_or_default() {
        let is_covered = pieces.locate(piece).1.all(|record| covered.contains(&(piece, record)));
        check!(is_covered, "piece {piece} is not covered");
        count(Event::Piece);
    }
}
