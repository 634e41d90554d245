//! The job that a seed picks, and the parameters that it counts in.

use std::sync::Arc;

use sateen_fleet::PROBATION_STEPS;
use sateen_model::{Init, Kind, Mode, Parameter, Part, Pieces, ShardId, Sharding, TrainerId};

use crate::runtime::{MS, one_in, pick, random};

/// Of the tables, and of the dense tensor.
pub(crate) const OPTIMIZERS: [&str; 2] = ["sparse", "dense"];
pub(crate) const MAX_SERVERS: u64 = 6;
pub(crate) const MAX_TRAINERS: u64 = 4;
/// Each gradient. Its mean over any number of trainers is whole, so all sums are exact.
pub(crate) const UNIT: f32 = 12.0;
/// What the dense tensor begins with.
pub(crate) const INITIAL: f32 = 7.0;
/// Lower ids are left for the rows that all pushes share.
pub(crate) const FIRST_ROW: u64 = 1000;

/// The values of a row of the table: the sum of its gradients, and as of its last update, the
/// version that made it, the update count, a slot that counts all updates, and one that counts that
/// version's, if it has a slot of its own.
pub(crate) type Row = [f32; 5];

/// The steps in which a probation can end.
const LONG: u64 = PROBATION_STEPS + 40;
const BALLAST_DIM: usize = 16_384;
/// On each shard. They are more than a learner is sent at a time.
const BALLAST_ROWS: usize = 5;

#[derive(Debug)]
pub(crate) struct Job {
    pub(crate) mode: Mode,
    pub(crate) sharding: Sharding,
    pub(crate) replicas: u64,
    /// As it begins.
    pub(crate) servers: u64,
    pub(crate) trainers: u64,
    pub(crate) nodes: u64,
    /// The serving threads of each server.
    pub(crate) threads: u64,
    /// Trainers take these, or else `steps`.
    pub(crate) pieces: Option<Pieces>,
    pub(crate) steps: u64,
    pub(crate) is_elastic: bool,
    /// The longest that a trainer computes before it pushes.
    pub(crate) pace: u64,
    pub(crate) failover_timeout: u64,
    /// One map in so many is slow to be installed, so that a server misses some.
    pub(crate) lag_odds: u64,
    /// Appends are cut short, as those of a large shard are.
    pub(crate) is_choppy: bool,
    /// A part of a push to it has a row of its own, and the row that its shard shares.
    pub(crate) table: Arc<Parameter>,
    pub(crate) dense: Arc<Parameter>,
    /// It only makes shards large.
    pub(crate) ballast: Option<Arc<Parameter>>,
}

impl Job {
    pub(crate) fn pick() -> Self {
        let modes =
            [Mode::Sync, Mode::Sync, Mode::Async, Mode::Bounded { staleness: random(0..3) }];
        let (replicas, trainers) = (pick([1, 2, 2, 3]).unwrap_or(1), random(1..MAX_TRAINERS));
        // Few jobs are long enough to see a probation end, since those cost the most.
        let (steps, pace) = if one_in(10) { (LONG, 30 * MS) } else { (random(8..30), 200 * MS) };
        let size = steps * trainers / 2;
        let pieces = Pieces { name: "data".into(), size, piece: random(1..5), epochs: 2 };
        let parameter = |name, of: usize, kind| {
            Arc::new(Parameter::new(name, OPTIMIZERS[of], kind).expect("it is valid"))
        };
        let table =
            |name, dim| parameter(name, 0, Kind::Table { dim: dim as u32, init: Init::Zeros });
        // Parameters are copied in the order of their ids, so this one comes after the ballast.
        let mut tables = [table("a", Row::default().len()), table("b", Row::default().len())];
        tables.sort_by_key(|table| table.id());
        let ballast = one_in(16).then(|| table(tables[0].name(), BALLAST_DIM));
        let shards = random(1..if ballast.is_some() { 3 } else { 7 });
        Self {
            mode: pick(modes).unwrap_or(Mode::Sync),
            sharding: Sharding::new(shards as u32).expect("there are few"),
            servers: random(replicas..replicas + 3),
            nodes: random(1..5),
            threads: random(1..4),
            pieces: one_in(3).then_some(pieces),
            is_elastic: one_in(2),
            failover_timeout: random(200..800) * MS,
            lag_odds: pick([2, 8, 50]).unwrap_or(0),
            is_choppy: one_in(3),
            table: tables[1].clone(),
            dense: parameter("dense", 1, Kind::Dense { shape: vec![1] }),
            replicas,
            trainers,
            steps,
            pace,
            ballast,
        }
    }

    /// Every step has the same trainers, whatever fails.
    pub(crate) fn is_fixed(&self) -> bool {
        !self.is_elastic && self.pieces.is_none()
    }

    pub(crate) fn is_long(&self) -> bool {
        self.steps == LONG
    }

    fn rows_of(&self, shard: ShardId) -> impl Iterator<Item = u64> {
        (0..FIRST_ROW).filter(move |&id| self.sharding.of_row(id) == shard)
    }

    pub(crate) fn shared_row(&self, shard: ShardId) -> u64 {
        self.rows_of(shard).next().expect("ids spread evenly")
    }

    pub(crate) fn dense_part<'a>(&self, values: &'a [f32; 1]) -> Part<'a> {
        Part { shard: self.sharding.of_key(&self.dense, 0), index: 0, keys: &[0], values }
    }

    pub(crate) fn ballast_rows(&self) -> u64 {
        (self.sharding.count() * BALLAST_ROWS) as u64
    }

    /// Each id of the ballast on a shard, with its row.
    pub(crate) fn ballast(&self, shard: ShardId) -> impl Iterator<Item = (u64, Vec<f32>)> {
        self.rows_of(shard).take(BALLAST_ROWS).map(|id| (id, vec![id as f32 + 1.0; BALLAST_DIM]))
    }
}

pub(crate) fn trainer_id(instance: u64) -> TrainerId {
    TrainerId { group: 0, instance: instance as u32 }
}
