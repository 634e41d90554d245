//! Reads a Parquet file's rows as the lines of a CSV file, so that both give the same features.

mod claims;
mod column;
mod guards;
#[cfg(test)]
pub(crate) mod tests;
mod values;

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::Path;

use parquet::basic::{Compression, ConvertedType};
use parquet::file::reader::{FileReader, SerializedFileReader};

use column::Column;
use guards::{contained, damaged};

/// Decoded at a time, so that memory does not grow with a row group.
const BATCH_ROWS: u64 = 256;

pub(crate) struct Rows {
    file: SerializedFileReader<File>,
    /// Each column's name, and its place among the file's leaves unless it is nested.
    names: Vec<(String, Option<usize>)>,
    /// The row that each row group ends before.
    ends: Vec<u64>,
    /// Of the open row group. They are at row `next`, and have decoded the rows before `decoded`.
    columns: Vec<Option<Column>>,
    next: u64,
    decoded: u64,
    group_end: u64,
}

impl Rows {
    /// `None` for a file that is not Parquet.
    pub(crate) fn open(path: &Path) -> io::Result<Option<Self>> {
        let (file, mut start, mut end) = (File::open(path)?, Vec::new(), [0; 4]);
        (&file).take(5).read_to_end(&mut start)?;
        let [b'P', b'A', b'R', version @ (b'1' | b'E'), first] = start[..] else { return Ok(None) };
        file.read_exact_at(&mut end, file.metadata()?.len().saturating_sub(4))?;
        match (version, end == start[..4]) {
            (b'1', true) => contained(|| Self::read_footer(file)).map(Some),
            (_, true) => {
                Err(io::Error::other("the Parquet file is encrypted; save it in the clear"))
            }
            // No text has this byte, with which a page starts.
            _ if first == 0x15 => Err(damaged("its end is cut off")),
            _ => Ok(None),
        }
    }

    fn read_footer(file: File) -> io::Result<Self> {
        let file = SerializedFileReader::new(file).map_err(damaged)?;
        let (whole, groups) = (file.metadata().file_metadata(), file.metadata().row_groups());
        let schema = whole.schema_descr();
        let fields = schema.root_schema().get_fields();
        let mut names = Vec::from_iter(fields.iter().map(|field| (field.name().to_owned(), None)));
        for (leaf, column) in schema.columns().iter().enumerate() {
            let at = schema.get_column_root_idx(leaf);
            let is_flat = fields[at].is_primitive()
                && column.max_rep_level() == 0
                && column.converted_type() != ConvertedType::INTERVAL;
            names[at].1 = is_flat.then_some(leaf);
        }
        let (mut ends, mut rows) = (Vec::new(), 0u64);
        for group in groups {
            for chunk in names.iter().filter_map(|(_, leaf)| leaf.map(|leaf| group.column(leaf))) {
                if matches!(chunk.compression(), Compression::BROTLI(_) | Compression::LZO) {
                    return Err(io::Error::other(
                        "it is compressed with brotli or LZO; save it with snappy, gzip, zstd or lz4",
                    ));
                }
                if chunk.num_values() != group.num_rows() {
                    return Err(damaged("its columns differ in length"));
                }
            }
            rows = rows.saturating_add(u64::try_from(group.num_rows()).map_err(damaged)?);
            ends.push(rows);
        }
        if u64::try_from(whole.num_rows()) != Ok(rows) {
            return Err(damaged("its row groups do not add up to its rows"));
        }
        if names.iter().all(|(_, leaf)| leaf.is_none()) {
            return Err(io::Error::other("it has no column that is not nested"));
        }
        Ok(Self { file, names, ends, columns: Vec::new(), next: 0, decoded: 0, group_end: 0 })
    }

    pub(crate) fn header(&self) -> Vec<u8> {
        let mut line = Vec::new();
        for (name, _) in &self.names {
            values::write_text(name.as_bytes(), &mut line);
            line.push(b',');
        }
        line.pop();
        line
    }

    pub(crate) fn nested(&self) -> Vec<usize> {
        (0..self.names.len()).filter(|&at| self.names[at].1.is_none()).collect()
    }

    /// Replaces `line` with the next row. It returns the bytes that the line would take in a file: 0
    /// at the end, and over `limit` if it gave up on the row.
    pub(crate) fn read_line(&mut self, line: &mut Vec<u8>, limit: u64) -> io::Result<u64> {
        line.clear();
        contained(|| {
            if !self.decode()? {
                return Ok(0);
            }
            self.next += 1;
            for column in &mut self.columns {
                if let Some(column) = column.as_mut().filter(|_| line.len() as u64 <= limit) {
                    column.write_next(line)?;
                }
                line.push(b',');
            }
            line.pop();
            Ok(line.len() as u64 + 1)
        })
    }

    /// Goes to where `row` rows are behind. Only its own row group is read, and only onward from
    /// here if that is on the way.
    pub(crate) fn seek(&mut self, row: u64) -> io::Result<()> {
        if !(self.next..self.group_end).contains(&row) {
            let start = self.ends[..self.group_of(row)].last().copied().unwrap_or(0);
            (self.next, self.decoded, self.group_end) = (start, start, start);
        }
        contained(|| {
            while self.next < row && self.decode()? {
                let skipped = self.decoded.min(row) - self.next;
                self.columns.iter_mut().flatten().for_each(|it| it.skip(skipped as usize));
                self.next += skipped;
            }
            Ok(())
        })
    }

    fn group_of(&self, row: u64) -> usize {
        self.ends.partition_point(|&end| end <= row)
    }

    /// Sees that the next row is decoded. False if there is none.
    fn decode(&mut self) -> io::Result<bool> {
        if self.next == self.group_end {
            let at = self.group_of(self.next);
            let Some(&end) = self.ends.get(at) else { return Ok(false) };
            let group = self.file.get_row_group(at).map_err(damaged)?;
            let leaves =
                self.names.iter().map(|(_, leaf)| leaf.map(|it| Column::open(&*group, it)));
            self.columns =
                leaves.map(Option::transpose).collect::<Result<_, _>>().map_err(damaged)?;
            self.group_end = end;
        }
        if self.next == self.decoded {
            let rows = BATCH_ROWS.min(self.group_end - self.next);
            for column in self.columns.iter_mut().flatten() {
                column.decode(rows as usize).map_err(damaged)?;
            }
            self.decoded += rows;
        }
        Ok(true)
    }
}
