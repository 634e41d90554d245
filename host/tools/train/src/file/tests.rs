use std::fs;
use std::io::Write;

use flate2::write::GzEncoder;
use tempfile::TempDir;

use super::*;
use crate::Format;
use crate::parquet::tests::PYARROW;

const CLEAN: &str = "31,red,1\n47,blue,0\n?,red,0\n";

type Outcome<T> = std::result::Result<T, String>;

/// Reads both files whole.
fn read(train: &str, test: &str, options: Files) -> Outcome<[Examples; 2]> {
    let folder = tempfile::tempdir().unwrap();
    let paths = ["train", "test"].map(|name| folder.path().join(name));
    fs::write(&paths[0], train).and(fs::write(&paths[1], test)).unwrap();
    let options = Files { train: paths[..1].into(), test: paths[1..].into(), ..options };
    let opened = DataFile::open(&options, &mut ModelColumns::default());
    let both = opened.and_then(|(train, test)| Ok([whole(train)?, whole(test.unwrap())?]));
    both.map_err(|error| within(&folder, error))
}

fn whole(mut file: DataFile) -> Result<Examples> {
    let mut examples = Examples::default();
    while file.next(Some(&mut examples))? {}
    Ok(examples)
}

pub(super) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

/// The files are named 0, 1 and so on.
fn open_with(files: &[impl AsRef<[u8]>], options: Files) -> Outcome<(DataFile, TempDir)> {
    let folder = tempfile::tempdir().unwrap();
    let train = Vec::from_iter((0..files.len()).map(|name| folder.path().join(name.to_string())));
    train.iter().zip(files).for_each(|(path, bytes)| fs::write(path, bytes).unwrap());
    let opened = DataFile::open(&Files { train, ..options }, &mut ModelColumns::default());
    Ok((opened.map_err(|error| within(&folder, error))?.0, folder))
}

fn within(folder: &TempDir, text: impl ToString) -> String {
    text.to_string().replace(&format!("{}/", folder.path().display()), "")
}

pub(super) fn open_files(files: &[impl AsRef<[u8]>]) -> Outcome<(DataFile, TempDir)> {
    open_with(files, Files::default())
}

fn all_with(files: &[impl AsRef<[u8]>], options: Files) -> Outcome<Examples> {
    let (file, folder) = open_with(files, options)?;
    whole(file).map_err(|error| within(&folder, error))
}

pub(super) fn all(files: &[impl AsRef<[u8]>]) -> Outcome<Examples> {
    all_with(files, Files::default())
}

fn positive(value: &str) -> Files {
    Files { positive: Some(value.into()), ..Files::default() }
}

#[test]
fn the_same_records_give_the_same_features_however_they_are_written() {
    let unnamed = [
        "\u{feff}31;red;1\r\n\r\n47.0;\"blue\";-1\r\n;red;-1\r\n",
        "A title\n31, red, 1\n4.7e1, blue, 0\nNaN, red, 0\n\n",
        "31,0;red;1,0\n47,0;blue;0,0\n?;red;0,0\n",
        "31,red,true,\r47,blue,false,\r?,red,false,\r,,,\r",
        "31::red::1\n47::blue::0\n?::red::0\n",
        " 31  red 1\n47 \"blue\" 0 \n? red 0\n",
    ];
    let named = [
        "My data\nAge\tlabel\tcolour\n31\t1\tred\n47\t0\tblue\n?\t0\tred\n",
        "Sales,,\nRows,3,\n,,\nage,colour,y\n31,red,1\n,,\n47,blue,0\n?,red,0\n",
        "label,age,colour\n1,31,red,\n0,47,blue,\n0,?,red,\n",
        "colour,age,y,\nred,31,1\nblue,47,0\nred,?,0\n",
    ];
    for (header, texts) in [("", &unnamed[..]), ("age,colour,clicked\n", &named)] {
        let clean = all(&[format!("{header}{CLEAN}")]).unwrap();
        assert_eq!(Vec::from_iter(clean.records().map(|(label, _)| label)), [true, false, false]);
        texts.iter().for_each(|text| assert_eq!(all(&[text]).as_ref(), Ok(&clean), "{text}"));
    }
}

