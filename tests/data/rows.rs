//! Managing rows: scans, edits, amendments, dropping, buffers, and saving from a trainer.

use std::collections::BTreeMap;
use std::fs;

use safetensors::{Dtype, SafeTensors};
use sateen_client::{Element, Error, Init, Job, Precision, Table};

use crate::data::checkpoints::{ADAM, entries};
use crate::data::increments::{INCREMENTS, save};
use crate::data::parameters::MODES;
use crate::data::tables::{FEW_SHARDS, count, options, zeros};
use crate::harness::{PATIENT, REPLICATED, SGD, Site, assert_contains};

/// The first value of each stored row. No id may come twice.
fn scanned(table: &Table) -> BTreeMap<u64, f32> {
    let mut all = BTreeMap::new();
    for rows in table.scan().unwrap().map(Result::unwrap) {
        let rows = rows.ids.into_iter().zip(rows.values.into_iter().step_by(table.dim()));
        rows.for_each(|(id, value)| assert_eq!(all.insert(id, value), None, "{id} came twice"));
    }
    all
}

#[track_caller]
fn assert_invalid<T>(outcome: Result<T, Error>, expected: &str) {
    match outcome {
        Err(Error::Invalid(message)) => assert_contains(message, expected),
        other => panic!("expected {expected:?}, got {:?}", other.err()),
    }
}

#[test]
fn edits_hold_after_the_step_and_outlive_their_server() {
    for mode in MODES {
        let site = Site::new();
        let job = site.start(2, 1, &[SGD, REPLICATED, PATIENT, FEW_SHARDS, mode]);
        let trainer = job.trainer(0);
        let (table, ids) = (zeros(&trainer, "t", 1, options()), Vec::from_iter(0..40));
        let bias = trainer.dense("bias", &[2], &[0.0; 2], "default").unwrap();
        count(&trainer, &table, &ids).unwrap();

        table.push(&ids, &[-1.0; 40]).unwrap();
        table.delete(&Vec::from_iter((2..40).chain([39, 1000]))).unwrap();
        table.assign(&[1, u64::MAX], &[7.0, 8.0]).unwrap();
        bias.assign(&[3.0, 4.0]).and(trainer.step()).unwrap();

        for victim in ["servers/0", "servers/1"] {
            assert_eq!(scanned(&table), [(0, 2.0), (1, 7.0), (u64::MAX, 8.0)].into());
            assert_eq!(table.contains(&[2, 1, 1000, 1]).unwrap(), [false, true, false, true]);
            assert_eq!((table.rows(), table.pull(&[2])), (Ok(3), Ok(vec![0.0])));
            assert_eq!(bias.pull().unwrap(), [3.0, 4.0]);
            job.kill(victim);
            job.recovered();
        }
        assert_eq!(scanned(&table).len(), 3);
    }
}

#[test]
fn a_wrong_edit_is_refused_and_the_trainer_goes_on() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let trainer = job.trainer(0);
    let table = zeros(&trainer, "t", 1, options().dtype(Precision::Float16).admit_after(3));
    assert_invalid(table.assign(&[1, 1], &[1.0, 2.0]), "id 1 has two rows");
    assert_invalid(table.assign(&[1], &[f32::NAN]), "NaN in the row for id 1");
    assert_invalid(table.assign(&[1], &[1e6]), "too large for float16");
    assert_invalid(table.assign(&[1], &[1.0, 2.0]), "expected 1 values");
    assert_invalid(trainer.drop("u"), "no parameter `u` to drop");
    let reader = Job::connect_at(&site.path("home"), "job", None).unwrap();
    assert_invalid(reader.tables().unwrap()[0].delete(&[1]), "only a trainer");

    // An assigned row needs no admission, and a deleted id is counted anew.
    (0..2).for_each(|_| count(&trainer, &table, &[2]).unwrap());
    table.assign(&[1], &[5.0]).and(table.delete(&[2])).and(trainer.step()).unwrap();
    count(&trainer, &table, &[1, 2]).unwrap();
    assert_eq!(scanned(&table), [(1, 6.0)].into());
}

