//! Job files and training files, as people save them.

use std::io::Write;
use std::sync::Arc;

use flate2::write::GzEncoder;
use parquet::basic::Compression;
use parquet::data_type::Int32Type;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::SerializedFileWriter;
use parquet::schema::parser::parse_message_type;

use crate::harness::{Site, assert_contains};
use crate::tools::train::train;

type Record = [i32; 3];

fn records() -> Vec<Record> {
    let mut random = fastrand::Rng::with_seed(1);
    let pairs = (0..2500).map(|_| (random.i32(0..8), random.i32(0..8)));
    pairs.map(|(a, b)| [a, b, i32::from(a > b)]).collect()
}

fn csv(records: &[Record]) -> String {
    let lines = records.iter().map(|[a, b, label]| format!("{a},{b},{label}\n"));
    format!("a,b,label\n{}", String::from_iter(lines))
}

pub(crate) fn utf16(text: &str) -> Vec<u8> {
    let text = format!("\u{feff}{}", text.replace('\n', "\r\n"));
    text.encode_utf16().flat_map(u16::to_le_bytes).collect()
}

pub(crate) fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

pub(crate) fn parquet(records: &[Record]) -> Vec<u8> {
    let schema = "message m { required int32 a; required int32 b; required int32 label; }";
    let schema = Arc::new(parse_message_type(schema).unwrap());
    let properties = WriterProperties::builder().set_compression(Compression::SNAPPY).build();
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, properties.into()).unwrap();
    for records in records.chunks(400) {
        let mut group = writer.next_row_group().unwrap();
        for at in 0..3 {
            let values = Vec::from_iter(records.iter().map(|record| record[at]));
            let mut column = group.next_column().unwrap().unwrap();
            column.typed::<Int32Type>().write_batch(&values, None, None).unwrap();
            column.close().unwrap();
        }
        group.close().unwrap();
    }
    writer.into_inner().unwrap()
}

#[test]
fn parts_in_several_forms_train_the_model_of_the_clean_file_also_over_a_resume() {
    let (site, records) = (Site::new(), records());
    site.write("clean.csv", csv(&records));
    let exported = format!("Sales,,\n,,\n{}", csv(&records[..333]).to_uppercase());
    site.write("part-1.txt", utf16(&exported.replace(',', "\t")));
    site.write("part-2.csv.gz", gzip(&csv(&records[333..1500])));
    site.write("last.parquet", parquet(&records[1500..]));
    for (pieces, flags) in [("", ""), (" --pieces", "--set groups.workers.instances=1")] {
        let run = |files: &str, epochs: u32, resume: &str| {
            let arguments = format!("{files} --batch-size 100 --epochs {epochs}{pieces}");
            train(&site, &arguments, &format!("{flags} {resume}"))
        };
        run("--data clean.csv", 2, "").succeeds();
        let clean = site.digest("checkpoints");
        let parts = "--data part-* --data last.parquet --test *.parquet --test part-2.csv.gz";
        run(parts, 1, "").succeeds();
        let resumed = run(parts, 2, "--resume checkpoints");
        assert_contains(&resumed.err, "on 2167 records");
        resumed.succeeds();
        assert_eq!(site.digest("checkpoints"), clean);
    }
}

#[test]
fn a_file_that_cannot_be_read_fails_the_job_with_the_cause() {
    let (site, records) = (Site::new(), records());
    site.write("a.csv", csv(&records));
    site.write("b.csv", "a,c,label\n1,2,1\n");
    site.write("cut", &parquet(&records)[..1000]);
    site.write("book.xlsx", b"PK\x03\x04\x14\0");
    site.write("words.csv", "a,b,label\n1,2,yes\n2,1,no\n");
    for (arguments, message) in [
        ("--data a.csv --test b.csv", "b.csv: it lacks the column `b`"),
        ("--data words.csv --test a.csv --positive yes", "a.csv: no label matches --positive"),
        ("--data a.csv --test *.tsv", "*.tsv: no file matches this pattern"),
        ("--data cut --format parquet", "cut: the Parquet file is damaged: its end is cut off"),
        ("--data book.xlsx", "book.xlsx:1: this line is not UTF-8 text"),
    ] {
        train(&site, arguments, "").exits(1, message);
    }
}

/// For a text that has no letter beyond the first 256.
fn windows_1252(text: &str) -> Vec<u8> {
    text.chars().map(|letter| letter as u8).collect()
}

#[test]
fn a_training_file_that_is_not_utf_8_needs_its_encoding_named() {
    let (site, text) = (Site::new(), "city,label\nBern,0\nZürich,1\nGenève,0\n");
    site.write("plain", text);
    site.write("windows", windows_1252(text));
    site.write("marked", format!("\u{feff}{text}"));
    let refusal = train(&site, "--data windows", "").exits(1, "windows:3: this line is not UTF-8");
    assert_contains(refusal, "--encoding");
    train(&site, "--data plain plain", "").succeeds();
    let plain = site.digest("checkpoints");
    train(&site, "--data windows marked --encoding windows-1252", "").succeeds();
    assert_eq!(site.digest("checkpoints"), plain);
    site.sateen("train --data plain --encoding klingon").exits(2, "such as windows-1252");
}

#[test]
fn a_job_file_follows_its_byte_order_mark_and_is_otherwise_utf_8() {
    let site = Site::new();
    let text = "name = 'j'\n[groups.w]\ncommand = ['sh', '-c', '''\necho Café >said\n''']\n";
    for bytes in [utf16(text), format!("\u{feff}{text}").into_bytes()] {
        site.write("said", "");
        site.write("job.toml", bytes);
        site.sateen("run job.toml").succeeds();
        assert_eq!(std::fs::read_to_string(site.path("said")).unwrap(), "Café\n");
    }
    for (bytes, message) in [
        (utf16(&format!("{text}instanses = 2")), "job.toml:6: unknown key"),
        (windows_1252(text), "job.toml:4: this line is not UTF-8"),
        (gzip(text), "job.toml:1: this line is not UTF-8"),
        ("\n".repeat(2 << 20).into_bytes(), "a job file can hold at most 1 MiB"),
    ] {
        site.write("job.toml", bytes);
        site.sateen("check job.toml").exits(2, message);
    }
}