#[test]
fn the_separator_is_found_among_others() {
    let cases = [
        (format!("a;b;y{}", "\n1,5;2,5;1,0".repeat(20)), "\";\""),
        (format!("Sales, Q1\na;b;y{}", "\n1,5;x;1".repeat(20)), "\";\""),
        ("a,b\t\t1\nc,d\te\t0".into(), "\"\\t\""),
        ("x|y,5,1\nx|z,3,0".into(), "\",\""),
    ];
    for (text, separator) in cases {
        assert!(open_files(&[&text]).unwrap().0.describe()[0].contains(separator), "{text}");
    }
}

#[test]
fn a_header_is_found_above_columns_of_words() {
    for (text, records) in
        [("site,y\na,no\nb,yes\nc,no", 3), ("a,no\nb,yes\nc,no", 3), ("a,no\nb,yes\na,no", 3)]
    {
        assert_eq!(read(text, text, positive("yes")).unwrap()[0].len(), records);
    }
}

#[test]
fn a_header_that_names_the_label_may_have_numbers_below_a_title() {
    let table = "label,age,2023,is_new\n1,31,5,0\n0,47,6,1\n0,12,7,1";
    assert_eq!(all(&[format!("Sales,,,\n{table}")]).unwrap(), all(&[table]).unwrap());
}

#[test]
fn a_header_that_is_repeated_is_no_record() {
    let file = "\u{feff}site,y\na,yes\nb,no\n";
    let joined = all_with(&[gzip(file.as_bytes()).repeat(2)], positive("yes")).unwrap();
    assert_eq!(joined, all_with(&[file, file], positive("yes")).unwrap());
}

#[test]
fn a_later_file_keeps_its_semicolons_though_its_commas_are_as_many() {
    let first = "a,b,y\n3,4,no\n5,6,yes";
    let read = |second| all_with(&[first, second], positive("yes")).unwrap();
    assert_eq!(read("a;b;y\n1,5;2,5;yes\n3,5;4,5;no"), read("a,b,y\n1.5,2.5,yes\n3.5,4.5,no"));
}

#[test]
fn two_stray_quotes_do_not_swallow_the_records_between_them() {
    let records = |text: &str| all(&[format!("{CLEAN}{text}\n{CLEAN}")]).unwrap().len() - 6;
    assert_eq!(records(&format!("1,\"12 inch,0\n{CLEAN}\n2,14\",1")), 4);
    assert_eq!(records("1,\"12 inch,0\n2,14\",1"), 1);
    assert_eq!(records("1,\"12 inch,0\n2,\"a\",1"), 1);
    assert_eq!(records("1,\"9:00 up\n9:01 down\n9:02 up\",1"), 1);
    assert_eq!(records("1,\"Main St, Apt 4\nSalem, OR\",1"), 1);
}

#[test]
fn a_test_file_may_order_its_named_columns_differently() {
    let train = format!("age,colour,y\n{CLEAN}");
    let test = "Y,extra,colour,age\n1,a,red,31\n0,b,blue,47\n0,c,red,?";
    let [train, test] = read(&train, test, Files::default()).unwrap();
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
        all(&["# about\n+1 qid:3 7:0.5 18446744073709551615:2 # why\n-1\n1 3:x\n0 1:1\n1 2:1"])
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
    let with_bad = |bad: usize| all(&[CLEAN.repeat(100) + &"oops\n".repeat(bad)]);
    assert_eq!(with_bad(10).unwrap().len(), 300);
    assert_eq!(
        with_bad(11).unwrap_err(),
        "11 of 311 lines are no records; the first is 0:301: expected 3 fields, found 1"
    );
}

