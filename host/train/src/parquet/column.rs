//! One column of one row group, decoded a batch at a time.

use std::collections::VecDeque;
use std::io;

use parquet::basic::{ConvertedType, LogicalType};
use parquet::column::reader::{ColumnReader, ColumnReaderImpl, get_column_reader};
use parquet::data_type::{ByteArray, DataType};
use parquet::errors::{ParquetError, Result};
use parquet::file::reader::RowGroupReader;
use parquet::record::Field;
use parquet::schema::types::ColumnDescPtr;

use super::claims::Pages;
use super::values;

pub(super) struct Column {
    schema: ColumnDescPtr,
    reader: ColumnReader,
    batch: VecDeque<Field>,
}

impl Column {
    pub(super) fn open(group: &dyn RowGroupReader, leaf: usize) -> Result<Self> {
        let schema = group.metadata().column(leaf).column_descr_ptr();
        let pages = Box::new(Pages {
            unchecked: group.get_column_page_reader(leaf)?,
            has_levels: schema.max_def_level() > 0,
            rows: group.metadata().num_rows().unsigned_abs(),
        });
        Ok(Self {
            reader: get_column_reader(schema.clone(), pages),
            schema,
            batch: VecDeque::new(),
        })
    }

    pub(super) fn decode(&mut self, rows: usize) -> Result<()> {
        let schema = &self.schema;
        let is_number = schema.converted_type() == ConvertedType::DECIMAL
            || schema.logical_type_ref() == Some(&LogicalType::Float16);
        // Strings stay bytes, which share their page's memory.
        let bytes = |value: ByteArray| match is_number {
            true => Field::convert_byte_array(schema, value),
            false => Ok(Field::Bytes(value)),
        };
        self.batch = match &mut self.reader {
            ColumnReader::BoolColumnReader(from) => read(from, rows, |it| Ok(Field::Bool(it))),
            ColumnReader::Int32ColumnReader(from) => {
                read(from, rows, |it| Ok(Field::convert_int32(schema, it)))
            }
            ColumnReader::Int64ColumnReader(from) => {
                read(from, rows, |it| Ok(Field::convert_int64(schema, it)))
            }
            ColumnReader::Int96ColumnReader(from) => {
                read(from, rows, |it| Ok(Field::TimestampMicros(it.to_micros())))
            }
            ColumnReader::FloatColumnReader(from) => read(from, rows, |it| Ok(Field::Float(it))),
            ColumnReader::DoubleColumnReader(from) => read(from, rows, |it| Ok(Field::Double(it))),
            ColumnReader::ByteArrayColumnReader(from) => read(from, rows, bytes),
            ColumnReader::FixedLenByteArrayColumnReader(from) => {
                read(from, rows, |it| bytes(it.into()))
            }
        }?;
        Ok(())
    }

    /// At most what is left of the batch.
    pub(super) fn skip(&mut self, rows: usize) {
        self.batch.drain(..rows);
    }

    pub(super) fn write_next(&mut self, line: &mut Vec<u8>) -> io::Result<()> {
        let value = self.batch.pop_front().unwrap_or(Field::Null);
        values::write(&value, self.schema.logical_type_ref(), line)
    }
}

fn read<T: DataType>(
    from: &mut ColumnReaderImpl<T>,
    rows: usize,
    convert: impl Fn(T::T) -> Result<Field>,
) -> Result<VecDeque<Field>> {
    let (mut levels, mut values) = (Vec::new(), Vec::new());
    if from.read_records(rows, Some(&mut levels), None, &mut values)?.0 != rows {
        return Err(ParquetError::General("a column ends early".into()));
    }
    // A column that cannot have nulls has no levels.
    let mut values = values.into_iter();
    let present =
        (0..rows).map(|row| if levels.get(row) == Some(&0) { None } else { values.next() });
    present.map(|value| value.map_or(Ok(Field::Null), &convert)).collect()
}
