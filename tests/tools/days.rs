//! `sateen train` over resumes, and on one day's data after another's.

use std::fs;
use std::ops::Range;

use safetensors::SafeTensors;

use crate::data::checkpoints::names;
use crate::harness::process::{self, Signal};
use crate::harness::{GATED, Outcome, Site, assert_contains};
use crate::tools::train::{records, train};

const RESUME: &str = "--resume checkpoints";
const WARM: &str = "--warm-start checkpoints";
/// So little is learned that each reading of a record raises the weight of its feature by the same.
const SETTINGS: &str = "optimizers.default = { plugin = 'sgd', params.lr = 1e-7 }
    checkpoint.dir = 'checkpoints'
    servers.shards = 4";
/// What one reading adds in a batch of 32, if it is not averaged with other trainers' steps.
const READING: f32 = 1e-7 / 2.0 / 32.0;
/// The options of each way to split the records, with the number of trainers that a step averages.
const WAYS: [(&str, &str, f32); 3] = [
    ("", "", 2.0),
    ("", "--set training.mode=async", 1.0),
    (" --pieces", "--set training.mode=async", 1.0),
];

/// Writes clicks whose only feature is their number.
fn write(site: &Site, name: &str, records: Range<u64>) {
    site.write(name, String::from_iter(records.map(|record| format!("1 {record}:1\n"))));
}

fn group(name: &str, arguments: &str) -> String {
    let size = if arguments.contains("--batch-size") { "" } else { " --batch-size 32" };
    let line = format!("sateen train {arguments}{size}");
    let command = Vec::from_iter(line.split(' '));
    format!(
        "groups.{name} = {{ command = {command:?}, instances = 2, trainer = true, ready = 'connected' }}\n"
    )
}

fn run_groups(site: &Site, groups: &str, flags: &str) -> Outcome {
    site.prepare_app(&format!("{SETTINGS}\n{groups}"));
    site.sateen(&format!("run job.toml {flags}"))
}

fn run(site: &Site, arguments: &str, flags: &str) -> Outcome {
    run_groups(site, &group("workers", arguments), flags)
}

/// How often each feature of the last checkpoint was read, in the order of their ids.
fn readings(site: &Site, averaged: f32) -> Vec<u32> {
    let _ = fs::remove_file(site.path("export"));
    site.sateen("checkpoint export checkpoints export").succeeds();
    let bytes = fs::read(site.path("export")).unwrap();
    let export = SafeTensors::deserialize(&bytes).unwrap();
    let weights: Vec<f32> =
        bytemuck::pod_collect_to_vec(export.tensor("linear.weight").unwrap().data());
    weights.iter().map(|weight| (weight * averaged / READING).round() as u32).collect()
}

/// The readings as runs of equal ones, each with its length.
fn runs(site: &Site, averaged: f32) -> Vec<(usize, u32)> {
    readings(site, averaged).chunk_by(u32::eq).map(|run| (run.len(), run[0])).collect()
}

/// Leaves a checkpoint after five steps in sync mode, in which a third trainer took part.
fn break_off(site: &Site, arguments: &str) {
    let yoke = format!("groups.yoke = {{ {GATED}, trainer = true }}");
    let app = site.app(&format!("{SETTINGS}\n{}{yoke}", group("workers", arguments)));
    let yoke = app.connect("yoke/0");
    (0..5).for_each(|_| yoke.step().unwrap());
    site.sateen("checkpoint save job checkpoints").succeeds();
    site.sateen("stop job --force").succeeds();
}

