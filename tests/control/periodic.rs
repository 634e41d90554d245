//! Checkpoints that are saved while training goes on.

use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

use crate::data::checkpoints::entries;
use crate::data::parameters::scalars;
use crate::data::protocol::shard_map;
use crate::harness::process::Paused;
use crate::harness::{App, PATIENT, REPLICATED, SGD, Site, assert_contains, eventually, until};

fn saved_steps(job: &App<'_>) -> Vec<u64> {
    job.events("checkpoint-saved").iter().map(|it| it["step"].as_u64().unwrap()).collect()
}

/// Each row then holds the number of steps.
fn count(trainer: &sateen_client::Job, _round: u64) {
    scalars(trainer).push(&Vec::from_iter(0..500), &[-1.0; 500]).and(trainer.step()).unwrap();
}

#[test]
fn each_holds_exactly_one_step_and_the_newest_are_kept() {
    for (period, multiple) in [("checkpoint.every_steps = 7", 7), ("checkpoint.every = '100ms'", 1)]
    {
        let site = Site::new();
        let job = site.start(2, 2, &[SGD, REPLICATED, period, "checkpoint.keep = 3"]);
        job.train_during(count, || {
            // Saves that follow each other at once must not keep shards from moving.
            site.sateen("scale job servers=3").succeeds();
            until("five checkpoints", || saved_steps(&job).len() >= 5);
        });
        assert!(saved_steps(&job).iter().all(|step| step % multiple == 0));
        job.complete();
        let (kept, saved) = (entries(&site.path("checkpoints")), saved_steps(&job));
        assert!(kept.len() == 3 && saved.is_sorted_by(|a, b| a < b), "{kept:?} {saved:?}");
        for (path, &step) in kept.iter().zip(&saved[saved.len() - 3..]) {
            let job = site.start_with(&format!("--resume {}", path.display()), 1, 1, &[SGD]);
            assert_eq!(
                scalars(&job.reader()).pull(&Vec::from_iter(0..500)).unwrap(),
                [step as f32; 500]
            );
            site.sateen("stop job").succeeds();
        }
    }
}

#[test]
fn a_disk_that_takes_no_more_fails_the_save_and_not_the_job() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, "checkpoint.every_steps = 5", "checkpoint.keep = 1"]);
    let server = Pid::from_raw(job.pid("servers/1") as i32);
    let limit = |current| {
        prlimit(server, Resource::Fsize, Rlimit { current, ..getrlimit(Resource::Fsize) }).unwrap()
    };
    job.train_during(count, || {
        until("a checkpoint", || !saved_steps(&job).is_empty());
        limit(Some(16));
        let failure = eventually("a failure", || job.events("checkpoint-failed").pop());
        assert_contains(&failure["reason"], "File too large");
        site.sateen("checkpoint save job asked").exits(1, "the checkpoint was not saved");
        assert!(entries(&site.path("asked")).is_empty());
        let last = saved_steps(&job).pop().unwrap();
        assert_eq!(site.json("checkpoint inspect checkpoints")["step"], last);

        limit(getrlimit(Resource::Fsize).current);
        until("another checkpoint", || saved_steps(&job).pop() > Some(last));
    });
    job.complete();
    assert_eq!(entries(&site.path("checkpoints")).len(), 1);
}

#[test]
fn a_master_that_hangs_holds_no_step_back_for_long() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, PATIENT, "checkpoint.every_steps = 3"]);
    let trainer = job.trainer(0);
    let _paused = Paused::new(job.master_pid());
    (0..10).for_each(|round| count(&trainer, round));
    assert_eq!(trainer.current_step().unwrap(), 10);
}

/// The job comes to the next multiple while a save waits for the server that then dies.
#[test]
fn none_has_the_step_of_a_history_that_was_given_up() {
    let site = Site::new();
    let job =
        site.start(2, 1, &[SGD, PATIENT, "training.mode = 'async'", "checkpoint.every_steps = 5"]);
    let trainer = job.trainer(0);
    (0..5).for_each(|round| count(&trainer, round));
    until("a checkpoint", || saved_steps(&job) == [5]);
    let map = shard_map(&job);
    let has_roster = map.addresses().keys().next() == Some(&map.owner(map.sharding().roster()));
    let victim = format!("servers/{}", u32::from(has_roster));
    let _paused = Paused::new(job.pid(&victim));
    (0..20).for_each(|_| trainer.step().unwrap());
    job.kill(&victim);
    job.when("workers/0", |it| it["restarts"] == 1);

    let trainer = job.trainer(0);
    (0..5).for_each(|round| count(&trainer, round));
    until("another checkpoint", || saved_steps(&job).last() > Some(&5));
    assert_eq!(saved_steps(&job), [5, 10]);
}