#[test]
fn in_sync_mode_the_first_trainers_edit_wins_and_an_unfinished_steps_does_not_count() {
    let site = Site::new();
    let job = site.start(2, 3, &[SGD]);
    let trainer = job.trainer(2);
    zeros(&trainer, "t", 1, options()).assign(&[9], &[9.0]).and(trainer.close()).unwrap();
    let seen = job.train(|trainer| {
        let (table, own) = (zeros(trainer, "t", 1, options()), trainer.instance() as f32);
        table.assign(&[1, 2], &[own + 10.0; 2]).unwrap();
        match trainer.instance() {
            0 => table.delete(&[2]),
            1 => table.assign(&[3], &[1.0]),
            _ => table.delete(&[1, 3]),
        }
        .unwrap();
        assert_eq!(table.rows(), Ok(0));
        count(trainer, &table, &[1, 2, 3, 4]).unwrap();
        scanned(&table)
    });
    assert_eq!(seen, vec![BTreeMap::from([(1, 10.0), (3, 1.0), (4, 1.0)]); 3]);
}

/// Two trainers that edit, amend and drop as they train.
fn manage_until(trainer: &Job, last: u64) {
    let table = trainer.table("t", 3, "default", Init::Normal { std: 0.5 }).unwrap();
    for step in trainer.current_step().unwrap()..last {
        let mut random = fastrand::Rng::with_seed(step * 100 + u64::from(trainer.instance()));
        let ids = Vec::from_iter((0..20).map(|_| random.u64(..60)));
        if random.u8(..4) == 0 {
            let kept = Vec::from_iter(scanned(&table).into_keys().filter(|id| id % 3 > 0));
            let rows = table.pull(&kept).unwrap();
            trainer.amend(table.replacement(&kept, &rows).unwrap()).unwrap();
        }
        let rows = table.pull(&ids).unwrap();
        table.push(&ids, &Vec::from_iter(rows.iter().map(|it| it - random.f32()))).unwrap();
        table.assign(&[random.u64(..60)], &rows[..3]).and(table.delete(&ids[..2])).unwrap();
        trainer.step().unwrap();
    }
}

#[test]
fn edits_and_amendments_reach_increments_and_depend_on_no_layout_or_failover() {
    let digests = [1, 3].map(|servers| {
        let site = Site::new();
        let replicas = if servers > 1 { REPLICATED } else { "" };
        let job = site.start(servers, 2, &[ADAM, FEW_SHARDS, INCREMENTS, PATIENT, replicas]);
        let increments = [5, 10, 15].map(|last| {
            job.train(|trainer| manage_until(trainer, last));
            save(&site)
        });
        assert_eq!(increments, [0, 1, 2]);
        std::thread::scope(|scope| {
            scope.spawn(|| job.train(|trainer| manage_until(trainer, 300)));
            if servers > 1 {
                job.once("training to go on", |status| status["step"].as_u64() > Some(16));
                job.kill("servers/0");
                site.sateen("scale job servers=4").succeeds();
            }
        });
        job.complete();
        site.digest("checkpoints")
    });
    assert_eq!(digests[0], digests[1]);
}

#[test]
fn a_deleted_rows_values_are_in_no_later_whole_checkpoint_or_export() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, FEW_SHARDS]);
    let trainer = job.trainer(0);
    let (table, secret) = (zeros(&trainer, "t", 2, options()), [1234.5f32, 6789.5]);
    let holds_it = |name: &str| {
        let saved = trainer.save(Some(&site.path(name))).unwrap();
        site.sateen(&format!("checkpoint export {name} export")).succeeds();
        let holds =
            |file| fs::read(file).unwrap().windows(8).any(|it| it == bytemuck::bytes_of(&secret));
        [entries(&saved).into_iter().any(holds), holds(site.path("export"))]
    };
    table.assign(&[7], &secret).and(count(&trainer, &table, &[8])).unwrap();
    assert_eq!(holds_it("before"), [true; 2]);
    table.delete(&[7]).and(trainer.step()).unwrap();
    assert_eq!(holds_it("after"), [false; 2]);
}

