//! No gradient and no optimizer ends a job without its model.

use sateen_client::Init;
use serde_json::json;

use crate::data::checkpoints::{count_until, names, saved_scalars};
use crate::data::parameters::{ASYNC, MODES, scalars};
use crate::harness::{Running, SGD, Site, assert_contains, eventually};
use crate::plugin::optimizers::faulty;

#[test]
fn an_update_that_overflows_is_left_out_and_reported_while_all_others_apply() {
    let plugins = ["adagrad", "adam", "rmsprop", "ftrl", "rowwise-adagrad"];
    let optimizers = plugins.map(|it| format!("optimizers.{it}.plugin = '{it}'")).join("\n");
    for mode in MODES {
        let site = Site::new();
        let job = site.start(2, 1, &[&optimizers, mode, "servers.shards = 2"]);
        let (trainer, ids) = (job.trainer(0), Vec::from_iter(0..8));
        for plugin in plugins {
            // The second table never gets the huge gradient, and shows what the rows should hold.
            let [hit, calm] = ["hit", "calm"].map(|it| {
                trainer.table(&format!("{it}-{plugin}"), 2, plugin, Init::Zeros).unwrap()
            });
            let dense = trainer.dense(plugin, &[2], &[0.0; 2], plugin).unwrap();
            for size in [1.0, 1e30, 1.0] {
                let (mut gradients, before) = ([1.0; 16], dense.pull().unwrap());
                gradients[0] = size;
                let spared = usize::from(size > 1.0);
                hit.push(&ids, &gradients).and(dense.push(&gradients[..2])).unwrap();
                calm.push(&ids[spared..], &gradients[2 * spared..]).and(trainer.step()).unwrap();
                assert_eq!(hit.pull(&ids).unwrap(), calm.pull(&ids).unwrap(), "{plugin}, {mode}");
                let after = dense.pull().unwrap();
                assert!(
                    (after[0] == before[0]) == (size > 1.0) && after[1] < before[1],
                    "{plugin}"
                );
            }
        }
        let event = eventually("the event", || job.events("update-left-out").into_iter().next());
        assert_contains(&event["reason"], "in step 1: the update of 1 ");
        job.complete();
        assert_eq!(site.json("checkpoint inspect checkpoints")["step"], 15);
    }
}

#[test]
fn gradients_that_add_up_to_infinity_are_left_out() {
    let site = Site::new();
    let job = site.start(1, 2, &[SGD]);
    job.train(|trainer| scalars(trainer).push(&[1, 2], &[3e38, 1.0]).and(trainer.step()).unwrap());
    job.complete();
    assert_eq!(saved_scalars(&site, "checkpoints"), [0.0, -1.0]);
    assert_contains(&job.events("update-left-out")[0]["reason"], "add up to infinity");
}

/// Counts until a step fails, and returns that step.
fn count_to_the_fault(job: &Running<'_>) -> u64 {
    let (trainer, ids) = (job.trainer(0), Vec::from_iter(0..100));
    let table = scalars(&trainer);
    loop {
        let step = trainer.current_step().unwrap();
        if table.push(&ids, &[-1.0; 100]).and_then(|()| trainer.step()).is_err() {
            return step;
        }
    }
}

#[test]
fn a_fault_that_comes_again_ends_a_sync_job_with_its_last_whole_step() {
    for (fault, replicas) in [("trap", 1), ("nan", 2)] {
        let site = Site::new();
        let job = site.start(
            2,
            1,
            &[&faulty(&site, fault, 21), &format!("servers.replicas = {replicas}")],
        );
        assert_eq!(count_to_the_fault(&job), 20);
        let event = job.rewound(1);
        assert_contains(&event["reason"], "in step 20: plugin `mine.wasm`");
        if replicas == 2 {
            job.replace_master();
        }
        assert_eq!(count_to_the_fault(&job), 20);
        let told = job.wait().exits(1, "in step 20: plugin `mine.wasm`");
        assert_contains(told, "The model of step 20 is in");
        assert_eq!((names(&site), job.step()), (vec!["000001-step-20".into()], 20));
        assert_eq!(saved_scalars(&site, "checkpoints"), [20.0; 100]);
    }
}

#[test]
fn a_job_whose_fault_does_not_come_again_completes() {
    let site = Site::new();
    let job = site.start(2, 1, &[&faulty(&site, "trap", 1), "optimizers.default.params.mark = 7"]);
    let trainer = job.trainer(0);
    count_until(&trainer, 5);
    scalars(&trainer).push(&[1], &[7.0]).and(trainer.step()).unwrap_err();
    job.rewound(1);
    count_until(&job.trainer(0), 9);
    job.complete();
    assert_eq!(saved_scalars(&site, "checkpoints"), [9.0; 100]);
}

#[test]
fn a_fault_that_comes_sooner_each_time_still_leaves_a_model() {
    let site = Site::new();
    let job = site.start(1, 1, &[&faulty(&site, "trap", 1), "optimizers.default.params.mark = 7"]);
    for (times, step) in (1..).zip([12, 10, 7]) {
        let trainer = job.trainer(0);
        count_until(&trainer, step);
        if step == 7 {
            eventually("the save halfway", || job.events("checkpoint-saved").pop());
        }
        scalars(&trainer).push(&[1], &[7.0]).and(trainer.step()).unwrap_err();
        if times < 3 {
            job.rewound(times);
        }
    }
    job.wait().exits(1, "The model of step 5 is in");
    assert_eq!(saved_scalars(&site, "checkpoints"), [5.0; 100]);
}

#[test]
fn a_fault_ends_an_async_job_with_all_that_was_applied() {
    let site = Site::new();
    let job = site.start(2, 1, &[&faulty(&site, "trap", 21), ASYNC, "servers.shards = 2"]);
    assert_eq!(count_to_the_fault(&job), 20);
    job.wait().exits(1, "plugin `mine.wasm` trapped");
    assert_eq!(json!([job.events("job-rewound").len(), job.step()]), json!([0, 20]));
    assert_eq!(saved_scalars(&site, "checkpoints"), [20.0; 100]);
}

#[test]
fn the_model_before_a_fault_goes_to_the_state_folder_if_its_own_cannot_be_written() {
    let site = Site::new();
    let job = site.start(1, 1, &[&faulty(&site, "trap", 6)]);
    std::fs::remove_dir(site.path("checkpoints")).unwrap();
    site.write("checkpoints", "");
    assert_eq!(count_to_the_fault(&job), 5);
    job.rewound(1);
    assert_eq!(count_to_the_fault(&job), 5);
    job.wait().exits(1, "The model of step 5 is in");
    assert_eq!(saved_scalars(&site, job.dir().checkpoints().to_str().unwrap()), [5.0; 100]);
}
