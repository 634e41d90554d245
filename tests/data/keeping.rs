//! Which checkpoints stay, which are whose, and that those which stay are readable.

use crate::data::checkpoints::{count_until, flip_a_bit, names, saved_scalars};
use crate::harness::{Running, SGD, Site, assert_contains, until};

/// Trains on to `last`, and waits for the periodic checkpoint at each multiple of ten on the way.
fn train(job: &Running<'_>, last: u64) {
    let trainer = job.trainer(0);
    for step in trainer.current_step().unwrap() + 1..=last {
        count_until(&trainer, step);
        let is_saved = || job.events("checkpoint-saved").iter().any(|it| it["step"] == step);
        if step % 10 == 0 {
            until("a periodic checkpoint", is_saved);
        }
    }
}

fn steps(site: &Site) -> Vec<u64> {
    names(site).iter().map(|name| name.rsplit('-').next().unwrap().parse().unwrap()).collect()
}

const PERIOD: &str = "checkpoint.every_steps = 10";

#[test]
fn by_default_two_periodic_checkpoints_stay_and_all_that_were_asked_for_or_ended_a_run() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, PERIOD]);
    train(&job, 15);
    site.sateen("checkpoint save job checkpoints").succeeds();
    // The last periodic one is also the one that ends the run.
    train(&job, 40);
    job.complete();
    assert_eq!(steps(&site), [15, 30, 40]);

    let job = site.start_with("--resume checkpoints", 1, 1, &[SGD, PERIOD]);
    train(&job, 75);
    site.sateen("stop job").succeeds();
    assert_eq!(steps(&site), [15, 40, 60, 70, 75]);
}

#[test]
fn periodic_checkpoints_are_on_unless_the_file_says_never() {
    for (setting, period) in
        [("", Some(sateen_spec::Period::Automatic)), ("checkpoint.every = 'never'", None)]
    {
        let site = Site::new();
        let job = site.start(1, 1, &[setting]);
        assert_eq!(job.dir().stored_job().unwrap().job.checkpoints.period, period);
    }
}

#[test]
fn a_run_removes_only_its_own_checkpoints_and_those_that_it_continues() {
    let site = Site::new();
    let start = |flags| site.start_with(flags, 1, 1, &[SGD, PERIOD, "checkpoint.keep = 2"]);
    let job = start("");
    train(&job, 45);
    job.complete();
    assert_eq!(steps(&site), [40, 45]);

    let job = start("--set groups.workers.max_restarts=0");
    train(&job, 35);
    job.exit(0, 1);
    job.wait().exits(1, "workers/0 exited with status 1");
    assert_eq!(steps(&site), [40, 45, 30, 35]);

    // What the first run saved after step 40 is not on this one's way.
    let job = start("--resume checkpoints/000004-step-40");
    train(&job, 61);
    job.complete();
    assert_eq!(steps(&site), [45, 30, 35, 60, 61]);
}

#[test]
fn a_run_that_trains_nothing_neither_removes_nor_hides_a_model() {
    let site = Site::new();
    for last in [3, 0] {
        let job = site.start(1, 1, &[SGD, "checkpoint.keep = 1"]);
        count_until(&job.trainer(0), last);
        job.complete();
    }
    assert_eq!(steps(&site), [3]);
}

#[test]
fn without_a_period_of_its_own_only_a_run_that_completes_removes_a_finished_model() {
    let site = Site::new();
    let start = |flags| site.start_with(flags, 1, 1, &[SGD, "checkpoint.keep = 2"]);
    for (flags, last) in [("", 1), ("--resume checkpoints", 2), ("--warm-start checkpoints", 3)] {
        let job = start(flags);
        count_until(&job.trainer(0), last);
        job.complete();
    }
    assert_eq!(steps(&site), [2, 3]);
    for last in [3, 4] {
        count_until(&start("--resume checkpoints").trainer(0), last);
        site.sateen("stop job").succeeds();
    }
    assert_eq!(steps(&site), [2, 3, 4]);
}

#[test]
fn a_shared_folder_means_the_jobs_own_newest_checkpoint() {
    let site = Site::new();
    let run = |name: &str, rows: u32, flags: &str| {
        let command = format!("['sateen', 'train', '--synthetic', '{rows}', '--batch-size', '10']");
        site.write(
            "job.toml",
            format!("name = '{name}'\ncheckpoint = {{ dir = 'checkpoints', keep = 1 }}\ngroups.g = {{ command = {command}, trainer = true }}"),
        );
        site.sateen(&format!("run job.toml {flags}"))
    };
    run("a", 20, "").succeeds();
    // The folder holds no other job's, so it can mean only one.
    run("b", 50, "--warm-start checkpoints").exits(0, "that is a checkpoint of the job `a`");
    assert_eq!(steps(&site), [2, 7]);
    run("a", 10, "--warm-start checkpoints").exits(0, "at step 2 from checkpoints/000001-step-2");
    assert_eq!(steps(&site), [7, 3]);

    assert_contains(run("b", 10, "").err, "000002-step-7` would go on from there");
    run("c", 10, "--resume checkpoints")
        .exits(2, "the job `c` has no checkpoint here; name one of another job: `a` in");
    assert!(!run("c", 10, "").err.contains("would go on"));
    run("c", 10, "--warm-start checkpoints/000002-step-7").succeeds();
    assert_eq!(steps(&site), [7, 3, 1, 1, 8]);
}

#[test]
fn the_checkpoint_that_ends_a_run_is_readable_whatever_has_become_of_the_one_before() {
    for (increments, last) in [(9, 23), (9, 20), (0, 20)] {
        let site = Site::new();
        let increments = format!("checkpoint.increments = {increments}");
        let job = site.start(2, 1, &[SGD, PERIOD, &increments, "checkpoint.keep = 1"]);
        train(&job, 20);
        until("one checkpoint", || names(&site) == ["000002-step-20"]);
        flip_a_bit(&site.path("checkpoints/000002-step-20/shard-0007"));
        count_until(&job.trainer(0), last);
        job.complete();
        assert_eq!(saved_scalars(&site, "checkpoints"), [last as f32; 100]);
        assert_eq!(steps(&site), [last]);
    }
}

#[test]
fn a_periodic_increment_does_not_build_on_a_damaged_file() {
    let site = Site::new();
    let job = site.start(2, 1, &[SGD, "checkpoint.every = '50ms'", "checkpoint.increments = 100"]);
    train(&job, 10);
    let newest = job.events("checkpoint-saved").pop().unwrap();
    flip_a_bit(&std::path::Path::new(newest["path"].as_str().unwrap()).join("shard-0007"));
    train(&job, 20);
    assert_contains(
        &job.events("checkpoint-failed")[0]["reason"],
        "shard-0007: the checkpoint is damaged",
    );
    assert_eq!(saved_scalars(&site, "checkpoints"), [20.0; 100]);
}

#[test]
fn a_job_that_is_stopped_untrained_saves_if_its_checkpoint_has_gone_bad() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    count_until(&job.trainer(0), 3);
    job.complete();
    site.start_with("--resume checkpoints", 1, 1, &[SGD]).recovered();
    flip_a_bit(&site.path("checkpoints/000001-step-3/shard-0007"));
    site.sateen("stop job").succeeds();
    assert_eq!(saved_scalars(&site, "checkpoints"), [3.0; 100]);
}
