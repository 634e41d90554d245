//! Log levels, the store's paths and 16-bit values, on seeded input.

use sateen_cases::{Case, check};

use crate::store::{check_path, split_path};
use crate::{Level, Levels, Precision};

#[test]
fn log_levels_are_read_as_they_are_shown() {
    use Level::*;
    let level = |case: &mut Case| case.pick(&[Error, Warn, Info, Debug, Trace]);
    check(2000, |case| {
        let loggers = case.list(..4, |it| (it.name(), level(it))).into_iter().collect();
        let levels = Levels { default: level(case), loggers };
        assert_eq!(levels.to_string().parse(), Ok(levels.clone()));
        match case.damage_text(&levels.to_string()).parse::<Levels>() {
            Ok(other) => assert_eq!(other.to_string().parse(), Ok(other)),
            Err(why) => assert!(why.ends_with("is not error, warn, info, debug or trace")),
        }
    });
}

#[test]
fn a_path_that_passes_is_made_of_plain_names_up_to_the_root() {
    check(2000, |case| {
        let whole = String::from_iter(case.list(1..5, |it| format!("/{}", it.name())));
        assert_eq!(check_path(&whole), Ok(()));
        let other = case.damage_text(&whole);
        let mut path = &other[..];
        while check_path(&other).is_ok() && path != "/" {
            let (parent, name) = split_path(path).unwrap();
            assert!(![".", ".."].contains(&name) && !name.contains(char::is_control));
            assert_eq!(format!("{}/{name}", parent.strip_suffix('/').unwrap_or(parent)), path);
            assert_eq!(check_path(parent), Ok(()));
            path = parent;
        }
    });
}

#[test]
fn bytes_are_decoded_only_if_they_are_whole_values_and_encode_to_the_same() {
    check(2000, |case| {
        let precision = case.pick(&[Precision::Float32, Precision::Float16, Precision::Bfloat16]);
        let words = case.list(1..9, |it| it.u32(..));
        let bytes = &bytemuck::cast_slice(&words)[..case.usize(..=words.len() * 4)];
        let values = precision.decode(bytes);
        assert_eq!(values.is_some(), bytes.len().is_multiple_of(precision.bytes()));
        if let Some(values) = values.filter(|values| crate::all_finite(values)) {
            assert_eq!(bytemuck::cast_slice::<_, u8>(&precision.encode(&values)), bytes);
        }
    });
}
