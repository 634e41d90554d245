use sateen_model::{Batch, Init, Kind, Parameter, Slot, SlotShape, Trainer, TrainerId};

use super::*;
use crate::Optimizers;

/// Subtracts the gradient, and leaves the update count in the slot. Fails on a gradient of 13.
struct Counting(Vec<Vec<f32>>);

impl Optimizers for Counting {
    fn update(&mut self, _: &Parameter, batch: &Batch<'_>) -> Result<&mut [Vec<f32>], String> {
        if batch.gradients.contains(&13.0) {
            return Err("unlucky".into());
        }
        let weights = batch.columns[0].iter().zip(batch.gradients).map(|(w, g)| w - g).collect();
        self.0 = vec![weights, vec![batch.updates as f32; batch.columns[1].len()]];
        Ok(&mut self.0)
    }
}

struct Fixture {
    shard: Shard,
    schema: Arc<Schema>,
    worker: Worker,
}

fn fixture(memory: u64) -> Fixture {
    let parameter = Parameter::new("t", "o", Kind::Table { dim: 1, init: Init::Zeros }).unwrap();
    let slots = vec![Slot { name: "updates".into(), shape: SlotShape::Row, initial: 0.0 }];
    Fixture {
        shard: Shard::new(ShardId(0), &Budget::new(memory)),
        schema: Arc::new(Schema { parameter, slots, seed: 0 }),
        worker: Worker::new(Counting(vec![])),
    }
}

fn trainer(instance: u32) -> Trainer {
    Trainer { id: TrainerId { group: 0, instance }, incarnation: 1 }
}

fn part(index: u32, rows: &[(u64, f32)]) -> Part {
    let (keys, values) = rows.iter().copied().unzip();
    Part { shard: ShardId(0), index, keys, values }
}

impl Fixture {
    fn apply(&mut self, sequence: u64, settled: u64, part: &Part) -> Result<(), ApplyError> {
        let id = PushId { trainer: trainer(0), sequence };
        self.shard.apply(&self.schema, Stamp { id, settled, step: 0 }, part, &mut self.worker)
    }

    fn stage(&mut self, instance: u32, step: u64, rows: &[(u64, f32)]) {
        let id = PushId { trainer: trainer(instance), sequence: step };
        self.shard.stage(&self.schema, id, step, part(0, rows)).unwrap();
    }

    fn close(&mut self, step: u64, instances: &[u32]) {
        let trainers = instances.iter().map(|&instance| trainer(instance)).collect();
        let closing = Closing { step, trainers, pushed: [self.schema.parameter.id()].into() };
        self.shard.close(&closing, std::slice::from_ref(&self.schema), &mut self.worker).unwrap();
    }

    fn pull(&mut self, ids: &[u64]) -> Vec<f32> {
        self.shard.pull(&self.schema, ids).unwrap()
    }

    fn rows(&self) -> usize {
        self.shard.keys(self.schema.parameter.id())
    }

    fn updates(&self) -> u64 {
        self.shard.blocks[&self.schema.parameter.id()].updates
    }
}

#[test]
fn parts_that_are_repeated_and_reordered_count_once() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut it = fixture(u64::MAX);
        let mut unsent: Vec<(u64, u32)> = (0..20).flat_map(|push| [(push, 0), (push, 1)]).collect();
        let mut sent = Vec::new();
        while !unsent.is_empty() {
            let settled = unsent[0].0;
            let (sequence, index) = unsent.remove(random.usize(..unsent.len().min(8)));
            sent.push((sequence, settled, part(index, &[(u64::from(index), -1.0)])));
            for (sequence, settled, part) in
                [&sent[sent.len() - 1], &sent[random.usize(..sent.len())]]
            {
                it.apply(*sequence, *settled, part).unwrap();
            }
        }
        assert_eq!((it.pull(&[0, 1]), it.updates()), (vec![20.0, 20.0], 20), "seed {seed}");
    }
}

#[test]
fn the_record_of_pushes_is_bounded() {
    let refused = fixture(u64::MAX).apply(256, 0, &part(0, &[(1, 1.0)])).unwrap_err();
    assert!(refused.to_string().contains("256 pushes in flight"));
}

#[test]
fn trainers_are_summed_in_instance_order_whatever_the_arrival() {
    let mut it = fixture(u64::MAX);
    // In f32, (1e8 + 3) - 1e8 is 0, and (1e8 - 1e8) + 3 is 3.
    it.stage(2, 0, &[(5, -1e8)]);
    it.stage(0, 0, &[(5, 1e8), (6, 3.0)]);
    it.stage(1, 0, &[(5, 3.0)]);
    it.close(0, &[0, 1, 2]);
    assert_eq!(it.pull(&[5, 6]), [0.0, -1.0]);
}

#[test]
fn a_step_drops_what_is_not_its_own() {
    let mut it = fixture(u64::MAX);
    it.stage(0, 0, &[(1, 2.0)]);
    it.stage(1, 0, &[(2, 2.0)]);
    it.close(0, &[0]);
    it.stage(0, 0, &[(1, 2.0)]);
    it.close(1, &[0]);
    assert_eq!((it.pull(&[1, 2]), it.rows(), it.updates()), (vec![-2.0, 0.0], 1, 2));
}

#[test]
fn a_faulted_batch_stores_no_row() {
    let mut it = fixture(u64::MAX);
    let fault = it.apply(0, 0, &part(0, &[(1, 1.0), (2, 13.0)])).unwrap_err();
    assert_eq!(fault.to_string(), "optimizer `o`, on table `t` in step 0: unlucky");
    assert_eq!(it.rows(), 0);
}

#[test]
fn a_full_server_still_updates_the_rows_that_it_has() {
    let mut it = fixture(100);
    it.apply(0, 0, &part(0, &[(1, 1.0), (2, 1.0)])).unwrap();
    let refused = it.apply(1, 1, &part(0, &[(1, 1.0), (3, 1.0)])).unwrap_err();
    assert!(refused.to_string().contains("table `t` does not fit"));
    it.apply(2, 2, &part(0, &[(1, 1.0), (2, 1.0)])).unwrap();
    assert_eq!(it.pull(&[1, 2, 3]), [-2.0, -2.0, 0.0]);
}
