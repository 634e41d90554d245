//! Reads the rows of one file, which is text or Parquet, in bounded memory.

use std::fmt::Display;
use std::io;
use std::path::{Path, PathBuf};

use sateen_text::{Encoding, Text};
use xxhash_rust::xxh3::xxh3_64;

use crate::fields::Separator;
use crate::lines::Lines;
use crate::parquet::Batches;
use crate::row::Row;
use crate::{Error, Result};

/// A file's layout is found from this many rows, or from fewer that take this much memory.
pub(crate) const SAMPLE_ROWS: usize = 1000;
const SAMPLE_BYTES: usize = 128 << 20;
const BYTES_OF_A_FIELD: usize = 32;

/// Where a file is, and how its rows are read.
#[derive(Clone)]
pub(crate) struct Origin {
    pub(crate) path: PathBuf,
    pub(crate) encoding: Option<&'static Encoding>,
    /// The field separator. `None` for Parquet, and for libsvm, whose lines are one field each.
    pub(crate) separator: Option<Separator>,
}

pub(crate) struct Reader {
    origin: Origin,
    pub(crate) rows: Rows,
}

pub(crate) enum Rows {
    Text(Lines),
    Parquet(Batches),
}

/// A position between two rows, to which a reader can seek.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    offset: u64,
    number: u64,
}

/// One of a file's first rows.
pub(crate) struct Sampled {
    pub(crate) number: u64,
    pub(crate) hash: u64,
    pub(crate) row: Row,
    /// Why the line could not be split, which leaves `row` empty.
    pub(crate) flaw: Option<&'static str>,
}

impl Reader {
    pub(crate) fn open(origin: &Origin) -> Result<Self> {
        let Origin { path, encoding, separator } = origin;
        let rows = Batches::open(path).and_then(|batches| match batches {
            Some(batches) => Ok(Rows::Parquet(batches)),
            None => Ok(Rows::Text(Lines::new(Text::open(path, *encoding)?, *separator))),
        });
        Ok(Self { origin: origin.clone(), rows: rows.map_err(|error| in_file(path, error))? })
    }

    pub(crate) fn sample(&mut self) -> Result<Vec<Sampled>> {
        let (mut sample, mut bytes) = (Vec::new(), 0);
        while sample.len() < SAMPLE_ROWS && bytes < SAMPLE_BYTES && self.advance()? {
            let mut row = Row::default();
            let flaw = self.read(&mut row).inspect_err(|_| row = Row::default()).err();
            bytes += row.bytes.len() + BYTES_OF_A_FIELD * row.width();
            sample.push(Sampled { number: self.number(), hash: xxh3_64(self.line()), row, flaw });
        }
        Ok(sample)
    }

    /// Moves to the next row that has a value. False at the end.
    pub(crate) fn advance(&mut self) -> Result<bool> {
        let advanced = match &mut self.rows {
            Rows::Text(lines) => lines.advance(),
            Rows::Parquet(batches) => batches.advance(),
        };
        advanced.map_err(|error| {
            let advice = match error.kind() {
                io::ErrorKind::InvalidData => "; name the file's encoding with --encoding, such as --encoding windows-1252, or save it as UTF-8 text",
                _ => "",
            };
            Error::Input(format!("{}: {error}{advice}", self.place()))
        })
    }

    pub(crate) fn read(&mut self, row: &mut Row) -> std::result::Result<(), &'static str> {
        match &mut self.rows {
            Rows::Text(lines) => return lines.split(row),
            Rows::Parquet(batches) => batches.read(row),
        }
        Ok(())
    }

    /// The text of the current row, which is empty in a Parquet file.
    pub(crate) fn line(&self) -> &[u8] {
        if let Rows::Text(lines) = &self.rows { &lines.line } else { &[] }
    }

    /// The number of the current line or row, from 1.
    pub(crate) fn number(&self) -> u64 {
        match &self.rows {
            Rows::Text(lines) => lines.number,
            Rows::Parquet(batches) => batches.number,
        }
    }

    /// `FILE:LINE`, or `FILE, row ROW`.
    pub(crate) fn place(&self) -> String {
        let between = if matches!(self.rows, Rows::Text(_)) { ":" } else { ", row " };
        format!("{}{between}{}", self.origin.path.display(), self.number())
    }

    /// The position after the current row.
    pub(crate) fn mark(&self) -> Mark {
        let offset = if let Rows::Text(lines) = &self.rows { lines.offset() } else { 0 };
        Mark { offset, number: self.number() }
    }

    /// Seeks to a mark. A file that cannot seek is read forward, and reopened only to go back.
    /// Pieces are handed out in order, so that happens once in an epoch.
    pub(crate) fn seek(&mut self, Mark { offset, number }: Mark) -> Result<()> {
        match &mut self.rows {
            Rows::Parquet(batches) => batches.jump_before(number),
            Rows::Text(lines) => {
                lines.jump(offset, number).map_err(|error| in_file(&self.origin.path, error))?;
            }
        }
        if self.number() > number {
            *self = Self::open(&self.origin)?;
        }
        // A mark is after a row that has a value, or at the start, so this cannot pass it.
        while self.number() < number {
            if !self.advance()? {
                return Err(in_file(&self.origin.path, "the file has shrunk"));
            }
        }
        Ok(())
    }
}

pub(crate) fn in_file(path: &Path, message: impl Display) -> Error {
    Error::Input(format!("{}: {message}", path.display()))
}