#[test]
fn other_files_after_finished_ones_are_trained_whole_and_the_same_are_not() {
    for (pieces, mode, averaged) in WAYS {
        let site = Site::new();
        let run = |arguments: &str, flags: &str| {
            run(&site, &format!("{arguments}{pieces}"), &format!("{mode} {flags}"))
        };
        write(&site, "day-1", 1000..2024);
        run("--data day-1", "").succeeds();
        // The file has the name and the length of the first.
        fs::rename(site.path("day-1"), site.path("day-0")).unwrap();
        write(&site, "day-1", 3000..4024);
        run("--data day-1", RESUME).succeeds();
        write(&site, "day-2", 5000..6280);
        let third = run("--data day-*", RESUME);
        assert_contains(&third.err, "has finished 2 of these 3 files");
        third.succeeds();
        for same in ["--data day-*", "--data day-0"] {
            let again = run(same, RESUME);
            assert_contains(&again.err, "raise --epochs");
            again.succeeds();
        }
        assert_eq!(runs(&site, averaged), [(3328, 1)], "{pieces} {mode}");

        run("--data day-2 --epochs 3", RESUME).succeeds();
        run("--data day-* --epochs 4", RESUME)
            .exits(1, "fewer epochs of day-0 and 1 more than of day-2");
        run("--data day-1 day-2", WARM).succeeds();
        assert_eq!(runs(&site, averaged), [(1024, 1), (1024, 2), (1280, 4)], "{pieces} {mode}");
    }
}

#[test]
fn three_days_with_a_column_added_and_one_dropped_cover_every_record_once() {
    let days = [
        ("record,site,label", "{},a,1", "label: label; categorical: record, site"),
        ("site,label,record,app", "a,1,{},b", "day-2.csv adds the column `app`"),
        ("app,record,label", "b,{},1", "day-3.csv drops the column `site`"),
    ];
    for ((pieces, mode, averaged), (files, flag)) in
        WAYS.into_iter().zip([("*", RESUME), ("{}", WARM), ("{}", RESUME)])
    {
        let site = Site::new();
        for (day, (header, line, said)) in (1..).zip(days) {
            let lines = (0..1280).map(|at| line.replace("{}", &format!("r{day}-{at}")) + "\n");
            site.write(
                &format!("day-{day}.csv"),
                format!("{header}\n{}", String::from_iter(lines)),
            );
            let files = files.replace("{}", &day.to_string());
            let flags = format!("{mode} {}", if day > 1 { flag } else { "" });
            let run =
                run(&site, &format!("--data day-{files}.csv --test day-{day}.csv{pieces}"), &flags);
            assert_contains(&run.err, said);
            run.succeeds();
        }
        // Each record has a feature of its own, and `site` and `app` have one for two days each.
        let mut readings = readings(&site, averaged);
        readings.sort();
        let (records, columns) = readings.split_at(3 * 1280);
        assert_eq!((records[0], records[records.len() - 1]), (1, 1), "{pieces} {mode}");
        assert!(matches!(columns, [2555..=2560, 2555..=2560]), "{columns:?}");
    }
}

#[test]
fn unfinished_data_goes_on_at_its_place_or_is_refused() {
    let site = Site::new();
    write(&site, "data", 0..1280);
    write(&site, "other", 2000..3280);
    break_off(&site, "--data data");
    let split = "holds only with --batch-size 32, instances = 2 and no --pieces";
    for (arguments, flags, why) in [
        ("--data other", "", "has not finished data with --epochs 1, and these files are other"),
        ("--data other data", "", "more files are given now; finish it without them first"),
        ("--data data --batch-size 64", "", split),
        ("--data data --pieces", "", split),
        ("--data data", "--set groups.workers.instances=3", split),
        ("--data data --model fm", "", "trained with --model lr, not with --model fm --factors 8"),
    ] {
        assert_contains(
            run(&site, arguments, &format!("{RESUME} {flags}")).exits(1, why),
            "--warm-start",
        );
    }
    run_groups(&site, &group("renamed", "--data data"), RESUME)
        .exits(1, "the group `workers` has read from data");
    fs::rename(site.path("data"), site.path("moved")).unwrap();
    assert_contains(run(&site, "--data moved", RESUME).succeeds(), "completed at step 20");
    assert_eq!(runs(&site, 2.0), [(1280, 1)]);

    // Finished data can be split anew.
    let flags = format!("{RESUME} --set groups.workers.instances=1");
    run(&site, "--data moved --batch-size 64 --epochs 2", &flags).succeeds();
    run(&site, "--data moved --batch-size 64 --epochs 3 --pieces", &flags).succeeds();
    assert_eq!(runs(&site, 2.0), [(1280, 3)]);
}