#[test]
fn a_dropped_table_frees_its_name_and_its_memory_on_every_copy() {
    for mode in MODES {
        let site = Site::new();
        let job = site.start(2, 1, &[ADAM, FEW_SHARDS, INCREMENTS, REPLICATED, PATIENT, mode]);
        let trainer = job.trainer(0);
        let names =
            || Vec::from_iter(trainer.tables().unwrap().iter().map(|it| it.name().to_owned()));
        let (old, kept) =
            (zeros(&trainer, "t", 2, options().admit_after(2)), zeros(&trainer, "u", 1, options()));
        trainer.dense("bias", &[1], &[1.0], "default").unwrap();
        (0..2).for_each(|_| count(&trainer, &old, &Vec::from_iter(0..50)).unwrap());
        count(&trainer, &kept, &[1]).unwrap();
        assert_eq!((save(&site), names()), (0, vec!["t".to_owned(), "u".into()]));

        old.push(&[1], &[1.0; 2]).unwrap();
        ["t", "t", "bias"].into_iter().for_each(|name| trainer.drop(name).unwrap());
        assert_invalid(old.rows(), "it was dropped");
        trainer.step().unwrap();
        assert_eq!((save(&site), names()), (0, vec!["u".to_owned()]));
        let saved = site.json("checkpoint inspect checkpoints");
        assert_eq!(Vec::from_iter(saved["parameters"].as_object().unwrap().keys()), ["u"]);

        let new = zeros(&trainer, "t", 5, options());
        assert_invalid(old.push(&[1], &[1.0; 2]), "it was dropped");
        count(&trainer, &new, &Vec::from_iter(40..60)).unwrap();
        job.kill("servers/0");
        job.recovered();
        assert!(scanned(&new).into_keys().eq(40..60));
        assert_eq!(trainer.dense("bias", &[1], &[2.0], "default").unwrap().pull(), Ok(vec![2.0]));
        job.complete();

        let job = site.start_with("--resume checkpoints", 1, 1, &[ADAM, mode]);
        assert_eq!(zeros(&job.trainer(0), "t", 5, options()).rows(), Ok(20));
    }
}

#[test]
fn a_run_that_only_amends_saves_its_model() {
    let site = Site::new();
    for (flags, value) in [("", 1.0), ("--resume checkpoints", 2.0), ("--resume checkpoints", 3.0)]
    {
        let job = site.start_with(flags, 1, 1, &[SGD]);
        let trainer = job.trainer(0);
        let table = zeros(&trainer, "t", 1, options());
        assert_eq!(table.pull(&[1]).unwrap(), [value - 1.0]);
        trainer.amend(vec![table.assignment(&[1], &[value]).unwrap()]).unwrap();
        assert_eq!((trainer.current_step(), table.pull(&[1])), (Ok(0), Ok(vec![value])));
        job.complete();
    }
}

#[test]
fn a_scan_meets_each_row_once_through_growth_a_scaling_and_a_failover() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, REPLICATED, PATIENT, "servers.shards = 4"]);
    let trainer = job.trainer(0);
    let (table, ids) = (zeros(&trainer, "t", 30, options()), Vec::from_iter(0..100_000));
    table.warm_start(&ids, &Vec::from_iter(ids.iter().flat_map(|&id| [id as f32; 30]))).unwrap();
    let mut met = Vec::new();
    for (rows, batch) in table.scan().unwrap().map(Result::unwrap).zip(1..) {
        let old = rows.ids.iter().zip(rows.values.chunks(30)).filter(|(id, _)| **id < 100_000);
        met.extend(old.inspect(|(id, row)| assert_eq!(*row, [**id as f32; 30])).map(|it| *it.0));
        count(&trainer, &table, &Vec::from_iter(batch * 100_000..batch * 100_000 + 3000)).unwrap();
        match batch {
            2 => _ = site.sateen("scale job servers=4").succeeds(),
            5 => job.kill("servers/1"),
            _ => {}
        }
    }
    met.sort_unstable();
    assert!(met == ids && trainer.current_step().unwrap() > 5);
}

