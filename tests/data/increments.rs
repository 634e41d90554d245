//! Checkpoints that hold only what has changed.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::data::checkpoints::{ADAM, entries, tensor, train_until};
use crate::data::parameters::MODES;
use crate::data::tables::{FEW_SHARDS, churn_until, count, digest_after_churn, options, zeros};
use crate::harness::{PATIENT, REPLICATED, Running, SGD, Site, until};

pub(crate) const INCREMENTS: &str = "checkpoint.increments = 3";

/// Adds to the job's series, and checks that against a whole checkpoint. Returns the most increments
/// that a shard has.
#[track_caller]
pub(crate) fn save(site: &Site) -> u64 {
    let [series, whole] = ["checkpoints", "whole"].map(|folder| {
        site.sateen(&format!("checkpoint save job {folder}")).succeeds();
        site.json(&format!("checkpoint inspect {folder}"))
    });
    assert_eq!(whole["increments"], 0);
    for field in ["digest", "parameters", "step"] {
        assert_eq!(series[field], whole[field]);
    }
    series["increments"].as_u64().unwrap()
}

/// As [`save`], after three more steps.
#[track_caller]
fn churn_and_save(site: &Site, job: &Running<'_>) -> u64 {
    job.train(|trainer| churn_until(trainer, trainer.current_step().unwrap() + 3));
    save(site)
}

fn newest(site: &Site) -> PathBuf {
    entries(&site.path("checkpoints")).pop().unwrap()
}

#[test]
fn f13_a_checkpoint_with_increments_after_evictions_is_the_same_as_a_whole_one() {
    let site = Site::new();
    let job = site.start(2, 2, &[ADAM, FEW_SHARDS, INCREMENTS]);
    assert_eq!([(); 8].map(|()| churn_and_save(&site, &job)), [0, 1, 2, 3, 0, 1, 2, 3]);
    site.sateen("stop job --force").succeeds();

    // No digest covers candidates and last uses, but the next steps depend on them.
    let from_series = digest_after_churn(&site, "--resume checkpoints", 3, 27);
    assert_eq!(digest_after_churn(&site, "--resume whole", 1, 27), from_series);
    assert_eq!(digest_after_churn(&site, "", 1, 27), from_series);
}

#[test]
fn an_increment_costs_only_what_has_changed() {
    let written = |checkpoint: &Path, before: &Path| -> u64 {
        let inode = |path: PathBuf| Some(fs::metadata(path).ok()?.ino());
        let is_new =
            |it: &PathBuf| inode(it.clone()) != inode(before.join(it.file_name().unwrap()));
        let files = entries(checkpoint).into_iter().filter(is_new);
        let shards = files.filter(|it| it.to_string_lossy().contains("/shard-"));
        shards.map(|it| fs::metadata(it).unwrap().len()).sum()
    };
    for mode in MODES {
        let site = Site::new();
        let job = site.start(2, 1, &[ADAM, FEW_SHARDS, INCREMENTS, mode]);
        let trainer = job.trainer(0);
        let table = zeros(&trainer, "t", 16, options());
        let mut last = site.path("none");
        let sizes = [10_000, 100, 0].map(|rows| {
            (rows > 0).then(|| count(&trainer, &table, &Vec::from_iter(0..rows)).unwrap());
            save(&site);
            written(&newest(&site), &std::mem::replace(&mut last, newest(&site)))
        });
        // An id, 16 weights and two slots.
        assert_eq!(sizes.map(|bytes| bytes / (100 * (8 + 3 * 64))), [100, 1, 0]);
        assert_eq!(sizes[2], 0);
    }
}

#[test]
fn increments_hold_dense_tensors_and_tables_that_come_later() {
    let site = Site::new();
    let job = site.start(2, 1, &[ADAM, FEW_SHARDS, INCREMENTS]);
    let saves = [1, 2, 4].map(|last| {
        job.train(|trainer| train_until(trainer, last));
        save(&site)
    });
    assert_eq!(saves, [0, 1, 2]);
    assert_eq!([(); 2].map(|()| churn_and_save(&site, &job)), [0, 1]);
}

#[test]
fn the_series_stays_right_through_scaling_failover_swaps_and_a_new_master() {
    let site = Site::new();
    let settings = [ADAM, FEW_SHARDS, REPLICATED, PATIENT, "checkpoint.increments = 100"];
    let job = site.start(2, 2, &settings);
    let command = |line: &str| _ = site.sateen(line).succeeds();
    assert_eq!(churn_and_save(&site, &job), 0);
    command("scale job servers=3");
    assert_eq!(churn_and_save(&site, &job), 1);
    job.kill("servers/0");
    job.train(|trainer| churn_until(trainer, 8));
    job.recovered();
    churn_and_save(&site, &job);
    command("scale job servers=2");
    let before = churn_and_save(&site, &job);
    job.replace_master();
    assert_eq!(churn_and_save(&site, &job), before + 1);
    command("swap job default adam --param lr=0.2");
    assert_eq!(churn_and_save(&site, &job), before + 2);
    // Its slots are others.
    command("swap job default adagrad");
    assert_eq!([(); 2].map(|()| churn_and_save(&site, &job)), [0, 1]);
}