fn open(text: &str) -> (DataFile, TempDir) {
    open_files(&[text]).unwrap()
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
        "1,\"a\n\nb\",1\n2,\"stray,0\n3,c,1\n4,\"d\",0\n5,e,1\n6,f,0\n",
        "\u{feff}1,a,1\r\n\r\n2,b,0\r\n3,c,1\r\n \r\n\r\n4,d,0\r\n5,e,1",
        "\u{feff}n,word,y\n1,a,1\n2,b,0\noops\n4,d,0\n5,e,1\n\n\n",
        "# about\n1 1:1\n0 2:1\n# more\n1 3:1\n0 4:1\n1 5:1\n# end",
    ] {
        let next = |file: &mut DataFile| {
            let mut record = Examples::default();
            file.next(Some(&mut record)).unwrap().then_some((file.reader.number(), record))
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
        (read("a,b,y\n", CLEAN, Files::default()), "train: there are no records"),
        (
            read("1,a,yes\n2,b,no\n3,c,yes", CLEAN, Files::default()),
            "train:1: the label \"yes\" is not 0, 1 or -1",
        ),
        (
            read("1,a,yes\n2,b,no", CLEAN, positive("ja")),
            "train: no label matches --positive \"ja\"",
        ),
        (
            read(named, named, label("click")),
            "--label click: there is no such column; did you mean `clicked`?",
        ),
        (read(CLEAN, CLEAN, label("4")), "--label 4: the columns go from 1 to 3"),
        (
            read(CLEAN, "1,1", Files::default()),
            "test: it has 2 columns, and the files before have 3",
        ),
        (read(named, "age,clicked\n1,1", Files::default()), "test: it lacks the column `colour`"),
        (
            read(named, "target,age,colour\n1,31,red", Files::default()),
            "test: column `colour` is the label, and was a feature before",
        ),
        (
            read("label,age,is_new\n1,31,0,5\n0,47,1,6", CLEAN, Files::default()),
            "train: line 1: the header has 3 fields, and the records have 4",
        ),
        (read("1,a,0\n2,b,0", CLEAN, Files::default()), "train: no label is 1"),
        (read("1 1:1e30", CLEAN, Files::default()), "train:1: feature 1 is 1e30; scale it"),
        (read("1 1:1", CLEAN, label("1")), "has no columns for --label"),
        (
            read(&"1,".repeat(1 << 16), CLEAN, Files::default()),
            "line 1: a line can have at most 65536",
        ),
        (
            read(CLEAN, &"1".repeat(17 << 20), Files::default()),
            "test:1: a line can hold at most 16 MiB",
        ),
    ];
    for (result, expected) in cases {
        let message = result.unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn the_ids_of_features_are_those_in_saved_models() {
    use xxhash_rust::xxh3::xxh3_64_with_seed as hash;

    let [age, colour] = ["age", "colour"].map(|name| hash(name.as_bytes(), 0));
    let bucket =
        |bits: u64| hash(&(3001f64.to_bits() >> (52 - bits)).to_le_bytes(), age ^ (bits << 32));
    let mut expected = [bucket(1), bucket(4), bucket(10), hash(b"3001", age), hash(b"red", colour)];
    expected.rotate_right(usize::from(colour < age));
    assert_eq!(all(&["Age,colour,label\n3001.0,red,1"]).unwrap().ids, expected);
}

#[test]
fn several_files_are_their_concatenation() {
    let words = "word,y\n".to_owned() + &"a,0\n".repeat(5);
    let joined = all(&[words.replacen('\n', "\n7,1\n8,1\n", 1)]).unwrap();
    assert_eq!(all(&["word,y\n7,1", "", "8,1", "WORD;y", &words]), Ok(joined));
    assert_eq!(all(&["1,5;2,5;1\n1;2;0\n1;2;0", "1,5;2,5;1,0"]).unwrap().len(), 4);
    assert_eq!(all_with(&["a,yes\nb,no", "c,no"], positive("yes")).unwrap().len(), 3);
    assert_eq!(all(&["3,4,1", "a,b,y", "b,y,a\n4,1,3"]).unwrap(), all(&["3,4,1\n3,4,1"]).unwrap());
}

#[test]
fn files_whose_columns_cannot_be_matched_are_refused() {
    let cases = [
        (["3,4,1", "3,1"], "1: it has 2 columns, and the files before have 3 without a header"),
        (
            ["3,4,1", "label,a,b\n1,3,4"],
            "1: its label is column 1, and that of the files before is 3",
        ),
        (
            ["a,b,y\n3,4,1", "a,b\n3,1"],
            "1: it has 2 columns, the files before have 3, and no header",
        ),
    ];
    for (files, expected) in cases {
        let message = all(&files).unwrap_err();
        assert!(message.starts_with(expected), "{message}");
    }
    assert!(all(&[b"1 1:1", PYARROW]).unwrap_err().starts_with("1: it is Parquet, and"));
}

#[test]
fn an_archive_that_is_cut_off_late_is_an_error() {
    let packed = gzip(CLEAN.repeat(20_000).as_bytes());
    let message = all(&[&packed[..packed.len() - 4]]).unwrap_err();
    assert!(message.starts_with("0:60001: the gzip data is cut off"), "{message}");
}

#[test]
fn a_parquet_list_is_a_feature_for_each_item_and_a_struct_is_refused() {
    let ignore = |names: &[&str]| Files {
        ignore: names.iter().map(|it| it.to_string()).collect(),
        ..Files::default()
    };
    let features =
        |names| all_with(&[PYARROW], ignore(names)).unwrap().records().next().unwrap().1.len();
    assert_eq!(features(&["point"]) - features(&["point", "tags"]), 2 * 3);
    let cases = [
        (ignore(&["tags"]), "0: column `point` holds maps, structs"),
        (
            Files { label: Some("double".into()), ..ignore(&["point"]) },
            "0, row 1: the label \"-2.5\"",
        ),
        (Files { format: Some(Format::Csv), ..ignore(&[]) }, "0: it is a Parquet file; leave out"),
    ];
    for (options, expected) in cases {
        let message = all_with(&[PYARROW], options).unwrap_err();
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn numbers_whose_value_is_in_doubt_are_refused_unless_they_are_names() {
    let read = |values: &str, options| {
        all_with(&[format!("price;y\n{};1", values.replace('|', ";0\n"))], options)
    };
    for values in [
        "3|1,234.5",
        "$3|$5",
        "3|1 234,5",
        "3|−5",
        "3|(5)",
        "3|5-",
        "3|12 %",
        "3|12.5 EUR",
        "R$12.5|$-3",
        "3|1,23,456",
        "3|1.138,84",
        "3|1.234.567",
        "2,5|1.234",
        "2.5|1,234",
        "7|1.234",
    ] {
        let message = read(values, Files::default()).unwrap_err();
        assert!(message.contains("in column `price`"), "{values}: {message}");
        assert!(
            read(values, Files { categorical: vec!["price".into()], ..Files::default() }).is_ok()
        );
    }
    for values in [
        "2.5|1.234|7",
        "2,5|1,234|7",
        "1.234|2.345",
        "31.01.2024|2024-01-31|10.0.0.1",
        "18,21,58|6 9 46|0+|14×28|3.5,3.25",
    ] {
        assert_eq!(read(values, Files::default()).map(drop), Ok(()), "{values}");
    }
}

#[test]
fn a_numeric_column_is_the_same_with_padded_months_and_any_mark_for_no_value() {
    let read =
        |values: &str| all(&[format!("month,y\n{},1", values.replace('|', ",0\n"))]).unwrap();
    assert_eq!(read("01|None|\\N|#N/A|<NA>|-|12"), read("1||||||12"));
}

#[test]
fn the_index_of_a_pandas_frame_is_neither_the_label_nor_a_feature() {
    assert_eq!(all(&["a,y,__index_level_0__\nx,1,7\nz,0,3"]), all(&["a,y\nx,1\nz,0"]));
}

#[test]
fn a_file_with_other_labels_is_not_taken_for_all_negative() {
    let message = all_with(&["a,y\nx,yes\nz,no", "a,y\nx,1\nz,0"], positive("yes")).unwrap_err();
    assert!(message.starts_with("1: none of its labels is --positive"), "{message}");
}