#[test]
fn buffers_and_a_trainers_state_keep_every_bit_through_a_resume() {
    for mode in MODES {
        let (site, state) =
            (Site::new(), Vec::from_iter((0..300_000).map(|it: u32| (it % 251) as u8)));
        let (counts, flags) = ([-1i64, i64::MAX, 0x7fa0_0001], [1u8, 0, 1, 1, 1, 0, 0, 0]);
        let open = |trainer: &Job| {
            let counts = trainer.buffer("counts", &[3], Element::Int64, &[0.0; 6]).unwrap();
            (counts, trainer.buffer("flags", &[5], Element::Bool, &[0.0; 2]).unwrap())
        };
        let job = site.start(2, 1, &[ADAM, mode]);
        let trainer = job.trainer(0);
        let (buffers, mut own) = (open(&trainer), trainer.trainer_state(0).unwrap());
        assert_eq!(own.read(), Ok(None));
        for (ended, bytes) in [(1, &b"longer than the last"[..]), (2, b"short"), (3, &state)] {
            trainer.edit_first(&mut [own.assignment(ended, bytes).unwrap()].into()).unwrap();
            buffers.0.assign(bytemuck::cast_slice(&counts)).unwrap();
            buffers.1.assign(&bytemuck::pod_collect_to_vec(&flags)).and(trainer.step()).unwrap();
            assert_eq!(own.read(), Ok(Some((ended, bytes.to_vec()))));
        }
        assert!(trainer.tables().unwrap().is_empty());
        job.complete();

        site.sateen("checkpoint export checkpoints export").succeeds();
        let bytes = fs::read(site.path("export")).unwrap();
        let export = SafeTensors::deserialize(&bytes).unwrap();
        let tensor = |name| export.tensor(name).map(|it| (it.dtype(), it.data())).unwrap();
        assert_eq!(tensor("counts"), (Dtype::I64, bytemuck::cast_slice(&counts)));
        assert_eq!((tensor("flags"), export.len()), ((Dtype::BOOL, &flags[..5]), 2));

        let job = site.start_with("--resume checkpoints", 3, 1, &[ADAM, mode]);
        let trainer = job.trainer(0);
        let pulled = open(&trainer).0.pull().unwrap();
        assert_eq!(bytemuck::pod_collect_to_vec::<_, i64>(&pulled), counts);
        assert_eq!(trainer.trainer_state(0).unwrap().read(), Ok(Some((3, state))));
        assert_eq!(trainer.trainer_state(1).unwrap().read(), Ok(None));
    }
}

#[test]
fn a_trainer_and_a_reader_from_outside_can_save() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let trainer = job.trainer(0);
    count(&trainer, &zeros(&trainer, "t", 1, options()), &[1]).unwrap();
    let reader = Job::connect_at(&site.path("home"), "job", None).unwrap();
    for connection in [&trainer, &reader] {
        for folder in [None, Some(site.path("elsewhere"))] {
            let saved = connection.save(folder.as_deref()).unwrap();
            assert_eq!(saved.parent().unwrap(), folder.unwrap_or(site.path("checkpoints")));
            assert_eq!(site.json(&format!("checkpoint inspect {}", saved.display()))["step"], 1);
        }
    }
    assert_contains(trainer.save(Some(&site.path("job.toml"))).unwrap_err(), "job.toml");
    trainer.step().unwrap();
}
