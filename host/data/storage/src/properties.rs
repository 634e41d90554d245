//! A shard's changes and its copy for a learner, on seeded input.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sateen_cases::{Case, check};
use sateen_checkpoint::RowBatch;
use sateen_model::{
    Action, Amend, Amendment, Batch, Closing, Edit, Init, Kind, Layout, Moment, Optimizer,
    Parameter, ParameterId, Part, Precision, Purpose, PushId, ShardId, Sharding, Slot, SlotShape,
    Stamp, Storage, Trainer, VersionId,
};

use crate::replica::State;
use crate::schema::Schemas;
use crate::{Budget, ByShard, LoadedVersions, Push, Room, Schema, Shard, Worker};

/// Adds gradients to the weights and to each slot.
struct Adding(Vec<Vec<f32>>);

impl Optimizer for Adding {
    fn update(&mut self, batch: &Batch<'_>) -> Result<sateen_model::Updated<'_>, String> {
        let add =
            |column: &Vec<f32>| column.iter().zip(batch.gradients).map(|(a, b)| a + b).collect();
        self.0 = batch.columns.iter().map(add).collect();
        Ok(sateen_model::Updated { columns: &mut self.0, left_out: 0 })
    }
}

/// The only shard of a job, and what its server knows.
pub(crate) fn empty() -> (Shard, Schemas) {
    let slot = |(name, shape): (&str, _)| Slot { name: name.into(), shape, initial: 0.5 };
    let slots = [("m", SlotShape::Element), ("n", SlotShape::Row)].map(slot).into();
    let schemas = Schemas::default();
    schemas
        .loaded_versions
        .write()
        .insert("o".into(), LoadedVersions::new(Layout::new(VersionId(0), slots, None)));
    (Shard::new(ShardId(0), Sharding::new(1).unwrap(), &Budget::new(1 << 30)), schemas)
}

/// By parameter and key: its columns, and its last use.
pub(crate) type Rows = BTreeMap<(ParameterId, u64), (Vec<Vec<f32>>, Vec<u64>)>;

pub(crate) fn rows(shard: &Shard) -> Rows {
    let mut rows = Rows::new();
    for (&id, block) in shard.blocks.ids().iter().zip(shard.blocks.values()) {
        for entry in (0..).map_while(|stage| block.walk(stage)).flatten() {
            let RowBatch { columns, steps, .. } =
                block.read(&[entry], &Vec::from_iter(0..=block.slots.len()));
            rows.insert((id, entry.0), (columns, steps));
        }
    }
    assert_eq!(rows.len(), shard.blocks.values().map(|block| block.keys()).sum::<usize>());
    rows
}

/// Pushes to and edits a dense tensor, and tables that are stored in any way.
pub(crate) struct Training {
    schemas: Vec<Arc<Schema>>,
    worker: Worker,
    is_sync: bool,
    step: u64,
}

impl Training {
    pub(crate) fn begin(case: &mut Case, shard: &mut Shard, known: &Schemas) -> Self {
        let table = |name| {
            let storage = Storage {
                dtype: case.pick(&[Precision::Float32, Precision::Float16, Precision::Bfloat16]),
                admit_after: case.u32(1..3),
                evict_after: case.maybe(|it| it.u64(1..4)),
                max_rows: case.maybe(|it| it.u64(1..9)),
                ..Storage::default()
            };
            let kind = Kind::Table { dim: case.u32(1..4), init: Init::Uniform { bound: 1.0 } };
            Parameter::new(name, "o", kind).unwrap().stored_as(storage).unwrap()
        };
        let [a, b] = ["a", "b"].map(table);
        let dense =
            Parameter::new("c", "o", Kind::Dense { shape: vec![2, case.u64(1..4)] }).unwrap();
        let schemas = Vec::from_iter([a, b, dense].iter().map(|it| known.declare(it).unwrap()));
        schemas.iter().for_each(|schema| _ = shard.declare(schema));
        shard.initialize(&schemas[2], lent(&part(case, &schemas[2].parameter))).unwrap();
        let mut worker = Worker::default();
        worker.add(VersionId(0), Box::new(Adding(Vec::new())));
        Self { schemas, worker, is_sync: case.bool(), step: 0 }
    }

