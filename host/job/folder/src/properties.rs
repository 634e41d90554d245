//! The files of a job's state, on seeded input.

use std::collections::BTreeMap;
use std::fs;

use sateen_cases::{check, scratch};
use sateen_credentials::Token;

use crate::{read_versioned, write_versioned};

type Entry = BTreeMap<String, u64>;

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

        let content = Entry::from_iter(case.list(1..3, |it| (it.text(), it.number())));
        write_versioned(&path, &content).unwrap();
        assert_eq!(read_versioned::<Entry>(&path).unwrap(), content);
        fs::write(&path, case.damage(&fs::read(&path).unwrap())).unwrap();
        assert!(read_versioned::<Entry>(&path).err().is_none_or(is_named));
    });
}
