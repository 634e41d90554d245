use std::fs;
use std::io::Write;

use fastrand::Rng;
use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::NamedTempFile;

use super::*;
use crate::seeded::{for_seeds, pick};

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
fn lines(random: &mut Rng) -> String {
    let words = ["a", "1,5", " ", "\t", "\"", "Zürich", "5 €", "façade", "\n"];
    let count = pick(random, &[1, 20, 40_000]);
    format!("x\n{}y\n", String::from_iter((0..count).map(|_| pick(random, &words))))
}

fn in_any_form(random: &mut Rng, text: &str) -> Vec<u8> {
    let text = text.replace('\n', pick(random, &["\n", "\r\n", "\r"]));
    let marked = format!("\u{feff}{text}");
    let bytes = match random.u8(..5) {
        0 => text.into_bytes(),
        1 => marked.into_bytes(),
        2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        3 => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
        _ => WINDOWS_1252.encode(&text).0.into_owned(),
    };
    let (first, second) = bytes.split_at(random.usize(..=bytes.len()));
    match random.u8(..4) {
        0 => gzip(&bytes),
        1 => [gzip(first), gzip(second)].concat(),
        _ => bytes,
    }
}

#[test]
fn a_text_reads_the_same_in_every_form() {
    for_seeds(150, |random| {
        let text = lines(random);
        assert!(read(&in_any_form(random, &text)) == Ok(text));
    });
}

#[test]
fn a_seek_finds_the_line_that_was_there_or_moves_nothing() {
    for_seeds(100, |random| {
        let text = lines(random);
        let file = saved(&in_any_form(random, &text));
        let (mut text, mut line, mut all) = (Text::open(file.path()).unwrap(), vec![], vec![]);
        while let (offset, 1..) = (text.offset(), text.read_line(&mut line, 1000).unwrap()) {
            all.push((offset, line.clone()));
        }
        let (offset, expected) = &all[random.usize(..all.len())];
        let has_moved = text.seek(*offset).unwrap();
        text.read_line(&mut line, 1000).unwrap();
        assert_eq!(line, if has_moved { &expected[..] } else { &[] });
    });
}

#[test]
fn a_cut_or_damaged_archive_is_never_another_text() {
    for_seeds(150, |random| {
        let text = lines(random);
        let mut packed = gzip(text.as_bytes());
        let at = random.usize(2..packed.len());
        assert!(read(&packed[..at]).unwrap_err().contains("gzip data is cut off"));
        packed[at] ^= random.u8(1..);
        assert!(read(&packed).ok().is_none_or(|read| read == text));
    });
}

#[test]
fn any_bytes_give_utf_8_or_an_error() {
    for_seeds(500, |random| {
        let starts = [&b""[..], b"\xff\xfe", b"\xfe\xff", b"\xef\xbb\xbf", b"\x1f\x8b\x08\0"];
        let mut bytes = pick(random, &starts).to_vec();
        bytes.extend((0..random.usize(..300)).map(|_| random.u8(..)));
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