    pub(crate) fn step(&mut self, case: &mut Case, shard: &mut Shard) {
        let (trainer, step) = (Trainer::default(), self.step);
        let pushes = step * 6..step * 6 + 6;
        for (schema, sequence) in self.schemas.iter().cycle().zip(pushes.clone()) {
            let stamp = Stamp { id: PushId { trainer, sequence }, settled: sequence, step };
            let mut part = part(case, &schema.parameter);
            let edit = case.maybe(|case| edit(case, &schema.parameter, &mut part));
            let (purpose, parts) =
                (edit.map_or_else(Purpose::default, Purpose::Edit), [lent(&part)]);
            let push = Push::new(schema.clone(), (stamp, &purpose), &parts, Room::default());
            if self.is_sync {
                stage(shard, push)
            } else {
                shard.apply(&push, &mut self.worker).unwrap()
            }
        }
        if self.is_sync {
            let shares = vec![Amend { trainer, turn: 1, pushes, dropped: None }];
            shard.amend(&Amendment { number: step + 1, shares }, &Schemas::default());
            let pushed = self.schemas.iter().map(|it| it.parameter.id()).collect();
            let closing = Closing { step, trainers: vec![trainer], pushed, ..Closing::default() };
            Shard::close_all(&mut [shard], &closing, &mut self.worker).unwrap();
        }
        self.step += 1;
    }
}

/// The keys and the values of a part.
type Owned = (Vec<u64>, Vec<f32>);

fn lent((keys, values): &Owned) -> Part<'_> {
    Part { keys, values, ..Part::default() }
}

pub(crate) fn stage(shard: &mut Shard, push: Push<'_>) {
    let pushes = &[push];
    ByShard::of(pushes).all().0.iter().for_each(|place| shard.stage(pushes, place).unwrap());
}

fn part(case: &mut Case, parameter: &Parameter) -> Owned {
    let ids = BTreeSet::from_iter(case.list(1..8, |it| it.u64(..16)));
    let keys = if parameter.is_table() { Vec::from_iter(ids) } else { vec![0] };
    let values = (0..parameter.values_of(&keys)).map(|_| case.f32()).collect();
    (keys, values)
}

fn edit(case: &mut Case, parameter: &Parameter, part: &mut Owned) -> Edit {
    let action = match case.u8(..4) {
        0 if parameter.is_table() => {
            part.1.clear();
            Action::Delete
        }
        1 => Action::SetSlot(case.pick(&["m", "n"]).into()),
        _ => Action::Assign,
    };
    let moment = case.pick(&[Moment::Amendment, Moment::BeforeGradients, Moment::AfterGradients]);
    Edit { action, moment }
}

fn copy(shard: &mut Shard) -> Vec<u8> {
    shard.changes_out().is_kept = true;
    shard.begin_copy();
    while shard.copy_more() {}
    shard.changes_out().take()
}

#[test]
fn changes_and_copies_give_the_same_rows_and_damaged_ones_a_shard_that_can_be_copied() {
    check(300, |case| {
        let (mut owner, schemas) = empty();
        owner.changes_out().is_kept = true;
        let mut training = Training::begin(case, &mut owner, &schemas);
        (0..case.u8(..5)).for_each(|_| training.step(case, &mut owner));
        for entry in [owner.changes_out().take(), copy(&mut owner)] {
            let (mut backup, schemas) = empty();
            backup.replay(&entry, &schemas).unwrap();
            assert_eq!(rows(&backup), rows(&owner));
            for _ in 0..10 {
                let ((mut backup, known), (mut learner, schemas)) = (empty(), empty());
                if backup.replay(&case.damage(&entry), &known).is_ok() {
                    learner.replay(&copy(&mut backup), &schemas).unwrap();
                    assert!(rows(&learner).keys().eq(rows(&backup).keys()));
                }
            }
        }
    });
}