#[test]
fn unfinished_pieces_go_on_with_another_batch_size_and_number_of_trainers() {
    let site = Site::new();
    write(&site, "data", 0..4096);
    break_off(&site, "--data data --pieces --batch-size 512");
    run(&site, "--data data", RESUME).exits(1, "holds only with --pieces");
    let flags = format!("{RESUME} --set groups.workers.instances=1");
    run(&site, "--data data --pieces", &flags).succeeds();
    assert_eq!(runs(&site, 1.0), [(4096, 1)]);
}

#[test]
fn a_warm_start_trains_files_from_their_start_and_may_change_the_model() {
    let site = Site::new();
    write(&site, "data", 0..1280);
    break_off(&site, "--data data");
    run(&site, "--data data --model fm", WARM).succeeds();
    assert_eq!(runs(&site, 2.0), [(320, 2), (960, 1)]);
    run(&site, "--data data --model fm --factors 4", RESUME)
        .exits(1, "--warm-start DIR --drop factors");
    run(&site, "--data data --model fm --factors 4", &format!("{WARM} --drop factors")).succeeds();
    assert_eq!(runs(&site, 2.0), [(320, 3), (960, 2)]);
}

#[test]
fn two_groups_keep_their_own_places_in_data_of_different_lengths() {
    for (pieces, flags, _) in WAYS {
        let site = Site::new();
        let run = |files: [&str; 2], resume: &str| {
            let [a, b] = [("a", files[0]), ("b", files[1])]
                .map(|(name, it)| group(name, &format!("--data {it}{pieces}")));
            run_groups(&site, &(a + &b), &format!("{flags} {resume}")).succeeds()
        };
        for (name, records) in
            [("a1", 0..1280), ("b1", 2000..2320), ("a2", 3000..3320), ("b2", 4000..5280)]
        {
            write(&site, name, records);
        }
        run(["a1", "b1"], "");
        run(["a1 --epochs 2", "b1 --epochs 2"], RESUME);
        run(["a?", "b?"], RESUME);
        // In sync mode, a step is averaged over four trainers until the shorter data ends.
        let expected = match flags {
            "" => vec![(320, 2), (960, 4), (320, 2), (640, 1), (960, 2)],
            _ => vec![(1600, 8), (1600, 4)],
        };
        assert_eq!(runs(&site, 4.0), expected, "{pieces} {flags}");
    }
}

#[test]
fn a_restarted_trainer_and_a_lost_server_leave_the_second_day_read_once() {
    let site = Site::new();
    write(&site, "day-1", 0..1280);
    run(&site, "--data day-*", "").succeeds();
    write(&site, "day-2", 2000..3280);
    let yoke = format!("groups.yoke = {{ {GATED}, trainer = true }}");
    let app =
        site.app_with(RESUME, &format!("{SETTINGS}\n{}{yoke}", group("workers", "--data day-*")));
    let step = |steps: u32| {
        let yoke = app.connect("yoke/0");
        (0..steps).for_each(|_| yoke.step().unwrap());
    };
    step(5);
    process::signal(app.pid("servers/0"), Signal::KILL);
    app.when("yoke/0", |it| it["restarts"] == 1 && it["state"] == "running");
    step(3);
    process::signal(app.pid("workers/1"), Signal::KILL);
    step(3);
    app.end("yoke/0", 0);
    assert_contains(app.wait().succeeds(), "completed at step 40");
    assert_eq!(runs(&site, 2.0), [(2560, 1)]);
}

#[test]
fn a_day_that_was_broken_off_is_finished_together_with_the_next() {
    let site = Site::new();
    write(&site, "day-1", 0..1280);
    break_off(&site, "--data day-*");
    write(&site, "day-2", 2000..2640);
    run(&site, "--data day-*", RESUME).succeeds();
    // The first five steps were averaged over three trainers, which still rounds to one reading.
    assert_eq!(runs(&site, 2.0), [(1920, 1)]);
}

