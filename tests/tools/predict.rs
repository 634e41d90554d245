//! `sateen predict`.

use crate::harness::{Outcome, Site, assert_contains};
use crate::tools::files::{gzip, parquet, utf16};
use crate::tools::train::{auc, records, train};

fn predict(site: &Site, name: &str, content: impl AsRef<[u8]>) -> Outcome {
    site.write(name, content);
    site.sateen(&format!("predict checkpoints --data {name}"))
}

/// One in eight labels is wrong, so that the AUC is no round number.
fn label(a: u8, b: u8) -> u8 {
    u8::from((a > b) != ((a + 3 * b).is_multiple_of(8)))
}

fn lines(line: impl Fn(u8, u8) -> String) -> String {
    records(2, 1500, line)
}

#[test]
fn every_form_of_a_file_gives_the_same_lines_and_they_have_the_auc_of_the_training() {
    let site = Site::new();
    let whole = |a, b| format!("{},{a},c{b},{}", label(a, b), 7 * a + b);
    site.write("train.csv", format!("clicked,a,b,id\n{}", records(1, 3000, whole)));
    site.write("test.csv", format!("clicked,a,b,id\n{}", lines(whole)));
    train(&site, "--data train.csv --test test.csv --label clicked --ignore id --model fm", "")
        .succeeds();

    let outcome = site.sateen("predict checkpoints --data test.csv");
    assert_contains(&outcome.err, &format!("AUC {:.4}", auc(&site, "j")));
    let printed = outcome.succeeds();
    let labels = lines(|a, b| label(a, b).to_string());
    let of = |wanted: &str| {
        let own = printed.lines().zip(labels.lines()).filter(|it| it.1 == wanted);
        Vec::from_iter(own.map(|it| it.0.parse::<f64>().unwrap()))
    };
    let (clicks, others) = (of("1"), of("0"));
    let wins = |click: &f64| {
        others.iter().map(|it| f64::from(click.total_cmp(it) as i8 + 1) / 2.0).sum::<f64>()
    };
    let own = clicks.iter().map(wins).sum::<f64>() / (clicks.len() * others.len()) as f64;
    assert!(clicks.len() + others.len() == 1500 && (own - auc(&site, "j")).abs() < 1e-12);

    let unlabelled = format!("B;other;A\n{}", lines(|a, b| format!("c{b};x;{a}")));
    let forms = [
        unlabelled.clone().into_bytes(),
        utf16(&unlabelled),
        gzip(&unlabelled),
        format!("a,b,clicked\n{}", lines(|a, b| format!("{a},c{b},?"))).into(),
        lines(whole).into(),
        lines(|a, b| format!("{a}\tc{b}\t5")).into(),
        lines(|a, b| format!("{a},c{b},5,")).into(),
    ];
    for (number, form) in forms.iter().enumerate() {
        assert!(predict(&site, &format!("form-{number}"), form).succeeds() == printed, "{number}");
    }

    predict(&site, "x.csv", "a,id\n1,2\n").exits(2, "x.csv: it lacks the column `b`");
    predict(&site, "x.csv", "x,y,z\n1,c2,3\n").exits(2, "x.csv: it lacks the column `a`");
    predict(&site, "x.csv", "1,c2\n").exits(2, "it has 2 columns");
    predict(&site, "x.csv", "77,1,c2,3\n78,1,c2,3\n").exits(2, "column 1 is not their label");
    predict(&site, "x.svm", "1 3:1\n").exits(2, "the model was trained on columns");
    let torn = predict(&site, "x.csv", "a,b\n1,c2\n1,c2,3,4\n1,c2\n1,c3\n");
    assert_contains(&torn.err, "x.csv:3: expected 2 fields");
    let torn = torn.succeeds();
    let [first, "nan", third, _] = Vec::from_iter(torn.lines())[..] else { panic!("{torn}") };
    assert_eq!(first, third);
    let blank = predict(&site, "x.csv", "a,b\n1,c2\n,\n\n1,c3\n").succeeds();
    assert_eq!(Vec::from_iter(blank.lines().map(|it| it == "nan")), [false, true, false]);
    predict(&site, "x.csv", "c2,7,1\nc3,7,0\n").exits(2, "the model takes `a` for numbers");
    site.sateen("predict nowhere --data test.csv").exits(2, "nowhere");
}

#[test]
fn a_record_that_is_fuller_than_the_first_is_no_header() {
    let site = Site::new();
    site.write("train.csv", records(1, 300, |a, b| format!("{},u{a},a{b},x", label(a, b))));
    train(&site, "--data train.csv --label 1", "").succeeds();
    let printed = predict(&site, "x.csv", "u1,,x\nu2,a9,y\nu3,a7,z\n").succeeds();
    assert_eq!(printed.lines().count(), 3);
}

#[test]
fn parquet_libsvm_and_a_single_column_need_no_label() {
    let site = Site::new();
    let rows = Vec::from_iter((0..640).map(|it| [it % 8, it / 8 % 8, i32::from(it % 8 > 3)]));
    let text =
        |line: fn(&[i32; 3]) -> String| String::from_iter(rows.iter().map(|it| line(it) + "\n"));
    let cases = [
        (parquet(&rows), format!("b,a\n{}", text(|[a, b, _]| format!("{b},{a}")))),
        (
            text(|[a, b, it]| format!("{it} {a}:1 1{b}:0.5")).into(),
            text(|[a, b, _]| format!("{a}:1 1{b}:0.5")),
        ),
        (text(|[a, _, it]| format!("c{a},{it}")).into(), text(|[a, ..]| format!("c{a}"))),
    ];
    for (labelled, unlabelled) in cases {
        site.write("data", &labelled);
        train(&site, "--data data --batch-size 16", "").succeeds();
        let outcome = site.sateen("predict checkpoints --data data");
        assert_contains(&outcome.err, "AUC 1.0000");
        assert!(outcome.succeeds() == predict(&site, "new", unlabelled).succeeds());
    }
}
