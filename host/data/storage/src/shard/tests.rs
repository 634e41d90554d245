use sateen_model::{
    Batch, Closing, Init, Kind, Layout, Parameter, Purpose, PushId, Slot, SlotShape, Stamp,
    Trainer, TrainerId, VersionId,
};

use super::*;
use crate::properties::stage;
use crate::{ApplyError, ByShard, LoadedVersions, Push, Room, Worker};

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

/// A part's index, its keys and its values.
type Owned = (u32, Vec<u64>, Vec<f32>);

fn part(index: u32, rows: &[(u64, f32)]) -> Owned {
    let (keys, values) = rows.iter().copied().unzip();
    (index, keys, values)
}

impl Fixture {
    fn with_push<T>(
        &mut self,
        stamp: Stamp,
        (index, keys, values): &Owned,
        work: impl FnOnce(&mut Self, Push<'_>) -> T,
    ) -> T {
        let (parts, purpose) =
            ([Part { shard: ShardId(0), index: *index, keys, values }], Purpose::default());
        work(self, Push::new(self.schema.clone(), (stamp, &purpose), &parts, Room::default()))
    }

    fn apply(&mut self, sequence: u64, settled: u64, part: &Owned) -> Result<(), ApplyError> {
        let stamp = Stamp { id: PushId { trainer: trainer(0), sequence }, settled, step: 0 };
        self.with_push(stamp, part, |it, push| it.shard.apply(&push, &mut it.worker))
    }

    fn stage(&mut self, instance: u32, step: u64, rows: &[(u64, f32)]) {
        let stamp =
            Stamp { id: PushId { trainer: trainer(instance), sequence: step }, settled: 0, step };
        self.with_push(stamp, &part(0, rows), |it, push| stage(&mut it.shard, push));
    }

    fn close(&mut self, step: u64, instances: &[u32]) {
        let trainers = instances.iter().map(|&instance| trainer(instance)).collect();
        let pushed = [self.schema.parameter.id()].into();
        let closing = Closing { step, trainers, pushed, ..Closing::default() };
        Shard::close_all(&mut [&mut self.shard], &closing, &mut self.worker).unwrap();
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
        let block = self.shard.blocks.of(&self.schema).unwrap();
        let (layout, _) = self.schema.versions_of.running();
        block.arrange(&layout.ids, &layout.slots);
        let mut slots = vec![0.0; block.keys()];
        block.table().unwrap().columns[1]
            .gather(&Vec::from_iter(0..slots.len() as u32), &mut slots);
        slots
    }

    fn rows(&self) -> usize {
        self.shard.blocks[0].keys()
    }

    fn updates(&self) -> u64 {
        self.shard.blocks[0].counts.updates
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
fn tables_share_a_call_across_shards_only_where_their_counts_agree() {
    /// Notes the rows and the update count of each call.
    struct Noting(Counting, Arc<parking_lot::Mutex<Vec<(usize, u64)>>>);
    impl sateen_model::Optimizer for Noting {
        fn update(&mut self, batch: &Batch<'_>) -> Result<sateen_model::Updated<'_>, String> {
            self.1.lock().push((batch.gradients.len(), batch.updates));
            self.0.update(batch)
        }
    }
    let (mut one, mut other, calls) = (fixture(u64::MAX), fixture(u64::MAX).shard, Arc::default());
    other.id = ShardId(1);
    one.worker.add(VersionId(0), Box::new(Noting(Counting(vec![], 13.0), Arc::clone(&calls))));
    let schemas = ["a", "b", "c"].map(|name| {
        let parameter = one.schema.parameter.renamed(name).unwrap();
        Arc::new(Schema { parameter, ..Schema::clone(&one.schema) })
    });
    other.blocks = Blocks::default();
    schemas.iter().for_each(|schema| _ = [one.shard.declare(schema), other.declare(schema)]);
    let part = |shard| Part { shard: ShardId(shard), index: 0, keys: &[4, 5], values: &[1.0, 2.0] };
    let (parts, purpose, mut sequences) = ([part(0), part(1)], Purpose::default(), 0..);
    let mut apply = |schemas: &[Arc<Schema>]| {
        let pushes =
            Vec::from_iter(schemas.iter().zip(&mut sequences).map(|(schema, sequence)| {
                let stamp =
                    Stamp { id: PushId { trainer: trainer(0), sequence }, settled: 0, step: 0 };
                Push::new(schema.clone(), (stamp, &purpose), &parts, Room::default())
            }));
        let (shards, all) = (&mut [&mut one.shard, &mut other], ByShard::of(&pushes));
        Shard::apply_all(shards, &pushes, &all.all(), &mut one.worker)
            .map(|()| std::mem::take(&mut *calls.lock()))
    };
    assert_eq!(apply(&schemas[1..2]), Ok(vec![(4, 1)]));
    assert_eq!(apply(&schemas), Ok(vec![(8, 1), (4, 2)]));
    for (schema, sum) in schemas.iter().zip([1.0, 2.0, 1.0]) {
        let mut weights = [0.0; 2];
        other.pull(schema, &[4, 5], &mut weights).unwrap();
        assert_eq!(weights, [-sum, -2.0 * sum]);
    }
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
