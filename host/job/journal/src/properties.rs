//! Journals, on seeded input.

use std::collections::BTreeMap;
use std::iter;

use sateen_cases::{Case, check, scratch};

use super::*;

type Entry = BTreeMap<String, u64>;

fn entry(case: &mut Case) -> Entry {
    case.list(1..3, |it| (it.text(), it.number())).into_iter().collect()
}

fn read_all(mut reader: JournalReader) -> Vec<Entry> {
    iter::from_fn(|| reader.read()).collect()
}

#[test]
fn a_journal_is_read_back_whatever_lies_beside_it() {
    check(200, |case| {
        let (folder, entries) = (scratch(), case.list(..20, entry));
        let path = folder.path().join("log");
        let rotation = Rotation { file_bytes: case.u64(1..300), files: 1000 };
        let mut writer = JournalWriter::open(&path, rotation).unwrap();
        entries.iter().for_each(|entry| writer.append(entry).unwrap());
        let stray = case.text_of("0+", 1..2) + &case.text_of("019a", ..3);
        fs::write(path.with_extension(stray), "").unwrap();
        assert_eq!(read_all(JournalReader::new(&path)), entries);
        assert!(
            entries.ends_with(&read_all(JournalReader::recent(&path, case.u64(..500)).unwrap()))
        );
    });
}

#[test]
fn damage_to_a_journal_costs_no_line_that_is_written_after_it() {
    let folder = scratch();
    let path = folder.path().join("log");
    let append = |entries: &[Entry]| {
        let mut writer = JournalWriter::open(&path, Rotation::default()).unwrap();
        entries.iter().for_each(|entry| writer.append(entry).unwrap());
    };
    check(300, |case| {
        append(&case.list(..4, entry));
        fs::write(&path, case.damage(&fs::read(&path).unwrap())).unwrap();
        let later = case.list(1..3, entry);
        append(&later);
        assert!(read_all(JournalReader::new(&path)).ends_with(&later));
        fs::remove_file(&path).unwrap();
    });
}
