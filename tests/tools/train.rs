//! `sateen train`, and the examples that use it.

use std::fmt::Write as _;
use std::os::unix::fs::symlink;

use crate::harness::{Outcome, Site, assert_contains, in_repository};

pub(crate) fn auc(site: &Site, job: &str) -> f64 {
    site.json(&format!("status {job}"))["metrics"]["auc"].as_f64().unwrap()
}

/// Runs `sateen train ARGUMENTS` as two trainers.
pub(crate) fn train(site: &Site, arguments: &str, flags: &str) -> Outcome {
    let command: Vec<&str> = ["sateen", "train"].into_iter().chain(arguments.split(' ')).collect();
    let file = format!(
        "name = 'j'
        optimizers.default = {{ plugin = 'adagrad', params.lr = 0.2 }}
        checkpoint.dir = 'checkpoints'
        groups.workers = {{ command = {command:?}, instances = 2, trainer = true }}"
    );
    site.write("job.toml", file);
    site.sateen(&format!("run job.toml {flags}"))
}

pub(crate) fn link_census(site: &Site) {
    let folders = ["examples/census", "../shared/data/adult"].map(in_repository);
    let folder = folders.iter().find(|folder| folder.join("adult.data").exists());
    let folder = folder.expect("examples/census/README.md says where the census files are");
    for file in ["adult.data", "adult.test"] {
        symlink(folder.join(file), site.path(file)).unwrap();
    }
}

/// A line for each of `records` pairs of numbers below 8.
pub(crate) fn records(seed: u64, records: usize, line: impl Fn(u8, u8) -> String) -> String {
    let mut random = fastrand::Rng::with_seed(seed);
    (0..records).fold(String::new(), |mut text, _| {
        writeln!(text, "{}", line(random.u8(..8), random.u8(..8))).unwrap();
        text
    })
}

#[test]
fn the_job_that_init_writes_learns_clicks() {
    let site = Site::new();
    site.sateen("init new").succeeds();
    assert_contains(site.sateen("check new/job.toml").succeeds(), "servers=2, workers=2");
    let run = site.sateen("run new/job.toml");
    assert_contains(&run.err, "epoch 2/2");
    let printed = run.succeeds();
    assert!(auc(&site, "clicks") > 0.8);
    assert_contains(&printed, &format!("auc: {:.4}\nlogloss: 0.", auc(&site, "clicks")));
    site.assert_no_process_is_left();
}

#[test]
#[ignore = "needs the census files; see examples/census/README.md"]
fn the_census_example_reaches_an_auc_of_0_92_in_sync_and_async_mode() {
    let site = Site::new();
    link_census(&site);
    site.copy("examples/census/job.toml", "job.toml");
    for mode in ["sync", "async"] {
        let run = site.sateen(&format!("run job.toml --set training.mode={mode}"));
        assert_contains(&run.err, "warning: adult.test:1: expected 15 fields, found 1");
        assert_contains(&run.err, "on 16281 records");
        run.succeeds();
        assert!(auc(&site, "census") >= 0.92, "{mode}: {}", auc(&site, "census"));
    }
}

#[test]
fn a_factorization_machine_learns_an_interaction_that_regression_cannot() {
    let site = Site::new();
    let line =
        |a: u8, b: u8| format!("{} {a}:1 {}:1", ["-1", "+1"][usize::from((a ^ b) & 1)], 8 + b);
    site.write("train.libfm", records(1, 8000, line));
    site.write("test.libfm", records(2, 2000, line));
    for (model, expected) in [("lr", 0.4..=0.6), ("fm", 0.99..=1.0)] {
        let arguments = format!("--data train.libfm --test test.libfm --model {model} --epochs 3");
        train(&site, &arguments, "").succeeds();
        assert!(expected.contains(&auc(&site, "j")), "{model}: {}", auc(&site, "j"));
    }
}

#[test]
fn a_resumed_trainer_goes_on_from_the_jobs_step_on_any_servers() {
    let site = Site::new();
    let line = |a: u8, b: u8| format!("{};{a};c{b}", if a > b { "Yes" } else { "no" });
    site.write("data.csv", format!("clicked;price;colour\n{}", records(1, 1001, line)));
    let arguments = |epochs: u32| {
        format!(
            "--data data.csv --label clicked --positive yes --model fm --batch-size 50 --epochs {epochs}"
        )
    };
    train(&site, &arguments(3), "--set servers.instances=5").succeeds();
    let unbroken = site.digest("checkpoints");
    assert_contains(train(&site, &arguments(1), "").succeeds(), "completed at step 11");
    let resumed = train(&site, &arguments(3), "--resume checkpoints --set servers.instances=2");
    assert_contains(resumed.succeeds(), "completed at step 33");
    assert_eq!(site.digest("checkpoints"), unbroken);
}

#[test]
fn with_pieces_a_resumed_job_goes_on_from_its_checkpoint() {
    let site = Site::new();
    let line = |a: u8, b: u8| format!("{a},{b},{}", u8::from(a > b));
    site.write("data.csv", format!("a,b,label\n{}", records(1, 2500, line)));
    let run = |options: &str, flags: &str| {
        let arguments = format!("--data data.csv --test data.csv --pieces {options}");
        train(&site, &arguments, &format!("--set groups.workers.instances=1 {flags}"))
    };
    assert_contains(run("--batch-size 100 --epochs 3", "").succeeds(), "completed at step 75");
    let unbroken = site.digest("checkpoints");
    run("--batch-size 100", "").succeeds();
    run("--batch-size 100 --epochs 3", "--resume checkpoints").succeeds();
    assert_eq!(site.digest("checkpoints"), unbroken);

    let again = run("--batch-size 100 --epochs 3", "--resume checkpoints");
    assert_contains(&again.err, "no piece is left; raise --epochs");
    assert_contains(again.succeeds(), "completed at step 75");
    assert!(auc(&site, "j") > 0.95);
    let further = run("--batch-size 200 --epochs 4", "--resume checkpoints");
    assert_contains(further.succeeds(), "completed at step 89");
}

#[test]
fn a_line_that_is_no_record_is_reported_and_many_fail_the_job() {
    let site = Site::new();
    let good = records(1, 300, |a, b| format!("{a},{b},{}", u8::from(a > b)));
    for options in ["--epochs 1", "--pieces"] {
        let run = |file: &str| train(&site, &format!("--data {file} {options}"), "");
        site.write("data.csv", format!("{good}1,2\n{good}"));
        let warned = run("data.csv");
        assert_eq!(warned.err.matches("data.csv:301: expected 3 fields, found 2").count(), 1);
        warned.succeeds();

        site.write("data.csv", format!("{good}{}", "1,2,maybe\n".repeat(100)));
        run("data.csv").exits(1, "are no records; the first is data.csv:301: ");
        run("absent.csv").exits(1, "gave up: absent.csv: No such file");
        site.write("data.gz", b"\x1f\x8b\x08");
        run("data.gz").exits(1, "data.gz: the gzip data is cut off or damaged");
    }
    site.sateen("train --synthetic 10").exits(2, "not a container of a Sateen job");
}
