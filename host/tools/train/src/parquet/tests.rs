use std::fs;
use std::sync::Arc;

use arrow_array::{ArrayRef, Float64Array, Int64Array, RecordBatch, StringArray};
use parquet::arrow::ArrowWriter;
use parquet::basic::Encoding;
use parquet::file::properties::{WriterProperties, WriterVersion};

use super::*;
use sateen_cases::{Case, check};

/// Two rows with a column of each type, as pyarrow saves them.
pub(crate) const PYARROW: &[u8] = include_bytes!("pyarrow.parquet");

#[derive(Clone)]
pub(crate) struct Record {
    pub(crate) price: Option<f64>,
    pub(crate) city: Option<&'static str>,
    pub(crate) label: i64,
}

/// The first is a click. No price has three decimals, which a small file could mean as thousands.
pub(crate) fn records(case: &mut Case, count: usize) -> Vec<Record> {
    let cities = ["Zürich", "New York", "a, b; c", "the \"old\" town", "5 € shop"];
    let record = |at| Record {
        price: (case.u8(..9) > 0).then(|| f64::from(case.i16(..)) / 4.0),
        city: (case.u8(..9) > 0).then(|| case.pick(&cities)),
        label: i64::from(at == 0 || case.bool()),
    };
    (0..count).map(record).collect()
}

/// With any codec, encoding and size of pages and row groups.
pub(crate) fn parquet(case: &mut Case, records: &[Record]) -> Vec<u8> {
    let codecs = ["uncompressed", "snappy", "gzip(1)", "zstd(1)", "lz4", "lz4_raw"];
    let properties = WriterProperties::builder()
        .set_compression(case.pick(&codecs).parse().unwrap())
        .set_writer_version(case.pick(&[WriterVersion::PARQUET_1_0, WriterVersion::PARQUET_2_0]))
        .set_dictionary_enabled(case.bool())
        .set_column_encoding(
            "city".into(),
            case.pick(&[
                Encoding::PLAIN,
                Encoding::DELTA_BYTE_ARRAY,
                Encoding::DELTA_LENGTH_BYTE_ARRAY,
            ]),
        )
        .set_write_batch_size(50)
        .set_max_row_group_row_count(Some(case.usize(20..900)))
        .set_data_page_row_count_limit(case.usize(50..500));
    let columns: [(_, ArrayRef); 3] = [
        ("price", Arc::new(Float64Array::from_iter(records.iter().map(|it| it.price)))),
        ("city", Arc::new(StringArray::from_iter(records.iter().map(|it| it.city)))),
        ("label", Arc::new(Int64Array::from_iter_values(records.iter().map(|it| it.label)))),
    ];
    let batch = RecordBatch::try_from_iter(columns).unwrap();
    let mut writer =
        ArrowWriter::try_new(Vec::new(), batch.schema(), Some(properties.build())).unwrap();
    writer.write(&batch).unwrap();
    writer.into_inner().unwrap()
}

/// The header and the rows. `None` if it is not Parquet.
fn lines(bytes: &[u8]) -> io::Result<Option<Vec<String>>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let Some(mut batches) = Batches::open(file.path())? else { return Ok(None) };
    let (mut row, mut lines) = (Row::default(), vec![batches.names().join(",")]);
    while batches.advance()? {
        batches.read(&mut row);
        let columns = (0..row.width()).map(|at| Vec::from_iter(row.values(at)).join(&b'|'));
        lines.push(String::from_utf8_lossy(&Vec::from_iter(columns).join(&b',')).into());
    }
    Ok(Some(lines))
}

#[test]
fn each_type_is_spelled_as_in_a_csv_file() {
    let expected = [
        "int,id,float,double,price,whole,city, name,tags,day,ms,ns,time,uuid,point,nothing,label",
        "-3,18446744073709551615,0.1,-2.5,12.50,7,Zürich, \"ZH\",1|2,2024-01-13,\
         2024-01-13 09:05:00.25,2024-01-13 09:05:00.25,09:05:00.25,\
         00010203-0405-0607-0809-0a0b0c0d0e0f,,,true",
        ",0,,3,-0.05,,,,,1969-12-31 23:59:59,,,,,,false",
    ];
    assert_eq!(lines(PYARROW).unwrap().unwrap(), expected);
}

#[test]
fn a_text_may_start_as_a_parquet_file_does() {
    assert_eq!(lines(b"PAR1,PAR2,label\n1,2,1\n").unwrap(), None);
}

#[test]
fn a_damaged_file_gives_all_its_rows_or_an_error() {
    check(1500, |case| {
        let records = records(case, 30);
        let (mut bytes, rows) =
            if case.bool() { (PYARROW.to_vec(), 2) } else { (parquet(case, &records), 30) };
        let cut = lines(&bytes[..case.usize(5..bytes.len())]).unwrap_err();
        assert!(cut.to_string().contains("cut off"), "{cut}");
        let at = case.usize(5..bytes.len() - 8);
        for byte in &mut bytes[at..at + case.usize(1..5)] {
            *byte = if case.bool() { 0xff } else { case.u8(..) };
        }
        match lines(&bytes) {
            Ok(lines) => assert_eq!(lines.unwrap().len(), 1 + rows),
            Err(error) => {
                let message = error.to_string();
                assert!(message.contains("damaged") || message.contains("LZO"), "{message}");
            }
        }
    });
}

#[test]
fn a_changed_value_is_noticed_where_pages_have_checksums() {
    let mut bytes = include_bytes!("checksums.parquet").to_vec();
    assert_eq!(lines(&bytes).unwrap().unwrap(), ["city,label", "Zug,1", "Bern,0"]);
    let at = bytes.windows(3).position(|it| it == b"Zug").unwrap();
    bytes[at] = b'B';
    assert!(lines(&bytes).unwrap_err().to_string().contains("checksum"));
}
