use std::fs;
use std::io::Write;

use encoding_rs::{SHIFT_JIS, WINDOWS_1252};
use flate2::Compression;
use flate2::write::GzEncoder;
use tempfile::NamedTempFile;

use super::*;
use sateen_cases::{Case, check};

fn saved(bytes: &[u8]) -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    file
}

fn read(bytes: &[u8], encoding: Option<&'static Encoding>) -> Result<String, String> {
    let mut text = Text::open(saved(bytes).path(), encoding).map_err(|it| it.to_string())?;
    let (mut line, mut all) = (Vec::new(), String::new());
    while text.read_line(&mut line).map_err(|error| error.to_string())? {
        all.extend([str::from_utf8(&line).unwrap(), "\n"]);
    }
    Ok(all)
}

fn document(bytes: &[u8]) -> Result<String, String> {
    let file = saved(bytes);
    let path = file.path().display().to_string();
    read_document(file.path(), "file").map_err(|error| error.to_string().replace(&path, "file"))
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

fn in_any_unicode(case: &mut Case, text: &str) -> Vec<u8> {
    let text = text.replace('\n', case.pick(&["\n", "\r\n", "\r"]));
    let marked = format!("\u{feff}{text}");
    match case.u8(..4) {
        0 => text.into_bytes(),
        1 => marked.into_bytes(),
        2 => marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        _ => marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    }
}

fn in_any_form(case: &mut Case, text: &str) -> Vec<u8> {
    let bytes = in_any_unicode(case, text);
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
        assert!(read(&in_any_form(case, &text), None).as_ref() == Ok(&text));
        assert!(document(&in_any_unicode(case, &text)) == Ok(text));
    });
}

#[test]
fn a_named_encoding_holds_unless_the_file_has_a_byte_order_mark() {
    let marked = "\u{feff}5 €";
    let utf16 = Vec::from_iter(marked.encode_utf16().flat_map(u16::to_le_bytes));
    for bytes in [&b"5 \x80"[..], &gzip(b"5 \x80"), marked.as_bytes(), &utf16] {
        assert_eq!(read(bytes, Some(WINDOWS_1252)).unwrap(), "5 €\n");
    }
    assert!(read(b"a\x81\n", Some(SHIFT_JIS)).unwrap_err().contains("is not Shift_JIS"));
}

#[test]
fn a_seek_finds_the_line_that_was_there_or_moves_nothing() {
    check(100, |case| {
        let text = lines(case);
        let file = saved(&in_any_form(case, &text));
        let (mut text, mut line, mut all) =
            (Text::open(file.path(), None).unwrap(), vec![], vec![]);
        while let (offset, true) = (text.offset(), text.read_line(&mut line).unwrap()) {
            all.push((offset, line.clone()));
        }
        let (offset, expected) = &all[case.usize(..all.len())];
        let has_moved = text.seek(*offset).unwrap();
        text.read_line(&mut line).unwrap();
        assert_eq!(line, if has_moved { &expected[..] } else { &[] });
    });
}

#[test]
fn a_cut_or_damaged_archive_is_never_another_text() {
    check(150, |case| {
        let text = lines(case);
        let mut packed = gzip(text.as_bytes());
        let at = case.usize(2..packed.len());
        assert!(read(&packed[..at], None).unwrap_err().contains("gzip data is cut off"));
        packed[at] ^= case.u8(1..);
        assert!(read(&packed, None).ok().is_none_or(|read| read == text));
    });
}

#[test]
fn bytes_that_are_not_utf_8_are_an_error() {
    for bytes in [&b"a\nCaf\xe9"[..], b"\xef\xbb\xbfa\n\xe9", b"a\0,\0b\0", b"PK\x03\x04\x14\0"] {
        assert!(read(bytes, None).unwrap_err().contains("is not UTF-8"), "{bytes:?}");
    }
    assert!(
        document(b"a\r\nb\rCaf\xe9\n").unwrap_err().starts_with("file:3: this line is not UTF-8")
    );
    assert!(document(&gzip(b"a")).unwrap_err().starts_with("file:1: this line is not UTF-8"));
}

#[test]
fn a_document_has_a_limit() {
    let full = "#\n".repeat(1 << 19);
    assert_eq!(document(full.as_bytes()).unwrap().len(), 1 << 20);
    let over = document(format!("{full}#").as_bytes());
    assert_eq!(over.unwrap_err(), "file: a file can hold at most 1 MiB");
}
