use std::fs;
use std::sync::Arc;

use parquet::basic::Encoding;
use parquet::data_type::{ByteArray, ByteArrayType, DataType, DoubleType, Int64Type};
use parquet::file::properties::{WriterProperties, WriterVersion};
use parquet::file::writer::{SerializedFileWriter, SerializedRowGroupWriter};
use parquet::schema::parser::parse_message_type;

use super::*;
use sateen_property::{Case, check};

/// Two rows with a column of each type, as pyarrow saves them.
pub(crate) const PYARROW: &[u8] = include_bytes!("pyarrow.parquet");

#[derive(Clone)]
pub(crate) struct Record {
    pub(crate) price: Option<f64>,
    pub(crate) city: Option<&'static str>,
    pub(crate) label: i64,
}

/// The first is a click.
pub(crate) fn records(case: &mut Case, count: usize) -> Vec<Record> {
    let cities = ["Zürich", "New York", "a, b; c", "the \"old\" town", "5 € shop"];
    let record = |at| Record {
        price: (case.u8(..9) > 0).then(|| f64::from(case.i16(..)) / 8.0),
        city: (case.u8(..9) > 0).then(|| case.pick(&cities)),
        label: i64::from(at == 0 || case.bool()),
    };
    (0..count).map(record).collect()
}

/// With any codec, encoding and size of pages and row groups.
pub(crate) fn parquet(case: &mut Case, records: &[Record]) -> Vec<u8> {
    fn write<T: DataType>(
        group: &mut SerializedRowGroupWriter<'_, Vec<u8>>,
        values: impl Iterator<Item = Option<T::T>> + Clone,
    ) {
        let levels = Vec::from_iter(values.clone().map(|value| i16::from(value.is_some())));
        let (values, mut column) =
            (Vec::from_iter(values.flatten()), group.next_column().unwrap().unwrap());
        column.typed::<T>().write_batch(&values, Some(&levels), None).unwrap();
        column.close().unwrap();
    }

    let schema =
        "message m { optional double price; optional binary city (UTF8); required int64 label; }";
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
        .set_data_page_row_count_limit(case.usize(50..500));
    let (schema, properties) =
        (Arc::new(parse_message_type(schema).unwrap()), Arc::new(properties.build()));
    let mut writer = SerializedFileWriter::new(Vec::new(), schema, properties).unwrap();
    for records in records.chunks(case.usize(20..900)) {
        let mut group = writer.next_row_group().unwrap();
        write::<DoubleType>(&mut group, records.iter().map(|it| it.price));
        write::<ByteArrayType>(&mut group, records.iter().map(|it| it.city.map(ByteArray::from)));
        write::<Int64Type>(&mut group, records.iter().map(|it| Some(it.label)));
        group.close().unwrap();
    }
    writer.into_inner().unwrap()
}

/// The header and the rows. `None` if it is not Parquet.
fn lines(bytes: &[u8]) -> io::Result<Option<Vec<String>>> {
    let file = tempfile::NamedTempFile::new().unwrap();
    fs::write(&file, bytes).unwrap();
    let Some(mut rows) = Rows::open(file.path())? else { return Ok(None) };
    let (mut line, mut lines) = (rows.header(), Vec::new());
    loop {
        lines.push(String::from_utf8_lossy(&line).into());
        if rows.read_line(&mut line, 1000)? == 0 {
            return Ok(Some(lines));
        }
    }
}

#[test]
fn each_type_is_written_as_in_a_csv_file() {
    let expected = [
        "int,id,float,double,price,whole,\"city, name\",tags,day,ms,ns,time,uuid,point,nothing,label",
        "-3,18446744073709551615,0.1,-2.5,12.50,7,\"Zürich, \"\"ZH\"\"\",,2024-01-13,\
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

#[test]
fn a_panic_of_the_decoder_is_an_error() {
    let error = contained::<()>(|| panic!("index {} of 2", 3)).unwrap_err();
    assert_eq!(error.to_string(), "the Parquet file is damaged: index 3 of 2");
}
