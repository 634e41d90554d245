//! Reads a text file line by line, in bounded memory.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};

use crate::{Error, Result};

const MAX_LINE_BYTES: u64 = 16 << 20;
/// The start of a file, from which its layout is found.
const SAMPLE_LINES: usize = 1000;
const SAMPLE_BYTES: usize = 64 << 20;

/// Starts of files that are not plain UTF-8 text, and what to tell the user.
const FOREIGN: [(&[u8], &str); 5] = [
    (b"\x1f\x8b", "it is compressed with gzip; unpack it first"),
    (b"PK\x03\x04", "it is a zip archive or a spreadsheet; save it as CSV"),
    (b"PAR1\x15", "it is a Parquet file; save it as CSV"),
    (b"\xff\xfe", "it is UTF-16 text; save it as UTF-8"),
    (b"\xfe\xff", "it is UTF-16 text; save it as UTF-8"),
];

pub(crate) struct Lines {
    path: PathBuf,
    file: BufReader<File>,
    line: Vec<u8>,
    /// Of the current line, from 1.
    number: u64,
}

/// A place between two lines.
#[derive(Clone, Copy)]
pub(crate) struct Mark {
    offset: u64,
    number: u64,
}

impl Lines {
    pub(crate) fn open(path: &Path) -> Result<Self> {
        let open = || {
            if !fs::metadata(path)?.is_file() {
                return Err(io::Error::other(
                    "not a regular file, which every trainer could read again",
                ));
            }
            let mut file = BufReader::with_capacity(1 << 16, File::open(path)?);
            let start = file.fill_buf()?;
            if let Some((_, advice)) = FOREIGN.iter().find(|(magic, _)| start.starts_with(magic)) {
                return Err(io::Error::other(*advice));
            }
            if start.contains(&b'\r') && !start.contains(&b'\n') {
                return Err(io::Error::other(
                    "its lines end in a carriage return alone; save it with LF or CRLF",
                ));
            }
            if start.starts_with("\u{feff}".as_bytes()) {
                file.consume(3);
            }
            Ok(file)
        };
        let file = open().map_err(|error| in_file(path, error))?;
        Ok(Self { path: path.to_owned(), file, line: Vec::new(), number: 0 })
    }

    /// The first lines of a file, with their numbers.
    pub(crate) fn sample(path: &Path) -> Result<Vec<(u64, Vec<u8>)>> {
        let (mut lines, mut sample, mut bytes) = (Self::open(path)?, Vec::new(), 0);
        while sample.len() < SAMPLE_LINES && bytes < SAMPLE_BYTES && lines.advance()? {
            bytes += lines.line.len();
            sample.push((lines.number, lines.line().to_vec()));
        }
        if sample.is_empty() { Err(in_file(path, "the file is empty")) } else { Ok(sample) }
    }

    /// Moves to the next line that is not blank. False at the end.
    pub(crate) fn advance(&mut self) -> Result<bool> {
        loop {
            self.line.clear();
            self.number += 1;
            let read = (&mut self.file).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut self.line);
            match read.map_err(|error| in_file(&self.path, error))? as u64 {
                0 => return Ok(false),
                bytes if bytes > MAX_LINE_BYTES => {
                    return Err(Error::Input(format!(
                        "{}: a line can hold at most {} MiB",
                        self.place(),
                        MAX_LINE_BYTES >> 20
                    )));
                }
                _ if self.line.trim_ascii().is_empty() => {}
                _ => return Ok(true),
            }
        }
    }

    /// After the current line.
    pub(crate) fn mark(&mut self) -> Result<Mark> {
        let offset = self.file.stream_position().map_err(|error| in_file(&self.path, error))?;
        Ok(Mark { offset, number: self.number })
    }

    pub(crate) fn seek(&mut self, Mark { offset, number }: Mark) -> Result<()> {
        self.number = number;
        let sought = self.file.seek(SeekFrom::Start(offset));
        sought.map(drop).map_err(|error| in_file(&self.path, error))
    }

    /// Without its line ending.
    pub(crate) fn line(&self) -> &[u8] {
        let line = self.line.strip_suffix(b"\n").unwrap_or(&self.line);
        line.strip_suffix(b"\r").unwrap_or(line)
    }

    pub(crate) fn number(&self) -> u64 {
        self.number
    }

    /// `FILE:LINE`.
    pub(crate) fn place(&self) -> String {
        format!("{}:{}", self.path.display(), self.number)
    }
}

pub(crate) fn in_file(path: &Path, message: impl std::fmt::Display) -> Error {
    Error::Input(format!("{}: {message}", path.display()))
}

/// A piece of a file, as a message quotes it.
pub(crate) fn quoted(text: &[u8]) -> String {
    const MOST_BYTES: usize = 40;
    let shown = String::from_utf8_lossy(&text[..text.len().min(MOST_BYTES)]);
    format!("{shown:?}{}", if text.len() > MOST_BYTES { "…" } else { "" })
}

/// `None` also for "inf" and "nan".
pub(crate) fn number(text: &[u8]) -> Option<f64> {
    str::from_utf8(text).ok()?.parse().ok().filter(|number: &f64| number.is_finite())
}
