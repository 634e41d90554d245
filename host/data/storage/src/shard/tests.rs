use sateen_model::{
    Batch, Init, Kind, Layout, Parameter, Slot, SlotShape, Trainer, TrainerId, VersionId,
};

use super::*;
use crate::LoadedVersions;

/// Subtracts the gradient, and leaves the update count in the slot. Fails on the given gradient.
struct Counting(Vec<Vec<f32>>, f32);

impl sateen_model::Optimizer for Counting {
    fn update(&mut self, batch: &Batch<'_>) -> Result<sateen_model::Updated<'_>, String> {
        if batch.gradients.contains(&self.1) {
            return Err("unlucky".into());
        }
        let weights = batch.columns[0].iter().zip(batch.gradients).map(|(w, g)| w - g).collect();
        self.0 = vec![weights, vec![batch.updates as f32; batch.columns[1].len()]];
        Ok(sateen_model::Updated { columns: &mut self.0, left_out: 0 })
    }
}

struct Fixture {
    shard: Shard,
    schema: Arc<Schema>,
    worker: Worker,
}

fn fixture(memory: u64) -> Fixture {
    let parameter = Parameter::new("t", "o", Kind::Table { dim: 1, init: Init::Zeros }).unwrap();
    let (versions_of, mut worker) =
        (LoadedVersions::new(Layout::new(VersionId(0), slot("updates"), None)), Worker::default());
    worker.add(VersionId(0), Box::new(Counting(vec![], 13.0)));
    let schema = Arc::new(Schema { parameter, versions_of, seed: 0 });
    let mut shard = Shard::new(ShardId(0), Sharding::new(1).unwrap(), &Budget::new(memory));
    shard.declare(&schema);
    Fixture { shard, schema, worker }
}

fn slot(name: &str) -> Vec<Slot> {
    vec![Slot { name: name.into(), shape: SlotShape::Row, initial: 0.0 }]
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
        self.shard.apply(&self.schema, Stamp { id, settled, step: 0 }, None, part, &mut self.worker)
    }

    fn stage(&mut self, instance: u32, step: u64, rows: &[(u64, f32)]) {
        let id = PushId { trainer: trainer(instance), sequence: step };
        self.shard
            .stage(
                &self.schema,
                Stamp { id, settled: 0, step },
                None,
                part(0, rows),
                &Room::default(),
            )
            .unwrap();
    }

    fn close(&mut self, step: u64, instances: &[u32]) {
        let trainers = instances.iter().map(|&instance| trainer(instance)).collect();
        let pushed = [self.schema.parameter.id()].into();
        self.shard
            .close(&Closing { step, trainers, pushed, ..Closing::default() }, &mut self.worker)
            .unwrap();
    }

    fn pull(&mut self, ids: &[u64]) -> Vec<f32> {
        let mut values = vec![0.0; ids.len()];
        self.shard.pull(&self.schema, ids, &mut values).unwrap();
        values
    }

    /// Runs a version that fails on a gradient of 7, with all of `behind` to take over.
    fn swap(&mut self, version: u64, slot_name: &str, behind: &[u64]) -> Result<(), Refusal> {
        let stack = Vec::from_iter(behind.iter().chain([&version]).map(|&it| VersionId(it)));
        let versions_of = &self.schema.versions_of;
        let layout = versions_of.add(Layout::new(
            VersionId(version),
            slot(slot_name),
            Some(&versions_of.top()),
        ));
        self.worker.add(layout.version, Box::new(Counting(vec![], 7.0)));
        let shard = parking_lot::Mutex::new(std::mem::replace(&mut self.shard, fixture(0).shard));
        let added = Shard::add_slots(|| shard.lock(), &self.schema, &layout);
        self.shard = shard.into_inner();
        added.and_then(|()| versions_of.switch(version, &stack))
    }

    /// Of all rows, for the version that runs.
    fn slots(&mut self) -> Vec<f32> {
        let block = block(&mut self.shard.blocks, &self.schema).unwrap();
        let (layout, _) = self.schema.versions_of.running();
        block.arrange(&layout.ids, &layout.slots);
        let mut slots = vec![0.0; block.keys()];
        block.table().unwrap().columns[1]
            .gather(&Vec::from_iter(0..slots.len() as u32), &mut slots);
        slots
    }

    fn rows(&self) -> usize {
        self.shard.blocks[&self.schema.parameter.id()].keys()
    }

    fn updates(&self) -> u64 {
        self.shard.blocks[&self.schema.parameter.id()].counts.updates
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
fn after_a_fault_the_last_version_applies_exactly_the_rest_with_its_own_slots() {
    let mut it = fixture(u64::MAX);
    it.apply(0, 0, &part(0, &[(0, 1.0)])).unwrap();
    it.swap(1, "other", &[0]).unwrap();
    let mut rows = Vec::from_iter((0..20_000).map(|id| (id, 1.0)));
    rows[10_000].1 = 7.0;
    it.apply(1, 1, &part(0, &rows)).unwrap();
    assert!(it.worker.has_fallen_back() && it.schema.versions_of.faults().len() == 1);

    rows[0].1 = 2.0;
    let (ids, expected): (Vec<_>, Vec<_>) = rows.iter().map(|&(id, sum)| (id, -sum)).unzip();
    assert_eq!(it.pull(&ids), expected);
    let slots = it.slots();
    assert_eq!([slots[0], slots[8191], slots[8192], slots[19_999]], [1.0, 0.0, 2.0, 2.0]);
}

#[test]
fn an_update_count_goes_on_with_carried_slots_and_begins_with_fresh_ones() {
    let mut it = fixture(u64::MAX);
    for (step, (name, count)) in
        (0..).zip([("updates", 1), ("updates", 2), ("new", 1), ("new", 2), ("updates", 1)])
    {
        it.swap(step + 1, name, &[0]).unwrap();
        it.stage(0, step, &[(1, 1.0)]);
        it.close(step, &[0]);
        assert_eq!(it.slots(), [count as f32]);
    }
}

#[test]
fn a_count_begins_with_the_step_even_for_a_version_that_only_takes_over_later() {
    let mut it = fixture(u64::MAX);
    it.swap(1, "a", &[0]).unwrap();
    it.worker.add(VersionId(1), Box::new(Counting(vec![], 13.0)));
    it.swap(2, "b", &[0, 1]).unwrap();
    for (step, gradient) in [(0, 1.0), (1, 7.0)] {
        it.stage(0, step, &[(1, gradient)]);
        it.close(step, &[0]);
    }
    assert_eq!(it.slots(), [2.0]);
}

#[test]
fn slots_must_fit_and_give_their_memory_back() {
    // These rows take 32 KiB in each column, and 128 KiB in the index.
    let mut it = fixture(256 << 10);
    it.apply(0, 0, &part(0, &Vec::from_iter((0..6000).map(|id| (id, 1.0))))).unwrap();
    it.swap(1, "a", &[0]).unwrap();
    assert!(it.swap(2, "b", &[0, 1]).unwrap_err().to_string().contains("does not fit"));
    it.schema.versions_of.pass(VersionId(1));
    drop(it.shard.retain_slots(&it.schema, &it.schema.versions_of.retain(&[])));
    it.swap(3, "b", &[1]).unwrap();
}
