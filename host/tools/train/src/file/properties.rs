//! What holds for any records, in any form.

use std::cell::Cell;
use std::fs;

use super::tests::{all, gzip, open_files};
use super::*;
use crate::parquet::tests::{Record, parquet, records};
use sateen_cases::{Case, check};

const HEADER: [&str; 3] = ["price", "city", "label"];

fn fields(record: &Record) -> [String; 3] {
    let price = record.price.map(|price| price.to_string()).unwrap_or_default();
    [price, record.city.unwrap_or_default().into(), record.label.to_string()]
}

fn line(fields: [String; 3], separator: &str, quotes_all: bool) -> String {
    let quote = |field: String| match quotes_all || field.contains(['"', ' ']) {
        true => format!("\"{}\"", field.replace('"', "\"\"")),
        false => field,
    };
    fields.map(quote).join(separator)
}

fn clean(records: &[Record]) -> Vec<u8> {
    let lines = records.iter().map(|record| line(fields(record), ",", false) + "\n");
    format!("{}\n{}", HEADER.join(","), String::from_iter(lines)).into_bytes()
}

/// As a spreadsheet or a script might save them.
fn in_any_form(case: &mut Case, records: &[Record]) -> Vec<u8> {
    if case.u8(..4) == 0 {
        return parquet(case, records);
    }
    let (separator, quotes_all) = (case.pick(&[",", ", ", ";", "\t", "|"]), case.bool());
    let (blank, mut lines) = (separator.repeat(2), Vec::new());
    if records.len() > 10 {
        lines.extend(case.bool().then(|| format!("Sales{}", case.pick(&["", &blank]))));
        lines.extend(case.bool().then(|| blank.clone()));
    }
    let name =
        |name: &str| if case.bool() { format!(" {} ", name.to_uppercase()) } else { name.into() };
    lines.push(line(HEADER.map(name), separator, quotes_all));
    for record in records {
        let mut fields = fields(record);
        if separator == ";" {
            fields[0] = fields[0].replace('.', ",");
        }
        lines.push(line(fields, separator, quotes_all));
        lines.extend((case.u8(..20) == 0).then(|| case.pick(&["", " ", &blank]).to_owned()));
    }
    let text = lines.join(case.pick(&["\n", "\r\n", "\r"]));
    let bytes = match case.u8(..3) {
        0 => text.into_bytes(),
        1 => format!("\u{feff}{text}").into_bytes(),
        _ => format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
    };
    if case.bool() { gzip(&bytes) } else { bytes }
}

/// Some records, and files that have them between them.
fn in_any_files(case: &mut Case) -> (Vec<Record>, Vec<Vec<u8>>) {
    let count = case.pick(&[3, 40, 1200]);
    let records = records(case, count);
    let mut cuts = Vec::from_iter((0..case.u8(..4)).map(|_| case.usize(..=count)));
    cuts.extend([0, count]);
    cuts.sort();
    let files = cuts.windows(2).map(|cut| in_any_form(case, &records[cut[0]..cut[1]])).collect();
    (records, files)
}

#[test]
fn records_give_the_same_features_in_any_files() {
    check(200, |case| {
        let (records, files) = in_any_files(case);
        let expected = all(&[clean(&records)]).unwrap();
        assert_eq!(expected.len(), records.len());
        assert!(all(&files).unwrap() == expected);
    });
}

#[test]
fn pieces_in_any_order_have_the_records_that_reading_on_finds() {
    check(100, |case| {
        let ((records, files), every) = (in_any_files(case), case.usize(1..400));
        let (mut file, _folder) = open_files(&files).unwrap();
        let next = |file: &mut DataFile| {
            let mut record = Examples::default();
            file.next(Some(&mut record)).unwrap().then(|| (file.reader.place(), record))
        };
        let expected = Vec::from_iter(std::iter::from_fn(|| next(&mut file)));
        assert_eq!(file.index(every as u64).unwrap(), records.len() as u64);
        for _ in 0..8 {
            let start = case.usize(..records.len()) / every * every;
            file.seek(start as u64).unwrap();
            for record in expected[start..].iter().take(every) {
                assert_eq!(next(&mut file).as_ref(), Some(record));
            }
        }
    });
}

#[test]
fn pieces_in_their_order_never_start_a_file_anew() {
    check(20, |case| {
        let records = records(case, 500);
        let (mut file, folder) = open_files(&[in_any_form(case, &records)]).unwrap();
        file.index(10).and_then(|_| file.seek(0)).unwrap();
        fs::remove_file(folder.path().join("0")).unwrap();
        for start in (0..500).step_by(10).filter(|_| case.bool()) {
            file.seek(start).unwrap();
            (0..10).for_each(|_| assert!(file.next(None).unwrap()));
        }
    });
}

#[test]
fn libsvm_lines_come_back_as_they_were_written() {
    check(200, |case| {
        let (mut text, mut expected) = (String::new(), Examples::default());
        for at in 0..case.u8(1..20) {
            let label = at == 0 || case.bool();
            text += case.pick(if label { &["1", "+1"] } else { &["0", "-1"] });
            text += case.pick(&["", " qid:7"]);
            for _ in 0..case.u8(1..6) {
                let (id, value) = (case.u64(..) >> case.u8(..64), case.f32() * 1e3 - 5e2);
                text += &format!("{}{id}:{value}", case.pick(&[" ", "\t", "  "]));
                expected.add_feature(id, value);
            }
            text += case.pick(&["\n", "\r\n", " # why\n", "\n\n# more\n"]);
            expected.end_record(label);
        }
        assert_eq!(all(&[text.into_bytes()]), Ok(expected));
    });
}

#[test]
fn any_text_gives_whole_records_or_an_error_that_names_a_file() {
    let good = ["1,a,1\n", "2,5;b;0\n", "1 3:1\n", "x,y,label\n"].map(str::as_bytes);
    let stray = [",", ";", "\t", "::", " ", "\"", "\n", "\r", "\0", "#", ":", "1e999", "é", "-"];
    let read = Cell::new(0);
    check(2000, |case| {
        let usual = case.pick(&good);
        let file = |_| {
            let part = |_| match case.u8(..10) {
                0 => vec![case.u8(..)],
                1 => case.pick(&good).to_vec(),
                2 | 3 => case.pick(&stray).as_bytes().to_vec(),
                _ => usual.to_vec(),
            };
            (0..12).flat_map(part).collect::<Vec<u8>>()
        };
        match all(&[0, 1].map(file)) {
            Ok(examples) => {
                assert_eq!(examples.records().last().unwrap().1.end, examples.ids.len());
                assert!(examples.values.iter().all(|value| value.is_finite()));
                read.set(read.get() + 1);
            }
            Err(message) => {
                let place = message.split_once("the first is ").map_or(&*message, |it| it.1);
                assert!(place.starts_with(['0', '1']), "{message}");
            }
        }
    });
    assert!(read.get() > 100);
}
