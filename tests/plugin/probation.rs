//! An optimizer that faults after its swap.

use sateen_client::Job;
use serde_json::json;

use crate::data::parameters::scalars;
use crate::harness::{Running, SGD, Site, assert_contains, assert_near, until};
use crate::plugin::optimizers::FAULTY;
use crate::plugin::swap::{Counter, running};

fn await_rollbacks(job: &Running<'_>, count: usize) {
    until("the rollback", || job.events("plugin-rolled-back").len() == count);
}

/// Only the shard of row 1000 sees the gradient by which the candidate counts its calls.
#[test]
fn a_fault_on_one_server_is_rolled_back_on_all_and_every_gradient_counts_once() {
    let faults = [
        ("trap", "trapped"),
        ("loop", "time limit"),
        ("nan", "NaN"),
        ("trap-after-commit", "trapped"),
    ];
    for ((fault, told), mode) in faults.into_iter().flat_map(|it| [(it, "sync"), (it, "async")]) {
        let site = Site::new();
        site.copy(FAULTY, "mine.wasm");
        let job = site.start(3, 2, &[SGD, &format!("training.mode = '{mode}'")]);
        // Each thread's instance counts for itself, so there are many such calls in a step.
        let params = format!("--param fault={fault} --param at=50 --param mark=-0.5");
        site.sateen(&format!("swap job default mine.wasm {params}")).succeeds();
        let marked = |job: &Job| {
            // Tables of different widths share no call.
            Vec::from_iter((2..18).map(|it| {
                job.table(&it.to_string(), it, "default", sateen_client::Init::Zeros).unwrap()
            }))
        };
        job.train(|trainer| {
            let (table, ids, marked) = (scalars(trainer), Vec::from_iter(0..200), marked(trainer));
            let dense = trainer.dense("dense", &[40_000], &[0.0; 40_000], "default").unwrap();
            for _ in 0..90 {
                table.push(&ids, &[-1.0; 200]).and(dense.push(&[-1.0; 40_000])).unwrap();
                marked
                    .iter()
                    .for_each(|table| table.push(&[1000], &vec![-0.5; table.dim()]).unwrap());
                trainer.step().unwrap();
            }
        });
        await_rollbacks(&job, 1);
        assert_contains(&job.events("plugin-fault")[0]["reason"], told);
        assert_eq!(running(&job)["plugin"], "sgd");
        let (reader, expected) = (job.reader(), if mode == "sync" { 90.0 } else { 180.0 });
        let dense = reader.dense("dense", &[40_000], &[0.0; 40_000], "default").unwrap();
        let values =
            [scalars(&reader).pull(&Vec::from_iter(0..200)), dense.pull()].map(Result::unwrap);
        assert!(values.concat().iter().all(|&value| value == expected), "{fault}, {mode}");
        assert!(
            marked(&reader)
                .iter()
                .all(|it| it.pull(&[1000]).unwrap() == vec![expected / 2.0; it.dim()])
        );
        job.complete();
    }
}

#[test]
fn a_rollback_finds_the_slots_that_the_last_optimizer_left_and_needs_no_master() {
    let site = Site::new();
    site.copy(FAULTY, "mine.wasm");
    let job = site.start(2, 1, &["optimizers.default = { plugin = 'adagrad', params.lr = 1 }"]);
    let counter = Counter::new(job.trainer(0));
    counter.steps(3);
    let before = counter.value();
    site.sateen("swap job default mine.wasm --param fault=trap --param at=3").succeeds();
    job.without_master(|| counter.steps(3));
    assert_near(&[counter.value()], &[before + 2.0 + 0.5]);
    await_rollbacks(&job, 1);
    let event = &job.events("plugin-rolled-back")[0];
    assert_eq!(
        json!([event["from"], event["plugin"], event["step"]]),
        json!(["mine.wasm", "adagrad", 6])
    );
}

#[test]
fn a_change_of_parameters_is_on_probation_and_so_is_what_it_falls_back_to() {
    let site = Site::new();
    site.copy(FAULTY, "mine.wasm");
    let job = site.start(2, 1, &[SGD]);
    let counter = Counter::new(job.trainer(0));
    site.sateen("swap job default mine.wasm --param fault=nan --param at=6").succeeds();
    site.sateen("swap job default mine.wasm --param at=2").succeeds();
    counter.steps(3);
    await_rollbacks(&job, 1);
    assert_eq!(running(&job)["params"]["at"], 6);
    counter.steps(3);
    job.complete();
    let saved = site.json("checkpoint inspect checkpoints");
    assert_eq!(
        json!([saved["optimizers"]["default"]["plugin"], saved["parameters"]["scalars"]["slots"]]),
        json!(["sgd", []])
    );
}

#[test]
fn after_100_steps_nothing_is_left_to_fall_back_to() {
    let site = Site::new();
    site.copy(FAULTY, "mine.wasm");
    let job = site.start(2, 1, &[SGD]);
    let counter = Counter::new(job.trainer(0));
    site.sateen("swap job default mine.wasm --param fault=trap --param at=101").succeeds();
    counter.steps(100);
    job.logged("master", "optimizer `default` has passed its probation");
    assert_eq!(counter.value(), 100.0);
    counter.table.push(&[1], &[1.0]).unwrap();
    assert_contains(counter.job.step().unwrap_err(), "plugin `mine.wasm` trapped");
}