#[test]
fn a_file_that_comes_while_the_job_runs_waits_for_the_next_run() {
    let site = Site::new();
    write(&site, "day-1", 0..1280);
    let yoke = format!("groups.yoke = {{ {GATED}, trainer = true }}");
    let app = site.app(&format!("{SETTINGS}\n{}{yoke}", group("workers", "--data day-*")));
    let yoke = app.connect("yoke/0");
    app.logged("workers/0", "libsvm format");
    write(&site, "day-2", 2000..2640);
    process::signal(app.pid("workers/1"), Signal::KILL);
    app.when("workers/1", |it| it["restarts"] == 1);
    yoke.finish().unwrap();
    app.end("yoke/0", 0);
    app.wait().succeeds();
    assert!(readings(&site, 2.0).len() <= 1280);
    run(&site, "--data day-*", RESUME).succeeds();
    assert_eq!(runs(&site, 2.0).last().map(|run| (run.0 >= 640, run.1)), Some((true, 1)));
}

#[test]
fn a_resume_without_new_data_takes_no_models_place() {
    let site = Site::new();
    for (day, flags) in [(1, ""), (2, RESUME), (2, RESUME), (2, RESUME)] {
        write(&site, &format!("day-{day}"), day * 1000..day * 1000 + 640);
        run(&site, "--data day-*", &format!("--set checkpoint.keep=2 {flags}")).succeeds();
    }
    assert_eq!(names(&site), ["000001-step-10", "000002-step-20"]);
    assert_contains(&site.json("status job")["checkpoint"], "000002-step-20");
}

/// A table in which `label` follows `site`, and `noise` is a second column of zeros and ones.
fn day(site: &Site, name: &str, columns: &str) {
    let seed = name.bytes().map(u64::from).sum();
    let line = |a: u8, b: u8| {
        let values = [
            ("site", format!("s{a}")),
            ("click", (a % 2).to_string()),
            ("noise", (b % 2).to_string()),
        ];
        values.iter().fold(columns.to_owned(), |line, (name, value)| line.replace(name, value))
    };
    site.write(name, format!("{columns}\n{}", records(seed, 2000, line)));
}

#[test]
fn an_option_means_the_same_column_on_every_day() {
    let site = Site::new();
    let run = |options, flags| train(&site, format!("--data day-* {options}").trim(), flags);
    day(&site, "day-1", "noise,site,click");
    run("--label 3 --ignore 1", "").succeeds();
    day(&site, "day-2", "site,click,noise");
    let second = run("--label 3 --ignore 1", RESUME);
    assert_contains(&second.err, "label: click; categorical: site; ignored: noise");
    second.succeeds();
    day(&site, "day-3", "site,click,noise");
    run("--label click --ignore noise", RESUME).succeeds();
    day(&site, "day-4", "site,click");
    run("--label click --ignore noise", RESUME).succeeds();
    site.write("day-5", "s0,0\ns2,0\n");
    run("--label click --ignore noise", RESUME).succeeds();

    day(&site, "day-6", "site,noise");
    run("", RESUME).exits(1, "day-6: it lacks the label `click`");
    run("--label click", RESUME).exits(1, "day-6: it lacks the label `click`");
    day(&site, "day-6", "site,click");
    run("--positive 0", RESUME).exits(1, "the model was trained with no --positive");
}

#[test]
fn a_column_without_values_gets_its_kind_on_a_later_day() {
    let site = Site::new();
    site.write("day-1", "size,colour,label\n1,,1\n2,,0\n");
    train(&site, "--data day-*", "").succeeds();
    site.write("day-2", "size,colour,label\n1,red,1\n2,blue,0\n2,$5,0\n");
    let second = train(&site, "--data day-*", RESUME);
    assert_contains(&second.err, "numeric: size; categorical: colour");
    second.succeeds();
}
