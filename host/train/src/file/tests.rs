use std::fs;

use super::*;

const CLEAN: &str = "31,red,1\n47,blue,0\n?,red,0\n";

/// Reads both files whole.
fn read(train: &str, test: &str, options: Files) -> std::result::Result<[Examples; 2], String> {
    let folder = tempfile::tempdir().unwrap();
    let paths = ["train", "test"].map(|name| folder.path().join(name));
    fs::write(&paths[0], train).and(fs::write(&paths[1], test)).unwrap();
    let options = Files { train: paths[0].clone(), test: Some(paths[1].clone()), ..options };
    let all = || {
        let (train, test) = DataFile::open(&options)?;
        let mut both = [Examples::default(), Examples::default()];
        for (mut file, into) in [train, test.unwrap()].into_iter().zip(&mut both) {
            while file.next(Some(into))? {}
        }
        Ok(both)
    };
    all().map_err(|error: Error| {
        error.to_string().replace(&format!("{}/", folder.path().display()), "")
    })
}

fn plain(text: &str) -> std::result::Result<Examples, String> {
    read(text, text, Files::default()).map(|[train, _]| train)
}

fn positive(value: &str) -> Files {
    Files { positive: Some(value.into()), ..Files::default() }
}

#[test]
fn the_same_records_give_the_same_features_however_they_are_written() {
    let clean = plain(CLEAN).unwrap();
    assert_eq!(clean.records().map(|(label, _)| label).collect::<Vec<_>>(), [true, false, false]);
    for text in [
        "age,colour,clicked\n31,red,1\n47,blue,0\n?,red,0",
        "\u{feff}31;red;1\r\n\r\n47.0;\"blue\";-1\r\n?;red;-1\r\n",
        "My data\nage\tcolour\tlabel\n31\tred\t1\n47\tblue\t0\n?\tred\t0\n",
        "31, red, 1\n47, blue, 0\n?, red, 0\n\n",
        "31,0;red;1,0\n47,0;blue;0,0\n?;red;0,0\n",
        "31::red::1\n47::blue::0\n?::red::0\n",
    ] {
        assert_eq!(plain(text).as_ref(), Ok(&clean), "{text}");
    }
    for text in
        ["31,red,Yes.\n47,blue,no\n?,red,no", "age,colour,y\n31,red,yes\n47,blue,no\n?,red,no"]
    {
        assert_eq!(read(text, text, positive("yes")).unwrap()[0], clean, "{text}");
    }
}

#[test]
fn a_header_is_found_above_columns_of_words() {
    for (text, records) in [("site,y\na,no\nb,yes\nc,no", 3), ("a,no\nb,yes\nc,no", 3)] {
        assert_eq!(read(text, text, positive("yes")).unwrap()[0].len(), records);
    }
}

#[test]
fn a_test_file_may_order_its_named_columns_differently() {
    let train = format!("age,colour,y\n{CLEAN}");
    let test = "Y,extra,colour,age\n1,a,red,31\n0,b,blue,47\n0,c,red,?";
    let [mut train, mut test] = read(&train, test, Files::default()).unwrap();
    train.ids.sort();
    test.ids.sort();
    assert_eq!(train, test);
}

#[test]
fn near_numbers_share_buckets_unless_the_column_is_categorical() {
    let shared = |options: Files| {
        let [examples, _] = read("1000,1\n1001,0", "1000,1", options).unwrap();
        let (first, second) = examples.ids.split_at(examples.ids.len() / 2);
        (first.len(), first.iter().filter(|id| second.contains(id)).count())
    };
    assert_eq!(shared(Files::default()), (3, 2));
    assert_eq!(shared(Files { categorical: vec!["1".into()], ..Files::default() }), (1, 0));
}

#[test]
fn libsvm_keeps_its_indexes_and_values() {
    let examples =
        plain("# about\n+1 qid:3 7:0.5 18446744073709551615:2 # why\n-1\n1 3:x\n0 1:1\n1 2:1")
            .unwrap();
    assert_eq!(
        (&examples.ids[..], &examples.values[..]),
        (&[7, u64::MAX, 1, 2][..], &[0.5, 2.0, 1.0, 1.0][..])
    );
    assert_eq!(
        examples.records().collect::<Vec<_>>(),
        [(true, 0..2), (false, 2..2), (false, 2..3), (true, 3..4)]
    );
}

