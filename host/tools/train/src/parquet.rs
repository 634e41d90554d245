//! Reads a Parquet file as Arrow record batches, a row group at a time.

#[cfg(test)]
pub(crate) mod tests;
mod values;

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;

use arrow_array::new_empty_array;
use parquet::arrow::ProjectionMask;
use parquet::arrow::arrow_reader::{
    ArrowReaderMetadata, ArrowReaderOptions, ParquetRecordBatchReader,
    ParquetRecordBatchReaderBuilder,
};
use parquet::basic::LogicalType;

use crate::row::Row;
use values::Values;

/// This many rows are decoded at a time, so that memory does not grow with a row group.
const BATCH_ROWS: usize = 256;

pub(crate) struct Batches {
    file: File,
    metadata: ArrowReaderMetadata,
    /// For each column, whether its values can be features. The others are not decoded.
    pub(crate) readable: Vec<bool>,
    /// The number of rows before each row group, and last the file's total.
    starts: Vec<u64>,
    /// The number of the current row, from 1.
    pub(crate) number: u64,
    /// The reader of the open row group, and the number of that group's last row.
    group: Option<(ParquetRecordBatchReader, u64)>,
    /// The readable columns of the current batch, and the rows of the file that it holds.
    batch: Vec<Values>,
    decoded: std::ops::Range<u64>,
}

fn damaged(why: impl Display) -> io::Error {
    io::Error::other(format!("the Parquet file is damaged: {why}"))
}

/// Runs `decode`, and reports a panic as a damaged file, since the decoder panics on some damage.
fn decoding<T>(decode: impl FnOnce() -> io::Result<T>) -> io::Result<T> {
    catch_unwind(AssertUnwindSafe(decode)).unwrap_or_else(|_| Err(damaged("it cannot be decoded")))
}

impl Batches {
    /// `None` for a file that is not Parquet.
    pub(crate) fn open(path: &Path) -> io::Result<Option<Self>> {
        let (file, mut start, mut end) = (File::open(path)?, Vec::new(), [0; 4]);
        (&file).take(5).read_to_end(&mut start)?;
        let [b'P', b'A', b'R', version @ (b'1' | b'E'), first] = start[..] else { return Ok(None) };
        file.read_exact_at(&mut end, file.metadata()?.len().saturating_sub(4))?;
        match (version, end == start[..4]) {
            (b'1', true) => decoding(|| Self::read_footer(file)).map(Some),
            (_, true) => {
                Err(io::Error::other("the Parquet file is encrypted; save it in the clear"))
            }
            // A Parquet page starts with this byte, which no text file has.
            _ if first == 0x15 => Err(damaged("its end is cut off")),
            _ => Ok(None),
        }
    }

    fn read_footer(file: File) -> io::Result<Self> {
        // Skipping the writer's Arrow schema makes dictionaries, views and large lists plain types.
        let options = ArrowReaderOptions::new().with_skip_arrow_metadata(true);
        let metadata = ArrowReaderMetadata::load(&file, options).map_err(damaged)?;
        let kinds = metadata.schema().fields().iter().map(|field| field.data_type());
        let readable = kinds.map(|it| Values::of(&new_empty_array(it), false).is_some()).collect();
        let (mut starts, mut rows) = (vec![0], 0u64);
        for group in metadata.metadata().row_groups() {
            let is_lacking = |codec: String| codec.starts_with("BROTLI") || codec == "LZO";
            if group.columns().iter().any(|it| is_lacking(it.compression().to_string())) {
                return Err(io::Error::other(
                    "it is compressed with brotli or LZO; save it with snappy, gzip, zstd or lz4",
                ));
            }
            rows = rows.saturating_add(u64::try_from(group.num_rows()).map_err(damaged)?);
            starts.push(rows);
        }
        if u64::try_from(metadata.metadata().file_metadata().num_rows()) != Ok(rows) {
            return Err(damaged("its row groups do not add up to its rows"));
        }
        let (batch, decoded) = (Vec::new(), 0..0);
        Ok(Self { file, metadata, readable, starts, number: 0, group: None, batch, decoded })
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.metadata.schema().fields().iter().map(|field| field.name().trim().into()).collect()
    }

    /// Moves to the next row that has a value. False at the end.
    pub(crate) fn advance(&mut self) -> io::Result<bool> {
        while Some(&self.number) != self.starts.last() {
            self.number += 1;
            if self.number > self.decoded.end {
                decoding(|| self.decode())?;
            }
            if self.batch.iter().any(|values| values.has_any(self.in_batch())) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn in_batch(&self) -> usize {
        (self.number - 1 - self.decoded.start) as usize
    }

    pub(crate) fn read(&self, row: &mut Row) {
        row.clear();
        let mut batch = self.batch.iter();
        for &is_readable in &self.readable {
            if is_readable && let Some(values) = batch.next() {
                values.add(self.in_batch(), row);
            }
            row.end_column();
        }
    }

    /// Seeks to the start of the row group that holds the row after `number`, unless the current
    /// row is already between that start and `number`.
    pub(crate) fn jump_before(&mut self, number: u64) {
        let start = self.starts[self.group_after(number)];
        if !(start..=number).contains(&self.number) {
            (self.number, self.decoded, self.group) = (start, start..start, None);
        }
    }

    fn group_after(&self, number: u64) -> usize {
        self.starts.partition_point(|&start| start <= number) - 1
    }

    fn decode(&mut self) -> io::Result<()> {
        let (schema, start) = (self.metadata.parquet_schema(), self.decoded.end);
        let roots = || (0..self.readable.len()).filter(|&root| self.readable[root]);
        let (mut group, end) = match self.group.take().filter(|(_, end)| start < *end) {
            Some(open) => open,
            None => {
                let (file, at) = (self.file.try_clone()?, self.group_after(start));
                let group =
                    ParquetRecordBatchReaderBuilder::new_with_metadata(file, self.metadata.clone())
                        .with_row_groups(vec![at])
                        .with_projection(ProjectionMask::roots(schema, roots()))
                        .with_batch_size(BATCH_ROWS);
                (group.build().map_err(damaged)?, self.starts[at + 1])
            }
        };
        let batch = group.next().ok_or_else(|| damaged("a column ends early"))?.map_err(damaged)?;
        let leaves = (0..schema.num_columns())
            .filter(|&leaf| self.readable[schema.get_column_root_idx(leaf)]);
        let is_uuid = |leaf| schema.column(leaf).logical_type_ref() == Some(&LogicalType::Uuid);
        let columns = batch.columns().iter().zip(leaves);
        self.batch = columns.filter_map(|(array, leaf)| Values::of(array, is_uuid(leaf))).collect();
        self.decoded = start..end.min(start + batch.num_rows() as u64);
        self.group = Some((group, end));
        Ok(())
    }
}
