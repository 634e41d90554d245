//! What `sateen train` takes as a feature, and as the label.

use std::fs::File;

use crate::harness::{Site, assert_contains, in_repository};
use crate::tools::train::{auc, records, train};

#[test]
fn a_named_column_is_known_by_its_name() {
    let site = Site::new();
    let label = |site: u8| u8::from(site > 3);
    site.write(
        "1.csv",
        format!("site,app,y\n{}", records(1, 4000, |a, b| format!("v{a},v{b},{}", label(a)))),
    );
    site.write(
        "2.csv",
        format!("y,App,site\n{}", records(2, 4000, |a, b| format!("{},v{b},v{a}", label(a)))),
    );
    train(&site, "--data 1.csv 2.csv --batch-size 100", "").succeeds();
    let together = site.digest("checkpoints");
    train(&site, "--data 1.csv --batch-size 100", "").succeeds();
    train(&site, "--data 2.csv --test 1.csv --batch-size 100", "--resume checkpoints").succeeds();
    assert_eq!((auc(&site, "j"), site.digest("checkpoints")), (1.0, together));
}

#[test]
fn numeric_ids_are_told_apart_without_an_option() {
    let site = Site::new();
    for first in [1_000_000_000u64, 9_000_000_000_000_000_000] {
        let lines = (0..4000).map(|at| format!("{},{}\n", first + at % 200, at % 2));
        site.write("ids.csv", format!("user,label\n{}", String::from_iter(lines)));
        train(&site, "--data ids.csv --test ids.csv", "--set groups.workers.instances=1")
            .succeeds();
        assert_eq!(auc(&site, "j"), 1.0, "{first}");
    }
}

#[test]
fn a_number_is_one_feature_however_it_is_spelled_and_a_code_is_another() {
    let site = Site::new();
    let write = |name: &str, spell: fn(u8) -> String| {
        let line = |a: u8, b: u8| {
            if b > 0 { format!("{},{}", spell(a), a % 2) } else { format!("010{a},{}", 1 - a % 2) }
        };
        site.write(name, format!("item,label\n{}", records(1, 4000, line)));
    };
    write("pandas.csv", |item| format!("10{item}.0"));
    write("plain.csv", |item| format!("10{item}"));
    write("science.csv", |item| format!("1.0{item}e2"));
    train(&site, "--data pandas.csv --test plain.csv science.csv --categorical item", "")
        .succeeds();
    assert_eq!(auc(&site, "j"), 1.0);
}

#[test]
fn a_column_keeps_its_kind_on_a_day_when_it_looks_like_another() {
    let site = Site::new();
    site.write(
        "1.csv",
        format!("size,label\n{}", records(1, 4000, |a, _| format!("{a}.5,{}", a % 2))),
    );
    site.write("2.csv", format!("size,label\n{}", records(2, 4, |_, _| "unknown,1".into())));
    train(&site, "--data 1.csv", "").succeeds();
    let second = train(&site, "--data 2.csv --test 1.csv", "--resume checkpoints");
    assert_contains(&second.err, "numeric: size");
    second.succeeds();
    assert_eq!(auc(&site, "j"), 1.0);
}

#[test]
fn libffm_gives_the_model_of_the_same_data_as_libsvm() {
    let site = Site::new();
    let digests = [["", ""], ["0:", "1:"]].map(|[first, second]| {
        let line = |a: u8, b: u8| format!("{} {first}{a}:0.35 {second}{}:1", a % 2, 8 + b);
        site.write("data", records(1, 4000, line));
        train(&site, "--data data --test data", "").succeeds();
        assert_eq!(auc(&site, "j"), 1.0);
        site.digest("checkpoints")
    });
    assert_eq!(digests[0], digests[1]);
}

#[test]
fn without_a_header_the_label_must_be_named_if_two_columns_could_be_it() {
    let site = Site::new();
    site.write("data", records(1, 2000, |a, b| format!("{},c{a},{}", a % 2, b % 2)));
    train(&site, "--data data", "")
        .exits(1, "column 1 or 3 could be the label; say which with --label");
    train(&site, "--data data --test data --label 1", "").succeeds();
    assert_eq!(auc(&site, "j"), 1.0);
}

#[test]
fn numbers_for_people_are_refused_and_separators_at_the_ends_of_lines_change_nothing() {
    let site = Site::new();
    let run = |header: &str, end: &str, last: &str| {
        let lines = records(1, 1500, |a, b| format!("{a}.5\t{}\tc{b}{end}", a % 2));
        site.write("data", format!("price\tlabel\tcity{header}\n{lines}{last}\t1\tc1{end}\n"));
        train(&site, "--data data", "")
    };
    run("", "", "5").succeeds();
    let clean = site.digest("checkpoints");
    for (header, end) in [("\t", "\t"), ("", "\t"), ("\t", "")] {
        run(header, end, "5").succeeds();
        assert_eq!(site.digest("checkpoints"), clean, "{header:?} {end:?}");
    }
    for value in ["1,138.84", "1.138,84", "$5"] {
        run("", "", value)
            .exits(1, &format!("data:1502: {value:?} in column `price` is no plain number"));
    }
}

/// The fixture has an `fm` model after one epoch, and its data. The figures are its own version's.
#[test]
fn a_model_without_a_record_of_its_columns_scores_the_same_and_trains_on() {
    let (site, fixture) = (Site::new(), in_repository("tests/fixtures/released/train-1.tar.gz"));
    let archive = flate2::read::GzDecoder::new(File::open(fixture).unwrap());
    tar::Archive::new(archive).unpack(site.path(".")).unwrap();
    let run = |data: &str, epochs: u32, flags: &str| {
        let model = "--categorical item --model fm --factors 2 --batch-size 50";
        train(&site, &format!("--data {data} --test test.csv {model} --epochs {epochs}"), flags)
            .succeeds();
        site.json("status j")["metrics"]["logloss"].as_f64().unwrap()
    };
    assert!((run("train.csv", 1, "--resume old") - 0.5887148288523966).abs() < 1e-9);
    site.sateen("predict old --data test.csv").exits(2, "resume such a model once");
    assert_contains(site.sateen("predict checkpoints --data test.csv").err, "log loss 0.5887");
    assert!((run("train.csv", 2, "--resume old") - 0.5177324235059085).abs() < 1e-9);
    let digest = "sha256:a9d1f216fbd5ff4797a851685eaa7ca696d0c5f35511037901cf01ba07796c40";
    assert_eq!(site.digest("checkpoints"), digest);

    // From now on, the model knows its columns by their names.
    let text = std::fs::read_to_string(site.path("train.csv")).unwrap();
    let turn = |line: &str| line.split_once(',').map(|(age, rest)| format!("{rest},{age}\n"));
    site.write("turned.csv", String::from_iter(text.lines().filter_map(turn)));
    let turned = run("turned.csv", 1, "--resume checkpoints");
    assert_eq!(turned, run("train.csv", 2, "--warm-start old"));
    assert!(turned < 0.51, "{turned}");

    // With pieces, a trainer opens the files before it knows that the model has no record.
    run("train.csv --pieces", 1, "--warm-start old");
    let rows = |dir| {
        site.json(&format!("checkpoint inspect {dir}"))["parameters"]["linear"]["shape"].clone()
    };
    assert_eq!(rows("checkpoints"), rows("old"));
}
