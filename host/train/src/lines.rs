//! Reads a file line by line, in bounded memory. A Parquet file's rows count as lines.

use std::path::{Path, PathBuf};
use std::{fs, io};

use sateen_spec::Text;

use crate::joining::Joining;
use crate::parquet::Rows;
use crate::{Error, Result};

const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const MAX_LINE_BYTES: u64 = 16 << 20;
/// The start of a file, from which its layout is found.
pub(crate) const SAMPLE_LINES: usize = 1000;
pub(crate) const SAMPLE_BYTES: usize = 64 << 20;

pub(crate) struct Lines {
    path: PathBuf,
    origin: Origin,
    line: Vec<u8>,
    /// Of the current line, from 1. Of the last, if several were joined.
    number: u64,
}

enum Origin {
    Text(Joining),
    Parquet(Box<Rows>),
}

/// A place between two lines.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    offset: u64,
    number: u64,
}

/// The start of a file.
#[derive(Default)]
pub(crate) struct Sample {
    /// With their numbers. The names of a Parquet file's columns are line 0.
    pub(crate) lines: Vec<(u64, Vec<u8>)>,
    pub(crate) is_parquet: bool,
    /// The columns whose values fit in no field, and are left empty.
    pub(crate) nested: Vec<usize>,
}

impl Origin {
    fn open(path: &Path) -> io::Result<Self> {
        let metadata = fs::metadata(path)?;
        if metadata.is_dir() {
            let pattern = path.join("*");
            Err(io::Error::other(format!("it is a folder; {pattern:?} names its files")))
        } else if !metadata.is_file() {
            Err(io::Error::other("not a regular file, which every trainer could read again"))
        } else if let Some(rows) = Rows::open(path)? {
            Ok(Self::Parquet(Box::new(rows)))
        } else {
            Text::open(path).map(Joining::new).map(Self::Text)
        }
    }
}

impl Lines {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let origin = Origin::open(path).map_err(|error| in_file(path, error))?;
        Ok(Self { path: path.to_owned(), origin, line: Vec::new(), number: 0 })
    }

    pub(crate) fn sample(path: &Path) -> Result<Sample> {
        let (mut lines, mut sample, mut bytes) = (Self::open(path)?, Sample::default(), 0);
        if let Origin::Parquet(rows) = &lines.origin {
            let lines = vec![(0, rows.header())];
            sample = Sample { lines, is_parquet: true, nested: rows.nested() };
        }
        while sample.lines.len() < SAMPLE_LINES && bytes < SAMPLE_BYTES && lines.advance()? {
            bytes += lines.line.len();
            sample.lines.push((lines.number, lines.line.clone()));
        }
        Ok(sample)
    }

    /// Moves to the next line that is not blank. False at the end.
    pub(crate) fn advance(&mut self) -> Result<bool> {
        loop {
            let read = match &mut self.origin {
                Origin::Text(text) => text.read(&mut self.line, MAX_LINE_BYTES, &mut self.number),
                Origin::Parquet(rows) => rows.read_line(&mut self.line, MAX_LINE_BYTES),
            };
            if matches!(read, Ok(0)) {
                return Ok(false);
            }
            self.number += 1;
            // Files that were joined into one keep their byte-order marks.
            if self.line.starts_with(BYTE_ORDER_MARK) {
                self.line.drain(..BYTE_ORDER_MARK.len());
            }
            let problem = match read {
                Err(error) => error.to_string(),
                Ok(bytes) if bytes > MAX_LINE_BYTES => {
                    format!("a line can hold at most {} MiB", MAX_LINE_BYTES >> 20)
                }
                _ if self.line.trim_ascii().is_empty() => continue,
                _ => return Ok(true),
            };
            return Err(Error::Input(format!("{}: {problem}", self.place())));
        }
    }

    /// After the current line.
    pub(crate) fn mark(&self) -> Mark {
        let offset = if let Origin::Text(text) = &self.origin { text.offset() } else { 0 };
        Mark { offset, number: self.number }
    }

    /// Where a file cannot jump, this reads on, and starts anew only to go back. Pieces are handed
    /// out in order, so that is once in an epoch.
    pub(crate) fn seek(&mut self, Mark { offset, number }: Mark) -> Result<()> {
        let jumped = match &mut self.origin {
            Origin::Text(text) => text.seek(offset),
            Origin::Parquet(rows) => rows.seek(number).map(|()| true),
        };
        if jumped.map_err(|error| in_file(&self.path, error))? {
            self.number = number;
        } else if self.number > number {
            *self = Self::open(&self.path)?;
        }
        // A mark is after a line that is not blank, or at the start, so this cannot pass it.
        while self.number < number {
            if !self.advance()? {
                return Err(in_file(&self.path, "the file has shrunk"));
            }
        }
        Ok(())
    }

    /// Without its line ending.
    pub(crate) fn line(&self) -> &[u8] {
        &self.line
    }

    pub(crate) fn number(&self) -> u64 {
        self.number
    }

    pub(crate) fn place(&self) -> String {
        place(&self.path, matches!(self.origin, Origin::Parquet(_)), self.number)
    }
}

/// `FILE:LINE`, or `FILE, row ROW`.
pub(crate) fn place(path: &Path, is_parquet: bool, number: u64) -> String {
    format!("{}{}{number}", path.display(), if is_parquet { ", row " } else { ":" })
}

pub(crate) fn in_file(path: &Path, message: impl std::fmt::Display) -> Error {
    Error::Input(format!("{}: {message}", path.display()))
}