#[test]
fn a_few_bad_lines_are_skipped_and_many_are_an_error() {
    let with_bad = |bad: usize| plain(&(CLEAN.repeat(100) + &"oops\n".repeat(bad)));
    assert_eq!(with_bad(10).unwrap().len(), 300);
    assert_eq!(
        with_bad(11).unwrap_err(),
        "11 of 311 lines are no records; the first is train:301: expected 3 fields, found 1"
    );
}

fn open(text: &str) -> (DataFile, tempfile::NamedTempFile) {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    (DataFile::open(&Files { train: file.path().into(), ..Files::default() }).unwrap().0, file)
}

#[test]
fn the_bad_lines_of_a_piece_are_judged_against_the_whole_file() {
    for (good, is_tolerated) in [(400, true), (300, false)] {
        let (mut file, _kept) = open(&(CLEAN.repeat(good) + &"oops\n".repeat(11)));
        file.index(100).and_then(|_| file.seek(3 * good as u64)).unwrap();
        (0..11).for_each(|_| assert!(file.next(Some(&mut Examples::default())).unwrap()));
        assert_eq!(file.end_pass().is_ok(), is_tolerated);
    }
}

#[test]
fn a_seek_finds_the_entry_that_reading_on_would() {
    for text in [
        "1,a,1\n2,b,0\n3,c,1\n4,d,0\n5,e,1\n6,f,0\n",
        "\u{feff}1,a,1\r\n\r\n2,b,0\r\n3,c,1\r\n \r\n\r\n4,d,0\r\n5,e,1",
        "\u{feff}n,word,y\n1,a,1\n2,b,0\noops\n4,d,0\n5,e,1\n\n\n",
        "# about\n1 1:1\n0 2:1\n# more\n1 3:1\n0 4:1\n1 5:1\n# end",
    ] {
        let next = |file: &mut DataFile| {
            let mut record = Examples::default();
            file.next(Some(&mut record)).unwrap().then_some((file.lines.number(), record))
        };
        let (mut file, _kept) = open(text);
        let all = Vec::from_iter(std::iter::from_fn(|| next(&mut file)));
        assert_eq!(file.index(2).unwrap(), all.len() as u64, "{text}");
        for entry in [4, 0, 2] {
            file.seek(entry as u64).unwrap();
            assert_eq!(Vec::from_iter(std::iter::from_fn(|| next(&mut file))), all[entry..]);
        }
    }
}

#[test]
fn what_cannot_work_is_refused_before_training() {
    let label = |name: &str| Files { label: Some(name.into()), ..Files::default() };
    let named = "age,colour,clicked\n31,red,1";
    let cases = [
        (read("\n\n", CLEAN, Files::default()), "train: the file is empty"),
        (read("a,b,y\n", CLEAN, Files::default()), "train: the file has no records"),
        (
            read("1,yes\n2,no\n3,yes", CLEAN, Files::default()),
            "train:1: the label \"yes\" is not 0, 1 or -1",
        ),
        (read("1,yes\n2,no", CLEAN, positive("ja")), "train: no label matches --positive \"ja\""),
        (
            read(named, named, label("click")),
            "line 1 names no such column; did you mean `clicked`?",
        ),
        (read(CLEAN, CLEAN, label("4")), "--label 4: the columns go from 1 to 3"),
        (
            read(CLEAN, "1,1", Files::default()),
            "test: it has 2 columns, and the training file has 3",
        ),
        (
            read(named, "age,clicked\n1,1", Files::default()),
            "test: it lacks the training file's column `colour`",
        ),
        (
            read(named, "colour,age,target\nred,31,1", Files::default()),
            "test: its column 1 is `colour`, and the training file's is `age`",
        ),
        (read("1,a,0\n2,b,0", CLEAN, Files::default()), "train: no label is 1"),
        (read("1 1:1e30", CLEAN, Files::default()), "train:1: feature 1 is 1e30; scale it"),
        (read("1 1:1", CLEAN, label("1")), "a libsvm file has no columns"),
        (read("1,a,1\r2,b,0\r", CLEAN, Files::default()), "carriage return alone"),
    ];
    for (result, expected) in cases {
        let message = result.unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}
