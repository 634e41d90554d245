//! Turns a file, as editors and spreadsheets save it, into UTF-8.

mod problem;

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

pub use encoding_rs::Encoding;
use encoding_rs::UTF_8;
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

pub use problem::{Problem, Problems};

/// The longest line of a [`Text`].
pub const MAX_LINE_BYTES: usize = 16 << 20;
/// The size limit of a job file or a scenario, which is read whole. Real ones have a few KiB.
const MAX_DOCUMENT_BYTES: usize = 1 << 20;
/// The read buffer's size. This much of a file's start is also used to detect its line endings.
const BUFFER_BYTES: usize = 1 << 16;

/// Decodes `bytes` as their byte-order mark says, or else as `encoding`. UTF-8 passes through
/// unchecked, so that the caller can report the line of an invalid byte.
fn decoded(bytes: impl Read, encoding: Option<&'static Encoding>) -> impl Read {
    DecodeReaderBytesBuilder::new()
        .encoding(encoding)
        .bom_override(true)
        .utf8_passthru(encoding.is_none())
        .strip_bom(true)
        .build(bytes)
}

/// Reads a small file whole. `kind` is for the message about one that is too large.
pub fn read_document(path: &Path, kind: &str) -> Result<String, Problems> {
    let problem =
        |line: &str, message| Problem { place: format!("{}{line}", path.display()), message };
    let (mut bytes, most) = (Vec::new(), MAX_DOCUMENT_BYTES);
    File::open(path)
        .and_then(|file| decoded(file, None).take(most as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| problem("", error.to_string()))?;
    if bytes.len() > most {
        return Err(problem("", format!("a {kind} can hold at most {} MiB", most >> 20)).into());
    }
    let Some(start) = bytes.utf8_chunks().next() else { return Ok(String::new()) };
    let text = start.valid().replace("\r\n", "\n").replace('\r', "\n");
    if start.invalid().is_empty() {
        return Ok(text);
    }
    let line = format!(":{}", text.split('\n').count());
    Err(problem(&line, format!("this line is not UTF-8; save the {kind} as UTF-8 text")).into())
}

/// A data file that is read line by line. It may be compressed with gzip.
pub struct Text {
    bytes: Box<dyn BufRead>,
    ending: u8,
    encoding: Option<&'static Encoding>,
    /// The file and the length of its byte-order mark, if it needs no unpacking or decoding.
    verbatim: Option<(File, u64)>,
    offset: u64,
}

impl Text {
    /// `encoding` applies to a file without a byte-order mark, and is UTF-8 by default.
    pub fn open(path: &Path, encoding: Option<&'static Encoding>) -> io::Result<Self> {
        let (file, encoding) = (File::open(path)?, encoding.filter(|&it| it != UTF_8));
        let (start, bytes) = peek(file.try_clone()?)?;
        let is_gzip = start.starts_with(b"\x1f\x8b");
        let (marked, mark) = Encoding::for_bom(&start).unwrap_or((UTF_8, 0));
        let bytes = if is_gzip { Box::new(Gzip(MultiGzDecoder::new(bytes))) } else { bytes };
        let (start, bytes) = peek(decoded(bytes, encoding))?;
        // A carriage return at the very end of the buffer may be the first half of a CRLF.
        let has_return = start.split_last().is_some_and(|(_, rest)| rest.contains(&b'\r'));
        let is_verbatim = !is_gzip && marked == UTF_8 && encoding.is_none();
        Ok(Self {
            bytes: Box::new(BufReader::with_capacity(BUFFER_BYTES, bytes)),
            ending: if has_return && !start.contains(&b'\n') { b'\r' } else { b'\n' },
            encoding,
            verbatim: is_verbatim.then_some((file, mark as u64)),
            offset: 0,
        })
    }

    /// Replaces `line` with the next one, without its ending. False at the end of the file.
    ///
    /// Bytes that are not in the file's encoding are an error of the kind `InvalidData`.
    pub fn read_line(&mut self, line: &mut Vec<u8>) -> io::Result<bool> {
        line.clear();
        let (is_first, most) = (self.offset == 0, MAX_LINE_BYTES);
        let taken = (&mut self.bytes).take(most as u64 + 1).read_until(self.ending, line)?;
        self.offset += taken as u64;
        if taken > most {
            return Err(io::Error::other(format!("a line can hold at most {} MiB", most >> 20)));
        }
        for ending in [b'\n', b'\r'] {
            line.pop_if(|last| *last == ending);
        }
        // A decoder replaces invalid bytes, and a binary file shows NULs in its first line.
        let is_wrong = |text: &str| {
            self.encoding.is_some() && text.contains(char::REPLACEMENT_CHARACTER)
                || is_first && text.contains('\0')
        };
        match str::from_utf8(line) {
            Ok(text) if !is_wrong(text) => {
                // Concatenated files keep their byte-order marks.
                let mark = text.len() - text.trim_start_matches('\u{feff}').len();
                line.drain(..mark);
                Ok(taken > 0)
            }
            _ => {
                let why =
                    format!("this line is not {} text", self.encoding.unwrap_or(UTF_8).name());
                Err(io::Error::new(io::ErrorKind::InvalidData, why))
            }
        }
    }

    /// Where the next line starts.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Seeks to an [`Self::offset`]. False for a file that is unpacked or decoded, since that can
    /// only be read in order.
    pub fn seek(&mut self, offset: u64) -> io::Result<bool> {
        let Some((file, mark)) = &mut self.verbatim else { return Ok(false) };
        file.seek(SeekFrom::Start(*mark + offset))?;
        self.bytes = Box::new(BufReader::with_capacity(BUFFER_BYTES, file.try_clone()?));
        self.offset = offset;
        Ok(true)
    }
}

/// The first bytes of `bytes`, and a reader that still yields them.
fn peek(mut bytes: impl Read + 'static) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut start = Vec::new();
    (&mut bytes).take(BUFFER_BYTES as u64).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(bytes))))
}

/// Adds context to the gzip decoder's errors, which do not say what it was decoding.
struct Gzip<R>(MultiGzDecoder<R>);

impl<R: Read> Read for Gzip<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).map_err(|error| {
            io::Error::other(format!("the gzip data is cut off or damaged: {error}"))
        })
    }
}

#[cfg(test)]
mod tests;
