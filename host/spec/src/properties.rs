//! Settings, and the files of a job's state, on seeded input.

use std::collections::BTreeMap;
use std::{fs, iter};

use sateen_model::Setting;
use sateen_property::{Case, check, scratch};

use crate::{
    Hidden, JournalReader, JournalWriter, Rotation, Secrets, Token, parse_setting, read_versioned,
    write_versioned,
};

type Entry = BTreeMap<String, u64>;

fn entry(case: &mut Case) -> Entry {
    case.list(1..3, |it| (it.text(), it.number())).into_iter().collect()
}

fn read_all(mut reader: JournalReader) -> Vec<Entry> {
    iter::from_fn(|| reader.read()).collect()
}

#[test]
fn a_setting_is_read_as_toml_writes_it() {
    let quoted = |text: &str| {
        format!("\"{}\"", String::from_iter(text.chars().map(|it| format!("\\U{:08x}", it as u32))))
    };
    check(2000, |case| {
        let (flag, whole, text) =
            (case.bool(), case.number() as i64, case.text().replace('\0', ""));
        let numbers = case.list(1..4, |it| (it.f64() - 0.5) * 10f64.powi(it.i32(-300..300)));
        let (setting, written) = case.pick(&[
            (Setting::Boolean(flag), flag.to_string()),
            (Setting::Integer(whole), whole.to_string()),
            (Setting::Number(numbers[0]), format!("{:?}", numbers[0])),
            (Setting::Text(text.clone()), quoted(&text)),
            (Setting::Numbers(numbers.clone()), format!("{numbers:?}")),
            (Setting::Texts(vec![text.clone()]), format!("[{}]", quoted(&text))),
            (
                Setting::Table([("k".into(), text.clone())].into()),
                format!("{{k={}}}", quoted(&text)),
            ),
        ]);
        assert_eq!(parse_setting(&written), Some(setting));
        assert!(parse_setting(&case.damage_text(&written)).is_none_or(|it| it.is_finite()));
        assert_eq!(parse_setting(&case.pick(&["[", "{a="]).repeat(case.usize(1..2000))), None);
    });
}

#[test]
fn a_token_or_a_stored_file_is_read_back_or_refused_by_name() {
    let folder = scratch();
    let path = folder.path().join("file");
    let is_named = |error: std::io::Error| error.to_string().contains(path.to_str().unwrap());
    check(300, |case| {
        let digits = hex::encode(case.bytes(32..33));
        fs::write(&path, &digits).unwrap();
        assert_eq!(Token::read(&path).unwrap().text(), digits);
        let other = case.damage_text(&digits);
        fs::write(&path, &other).unwrap();
        assert!(
            Token::read(&path).map_or_else(is_named, |it| it.text() == other.trim().to_lowercase())
        );

        let content = entry(case);
        write_versioned(&path, &content).unwrap();
        assert_eq!(read_versioned::<Entry>(&path).unwrap(), content);
        fs::write(&path, case.damage(&fs::read(&path).unwrap())).unwrap();
        assert!(read_versioned::<Entry>(&path).err().is_none_or(is_named));
    });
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

#[test]
fn no_line_of_any_secret_that_was_ever_set_is_shown() {
    check(100, |case| {
        let folder = scratch();
        let (secrets, mut lines) = (Secrets::at(folder.path()), Vec::new());
        let mut hidden = Hidden::in_file(secrets.hidden_file());
        secrets.create().unwrap();
        for _ in 0..4 {
            let value = case.list(1..3, |it| it.text_of("XYé", 4..9));
            secrets
                .set(case.pick(&["a", "b"]), value.join(case.pick(&["\n", " \r\n"])).as_bytes())
                .unwrap();
            lines.extend(value);
            let harmless = case.text().replace('é', "").into_bytes();
            let mut text = harmless.clone();
            hidden.hide(&mut text);
            assert_eq!(text, harmless);

            let text = String::from_iter(case.list(1..5, |it| it.pick(&lines) + &it.text()));
            let mut text = case.damage(text.as_bytes());
            hidden.hide(&mut text);
            let text = String::from_utf8_lossy(&text);
            assert!(!lines.iter().any(|line| text.contains(line)), "{text}");
        }
    });
}
