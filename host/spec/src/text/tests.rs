use std::fs;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::NamedTempFile;

use super::*;
use sateen_property::{Case, check};

fn saved(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

fn read(bytes: &[u8]) -> Result<String, String> {
    read_document(saved(bytes).path(), "file").map_err(|error| error.to_string())
}

fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// Lines that Windows-1252 can hold. Some texts are longer than the buffer.
fn lines(case: &mut Case) -> String {
    let words = ["a", "1,5", " ", "\t", "\"", "Zürich", "5 €", "façade", "\n"];
    let count = case.pick(&[1, 20, 40_000]);
    format!("x\n{}y\n", String::from_iter((0..count).map(|_| case.pick(&words))))
}

fn in_any_form(case: &mut Case, text: &str) -> Vec<u8> {
    let text = text.replace('\n', case.pick(&["\n", "\r\n", "\r"]));
    let marked = format!("\u{feff}{text}");
    let bytes = match case.u8(..5) {
        0 => text.into_bytes(),
        1 => marked.into_bytes(),
        2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        3 => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        _ => WINDOWS_1252.encode(&text).0.into_owned(),
    };
    let (first, second) = bytes.split_at(case.usize(..=bytes.len()));
    match case.u8(..4) {
        0 => gzip(&bytes),
        1 => [gzip(first), gzip(second)].concat(),
        _ => bytes,
    }
}

#[test]
fn a_text_reads_the_same_in_every_form() {
    check(150, |case| {
        let text = lines(case);
        assert!(read(&in_any_form(case, &text)) == Ok(text));
    });
}

#[test]
fn a_seek_finds_the_line_that_was_there_or_moves_nothing() {
    check(100, |case| {
        let text = lines(case);
        let file = saved(&in_any_form(case, &text));
        let (mut text, mut line, mut all) = (Text::open(file.path()).unwrap(), vec![], vec![]);
        while let (offset, 1..) = (text.offset(), text.read_line(&mut line, 1000).unwrap()) {
            all.push((offset, line.clone()));
        }
        let (offset, expected) = &all[case.usize(..all.len())];
        let has_moved = text.seek(*offset).unwrap();
        text.read_line(&mut line, 1000).unwrap();
        assert_eq!(line, if has_moved { &expected[..] } else { &[] });
    });
}

#[test]
fn a_cut_or_damaged_archive_is_never_another_text() {
    check(150, |case| {
        let text = lines(case);
        let mut packed = gzip(text.as_bytes());
        let at = case.usize(2..packed.len());
        assert!(read(&packed[..at]).unwrap_err().contains("gzip data is cut off"));
        packed[at] ^= case.u8(1..);
        assert!(read(&packed).ok().is_none_or(|read| read == text));
    });
}

#[test]
fn any_bytes_give_utf_8_or_an_error() {
    check(500, |case| {
        let starts = [&b""[..], b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf", b"\x1f\x8b\x08\0"];
        let mut bytes = case.pick(&starts).to_vec();
        bytes.extend((0..case.usize(..300)).map(|_| case.u8(..)));
        let (Ok(mut text), mut line) = (Text::open(saved(&bytes).path()), vec![]) else { return };
        while let Ok(1..) = text.read_line(&mut line, 1000) {
            assert!(str::from_utf8(&line).is_ok());
        }
    });
}

#[test]
fn what_is_no_text_is_named() {
    let tar = [&b"a.csv"[..], &[0; 252], b"ustar\x0000"].concat();
    let cases = [
        (&b"PK\x03\x04"[..], "it is a zip archive or a spreadsheet"),
        (b"BZh91AY&SY", "bzip2"),
        (b"\xfd7zXZ\0", "xz"),
        (b"\x28\xb5\x2f\xfd", "zstd"),
        (b"a\0,\0b\0", "UTF-16 text without a byte-order mark"),
        (b"\xff\xfe\0\0a\0\0\0", "UTF-32"),
        (&gzip(&tar), "what gzip holds is a tar archive"),
    ];
    for (bytes, expected) in cases {
        let message = read(bytes).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
    assert!(read(b"PK,BZh,PAR1\n").is_ok());
}

#[test]
fn the_limit_of_a_document_holds_after_unpacking() {
    let full = "#\n".repeat(1 << 19);
    assert_eq!(read(full.as_bytes()).unwrap().len(), 1 << 20);
    let over = gzip(format!("{full}#").as_bytes());
    assert_eq!(read(&over).unwrap_err(), "a file can hold at most 1 MiB");
}