#[test]
fn the_one_checkpoint_that_is_kept_has_all_its_files_and_the_job_can_go_back_to_it() {
    let site = Site::new();
    let period = "checkpoint.every_steps = 3\ncheckpoint.keep = 1";
    let job = site.start(2, 2, &[ADAM, FEW_SHARDS, INCREMENTS, period]);
    let train = |last: u64| {
        job.train(|trainer| churn_until(trainer, last));
        until("one checkpoint", || match &entries(&site.path("checkpoints"))[..] {
            [only] => only.to_string_lossy().ends_with(&format!("-step-{last}")),
            _ => false,
        });
        site.json("checkpoint inspect checkpoints")["increments"].clone()
    };
    assert_eq!([3, 6, 9].map(train), [0, 1, 2]);
    job.train(|trainer| churn_until(trainer, 10));
    job.kill("servers/1");
    for trainer in ["workers/0", "workers/1"] {
        job.when(trainer, |it| it["restarts"] == 1);
    }
    assert_eq!([12, 15].map(train), [0, 1]);
    job.complete();
    assert_eq!(site.digest("checkpoints"), digest_after_churn(&site, "", 1, 15));
}

#[test]
fn each_holds_exactly_one_step_while_rows_are_evicted_and_their_memory_is_reused() {
    const NEW: u64 = 500;
    const LIFETIME: u64 = 30;
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, FEW_SHARDS, INCREMENTS, "checkpoint.every_steps = 7"]);
    // Each id comes in two steps.
    let round = |trainer: &sateen_client::Job, round: u64| {
        let table = zeros(trainer, "t", 1, options().evict_after(LIFETIME));
        count(trainer, &table, &Vec::from_iter((round - 1) * NEW..(round + 1) * NEW)).unwrap();
    };
    job.train_during(round, || until("checkpoints", || job.events("checkpoint-saved").len() > 11));
    job.complete();
    assert!(job.events("checkpoint-failed").is_empty());

    let mut with_removals = 0;
    for path in entries(&site.path("checkpoints")) {
        let about = site.json(&format!("checkpoint inspect {}", path.display()));
        let step = about["step"].as_u64().unwrap();
        with_removals += u32::from(step > LIFETIME && about["increments"] != 0);
        site.sateen(&format!("checkpoint export {} model", path.display())).succeeds();
        let file = fs::read(site.path("model")).unwrap();
        let ids = Vec::from_iter(step.saturating_sub(LIFETIME) * NEW..(step + 1) * NEW);
        let weights = ids.iter().map(|id| if (1..step).contains(&(id / NEW)) { 2.0 } else { 1.0 });
        assert!(tensor::<u64>(&file, "t.ids").2 == ids, "in step {step}");
        assert!(tensor::<f32>(&file, "t.weight").2.into_iter().eq(weights), "in step {step}");
    }
    assert!(with_removals > 0);
}

#[test]
fn a_damaged_or_missing_increment_is_refused_by_name() {
    let site = Site::new();
    let job = site.start(1, 2, &[ADAM, FEW_SHARDS, INCREMENTS]);
    assert_eq!([(); 3].map(|()| churn_and_save(&site, &job)), [0, 1, 2]);
    site.sateen("stop job --force").succeeds();
    for name in ["shard-0004", "shard-0004.1", "shard-0004.2"] {
        let (path, shown) = (newest(&site).join(name), format!("-step-9/{name}: "));
        let intact = fs::read(&path).unwrap();
        let flipped = |at: usize| [&intact[..at], &[intact[at] ^ 1], &intact[at + 1..]].concat();
        let altered = [8, 24, 32, 40, intact.len() / 2, intact.len() - 1].map(flipped);
        for damaged in altered.into_iter().chain([intact[..intact.len() - 24].to_vec()]) {
            fs::write(&path, damaged).unwrap();
            site.sateen("checkpoint inspect checkpoints").exits(2, &shown);
        }
        fs::remove_file(&path).unwrap();
        site.sateen("checkpoint export checkpoints model").exits(2, &shown);
        site.sateen("run job.toml --resume checkpoints").exits(2, &shown);
        fs::write(&path, intact).unwrap();
    }
}

#[test]
fn a_save_is_whole_if_the_last_checkpoint_has_lost_a_file_or_is_gone() {
    let site = Site::new();
    let job = site.start(2, 2, &[ADAM, FEW_SHARDS, INCREMENTS]);
    assert_eq!([(); 2].map(|()| churn_and_save(&site, &job)), [0, 1]);
    fs::remove_file(newest(&site).join("shard-0001.1")).unwrap();
    fs::write(newest(&site).join("shard-0002"), "cut short").unwrap();
    assert_eq!(churn_and_save(&site, &job), 2);
    fs::remove_dir_all(site.path("checkpoints")).unwrap();
    assert_eq!([(); 2].map(|()| churn_and_save(&site, &job)), [0, 1]);
}
