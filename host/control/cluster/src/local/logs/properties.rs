//! The cutting of output into lines, on seeded input.

use std::{fs, iter};

use sateen_cases::{Case, check, scratch};
use sateen_wire::block_on;

use super::*;

fn recorded(output: &[u8], secrets: &[String]) -> Vec<String> {
    let folder = scratch();
    let [log, hidden] = ["log", "hidden"].map(|name| folder.path().join(name));
    fs::write(&hidden, secrets.join("\n")).unwrap();
    let recorder = Recorder::open(&log, Rotation::default(), &hidden).unwrap();
    block_on(Arc::new(recorder).record(output, Stream::Stdout)).unwrap();
    let mut reader = JournalReader::new(&log);
    iter::from_fn(|| reader.read::<LogLine>()).map(|line| line.text).collect()
}

/// It ends just before the place where a line is cut.
fn padding(case: &mut Case) -> String {
    "-".repeat(case.usize(1..3) * MAX_LINE_BYTES as usize - case.usize(..24))
}

#[test]
fn lines_are_kept_as_they_are_and_long_ones_are_cut_between_letters() {
    check(150, |case| {
        let lines = case.list(..5, |it| it.text().replace(['\r', '\n'], ""));
        let output =
            String::from_iter(lines.iter().map(|it| it.clone() + case.pick(&["\n", "\r\n"])));
        assert_eq!(recorded(output.as_bytes(), &[]), lines);
        assert!(recorded(&case.damage(output.as_bytes()), &[]).iter().all(|it| !it.contains('\n')));

        let long = padding(case) + &case.text_of("aé→🙂\r", ..30) + ".";
        let pieces = recorded(long.as_bytes(), &[]);
        assert_eq!(pieces.concat().trim_start_matches('-'), long.trim_start_matches('-'));
        assert_eq!(pieces.concat().len(), long.len());
        assert!(pieces.iter().all(|piece| piece.len() <= MAX_LINE_BYTES as usize + 4));
    });
}

#[test]
fn a_line_that_is_cut_hides_what_a_whole_one_would() {
    check(150, |case| {
        // A renewed secret can begin with its last value.
        let first = case.text_of("XYé", 4..9);
        let secrets = [first.clone() + &case.text_of("XYé", 1..9), first];
        let text = String::from_iter(case.list(1..4, |it| it.pick(&secrets) + " "));
        let whole = recorded(text.as_bytes(), &secrets).concat();
        assert_eq!(whole.replace("[secret] ", ""), "");
        let cut = recorded((padding(case) + &text).as_bytes(), &secrets).concat();
        assert_eq!(cut.trim_start_matches('-'), whole);
    });
}

#[test]
fn a_line_of_16_kib_is_whole_and_a_longer_one_is_cut() {
    for (bytes, pieces) in [(16_384, &[16_384][..]), (16_385, &[16_384, 1])] {
        let lines = recorded(("-".repeat(bytes) + "\n").as_bytes(), &[]);
        assert_eq!(Vec::from_iter(lines.iter().map(String::len)), pieces);
    }
}
