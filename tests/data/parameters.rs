//! What trainers can rely on from the servers.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use sateen_client::{Error, Init, Job, Table};
use serde_json::json;

use crate::harness::{Running, SGD, Site, assert_contains, assert_near, until};

pub(crate) const ASYNC: &str = r#"training.mode = "async""#;
pub(crate) const MODES: [&str; 2] = [r#"training.mode = "sync""#, ASYNC];

/// A table of single values that start at zero.
pub(crate) fn scalars(job: &Job) -> Table {
    job.table("scalars", 1, "default", Init::Zeros).unwrap()
}

/// The table as a reader has it, after a trainer has created it and gone.
pub(crate) fn watched_scalars(job: &Running<'_>) -> Table {
    scalars(&job.trainer(0));
    scalars(&job.reader())
}

#[test]
fn a_sync_step_applies_the_mean_gradient_once() {
    let site = Site::new();
    let job = site.start(2, 2, &[SGD]);
    let seen = job.train(|trainer| {
        let (table, own) = (scalars(trainer), u64::from(trainer.instance()));
        table.push(&[7, own], &[[2.0, 6.0][own as usize], 1.0]).unwrap();
        let mut seen = table.pull(&[7]).unwrap();
        for _ in 0..2 {
            trainer.step().unwrap();
            seen.extend(table.pull(&[7, 0, 1]).unwrap());
        }
        seen
    });
    assert_eq!(seen, [[0.0, -4.0, -0.5, -0.5, -4.0, -0.5, -0.5]; 2]);
    assert_eq!(job.status()["step"], 2);
}

#[test]
fn a_trainer_that_finishes_early_leaves_the_barrier_and_the_divisor() {
    for says_so in [true, false] {
        let site = Site::new();
        let job = site.start(2, 2, &[SGD]);
        let seen = job.train(|trainer| {
            let table = scalars(trainer);
            let (batches, gradient) = [(5, 2.0), (3, 10.0)][trainer.instance() as usize];
            let step = |_| {
                table.push(&[1], &[gradient]).unwrap();
                trainer.step().unwrap();
                table.pull(&[1]).unwrap()[0]
            };
            let seen: Vec<f32> = (0..batches).map(step).collect();
            match says_so {
                true => trainer.finish().unwrap(),
                false => job.exit(trainer.instance(), 0),
            }
            seen
        });
        assert_eq!(seen, [vec![-6.0, -12.0, -18.0, -20.0, -22.0], vec![-6.0, -12.0, -18.0]]);
        job.complete();
    }
}

#[test]
fn duplicate_ids_make_one_update_with_the_summed_gradient() {
    for mode in MODES {
        let site = Site::new();
        let adagrad = r#"optimizers.default = { plugin = "adagrad", params = { lr = 0.1 } }"#;
        let job = site.start(2, 1, &[mode, adagrad]);
        let trainer = job.trainer(0);
        let table = scalars(&trainer);
        table.push(&[7, 7, 9], &[1.0, 2.0, 4.0]).unwrap();
        trainer.step().unwrap();
        assert_near(&table.pull(&[7, 9, 7]).unwrap(), &[-0.1; 3]);
        // The accumulator holds 3², so a gradient of 4 moves the row by 0.1 × 4/5.
        table.push(&[7], &[4.0]).unwrap();
        trainer.step().unwrap();
        assert_near(&table.pull(&[7]).unwrap(), &[-0.18]);
    }
}

#[test]
fn an_empty_push_changes_nothing_and_its_step_closes() {
    for mode in MODES {
        let site = Site::new();
        let job = site.start(2, 2, &[mode, r#"optimizers.default.plugin = "adam""#]);
        job.train(|trainer| {
            let table = scalars(trainer);
            assert_eq!(table.pull(&[]).unwrap(), [0.0; 0]);
            table.push(&[], &[]).unwrap();
            trainer.step().unwrap();
        });
        job.complete();
        let saved = site.json("checkpoint inspect checkpoints");
        let table = &saved["parameters"]["scalars"];
        assert_eq!(json!([saved["step"], table["shape"], table["updates"]]), json!([1, [0, 1], 0]));
    }
}

#[test]
fn four_servers_can_share_one_value() {
    let site = Site::new();
    let job = site.start(4, 1, &[SGD]);
    let trainer = job.trainer(0);
    let bias = trainer.dense("bias", &[1], &[5.0], "default").unwrap();
    bias.push(&[2.0]).unwrap();
    trainer.step().unwrap();
    assert_eq!(bias.pull().unwrap(), [3.0]);
    job.complete();
}

#[test]
fn async_pushes_to_one_row_all_count() {
    let site = Site::new();
    let job = site.start(2, 4, &[SGD, ASYNC]);
    job.train(|trainer| {
        let table = scalars(trainer);
        (0..1000).for_each(|_| table.push(&[1], &[-1.0]).unwrap());
        trainer.step().unwrap();
    });
    assert_eq!(scalars(&job.reader()).pull(&[1]).unwrap(), [4000.0]);
}

#[test]
fn an_async_push_waits_for_no_step_and_no_other_trainer() {
    let site = Site::new();
    let job = site.start(2, 2, &[SGD, ASYNC]);
    let table = scalars(&job.trainer(0));
    table.push(&[1], &[3.0]).unwrap();
    assert_eq!(table.pull(&[1]).unwrap(), [-3.0]);
}

#[test]
fn a_bounded_trainer_runs_ahead_by_the_staleness_and_no_more() {
    let site = Site::new();
    let job = site.start(2, 2, &[SGD, r#"training.mode = "bounded""#, "training.staleness = 2"]);
    let slow_steps = AtomicU64::new(0);
    job.train(|trainer| {
        let table = scalars(trainer);
        for step in 1..=20 {
            if trainer.instance() == 0 {
                table.push(&[0], &[-1.0]).unwrap();
                trainer.step().unwrap();
                assert!(step <= slow_steps.load(SeqCst) + 2);
            } else {
                let furthest = (step + 2).min(20) as f32;
                until("the fast trainer", || table.pull(&[0]).unwrap() == [furthest]);
                slow_steps.store(step, SeqCst);
                trainer.step().unwrap();
            }
        }
    });
}

#[test]
fn a_bad_gradient_is_refused_whole_and_the_job_goes_on() {
    for mode in MODES {
        let site = Site::new();
        let job = site.start(2, 1, &[SGD, mode]);
        let trainer = job.trainer(0);
        let table = trainer.table("users", 2, "default", Init::Zeros).unwrap();
        let bias = trainer.dense("bias", &[2], &[0.0; 2], "default").unwrap();
        let refused = [
            (
                table.push(&[1, 2], &[1.0, 1.0, 1.0, f32::NAN]),
                "`users`: NaN in the gradient for id 2",
            ),
            (table.push(&[1], &[f32::NEG_INFINITY, 1.0]), "`users`: -inf in the gradient"),
            (table.push(&[1, 1], &[f32::MAX; 4]), "`users`: inf in the gradient"),
            (table.push(&[1, 2], &[1.0; 3]), "`users`: expected 4 values (2 ids of dim 2), got 3"),
            (bias.push(&[1.0, f32::NAN]), "`bias`: NaN in the gradient"),
            (bias.push(&[1.0]), "`bias`: expected 2 values, got 1"),
        ];
        for (outcome, message) in refused {
            assert!(matches!(outcome, Err(Error::Invalid(_))));
            assert_contains(outcome.unwrap_err(), message);
        }
        table.push(&[3], &[1.0, 2.0]).unwrap();
        trainer.step().unwrap();
        assert_eq!(table.pull(&[1, 2, 3]).unwrap(), [0.0, 0.0, 0.0, 0.0, -1.0, -2.0]);
        assert_eq!((table.rows().unwrap(), bias.pull().unwrap()), (1, vec![0.0; 2]));
        job.complete();
    }
}

#[test]
fn each_parameter_has_its_own_optimizer() {
    let site = Site::new();
    let other = r#"optimizers.other = { plugin = "adam", params = { lr = 0.25 } }"#;
    let job = site.start(2, 1, &[SGD, other]);
    let trainer = job.trainer(0);
    let tables =
        ["default", "other"].map(|name| trainer.table(name, 1, name, Init::Zeros).unwrap());
    tables.iter().for_each(|table| table.push(&[1], &[8.0]).unwrap());
    trainer.step().unwrap();
    assert_near(&tables.map(|table| table.pull(&[1]).unwrap()[0]), &[-8.0, -0.25]);

    let refusal = |name, dim, optimizer| trainer.table(name, dim, optimizer, Init::Zeros).err();
    assert_contains(refusal("new", 1, "othr").unwrap(), "did you mean `other`?");
    assert_contains(refusal("other", 2, "other").unwrap(), "`other` is already a table of dim 1");
}

#[test]
fn a_large_tensor_starts_from_the_first_trainers_values_and_keeps_its_order() {
    const LEN: usize = 1_000_003;
    let ramp = |scale: f32| (0..LEN).map(|place| place as f32 * scale).collect::<Vec<_>>();
    let site = Site::new();
    let job = site.start(3, 2, &[SGD]);
    job.train(|trainer| {
        let own = trainer.instance() as f32;
        let tensor = trainer.dense("w", &[LEN], &ramp(1.0 + own), "default").unwrap();
        assert!(tensor.pull().unwrap() == ramp(1.0));
        tensor.push(&ramp(2.0 + 2.0 * own)).unwrap();
        trainer.step().unwrap();
        assert!(tensor.pull().unwrap() == ramp(-2.0));
    });
}

#[test]
fn a_row_has_its_initial_values_everywhere_and_is_stored_at_its_first_push() {
    let ids = [0, u64::MAX, 1 << 63, 0];
    let first_rows = |servers, seed| {
        let site = Site::new();
        let job = site.start(servers, 1, &[SGD, seed]);
        let trainer = job.trainer(0);
        let table = trainer.table("users", 3, "default", Init::Normal { std: 1.0 }).unwrap();
        let rows = table.pull(&ids).unwrap();
        assert!(rows[..3] == rows[9..] && rows[..3] != rows[3..6]);
        assert_eq!(table.rows().unwrap(), 0);
        table.push(&[u64::MAX], &[0.0; 3]).unwrap();
        trainer.step().unwrap();
        assert_eq!((table.rows().unwrap(), &table.pull(&ids).unwrap()), (1, &rows));
        rows
    };
    let rows = first_rows(1, "training.seed = 1");
    assert_eq!(rows, first_rows(3, "training.seed = 1"));
    assert_ne!(rows, first_rows(1, "training.seed = 2"));
}

#[test]
fn a_table_grows_and_no_two_ids_share_a_row() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD]);
    let trainer = job.trainer(0);
    let table = trainer.table("wide", 20, "default", Init::Zeros).unwrap();
    let ids: Vec<u64> = (0..200_000).map(|number| number << 40).collect();
    let values = |sign: f32| (0..20 * ids.len()).map(|at| sign * at as f32).collect::<Vec<_>>();
    table.push(&ids, &values(-1.0)).unwrap();
    trainer.step().unwrap();
    assert_eq!(table.rows().unwrap(), 200_000);
    assert!(table.pull(&ids).unwrap() == values(1.0));
}

#[test]
fn a_push_beyond_the_servers_memory_fails_its_step_and_nothing_else() {
    let site = Site::new();
    let job =
        site.start(1, 1, &[SGD, "servers.memory = '1GiB'", "servers.reserved_memory = '1023MiB'"]);
    let trainer = job.trainer(0);
    let table = scalars(&trainer);
    table.push(&[1], &[1.0]).unwrap();
    trainer.step().unwrap();
    table.push(&Vec::from_iter(0..100_000), &vec![1.0; 100_000]).unwrap();
    assert_contains(trainer.step().unwrap_err(), "add servers or raise `servers.memory`");
    assert_eq!(scalars(&job.reader()).pull(&[1, 2]).unwrap(), [-1.0, 0.0]);
}

#[test]
fn waiting_for_a_trainer_that_never_comes_has_a_limit() {
    let site = Site::new();
    let job = site.start(1, 2, &[SGD]);
    // Clients read the limit from here. In the job file it would limit the servers' start too.
    let mut stored = job.dir().stored_job().unwrap();
    stored.job.timeout = std::time::Duration::from_secs(5);
    sateen_job_folder::write_versioned(&job.dir().job_file(), &stored).unwrap();
    let error = job.trainer(0).step().unwrap_err();
    assert!(matches!(error, Error::TimedOut(_)));
    assert_contains(error, "waited 5s (`training.timeout`) for the other trainers");
}

#[test]
fn a_reader_cannot_push() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    assert_contains(watched_scalars(&job).push(&[1], &[1.0]).unwrap_err(), "only a trainer");
}

#[test]
fn steps_end_while_other_threads_push_without_pause() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, "servers.replicas = 2"]);
    let trainer = job.trainer(0);
    let (table, ids) = (scalars(&trainer), Vec::from_iter(0..2000));
    let (pushes, steps) = (AtomicU64::new(0), AtomicU64::new(0));
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                while steps.load(SeqCst) < 10 {
                    table.push(&ids, &[-1.0; 2000]).unwrap();
                    pushes.fetch_add(1, SeqCst);
                }
            });
        }
        for _ in 0..10 {
            let before = pushes.load(SeqCst);
            until("further pushes", || pushes.load(SeqCst) > before + 3);
            trainer.step().unwrap();
            steps.fetch_add(1, SeqCst);
        }
    });
    trainer.step().unwrap();
    assert_eq!(table.pull(&ids).unwrap(), [pushes.load(SeqCst) as f32; 2000]);
}
