//! Turns a file, as editors, spreadsheets and gzip save it, into lines of UTF-8.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Cursor, Read, Seek, SeekFrom};
use std::path::Path;

use encoding_rs::{Encoding, UTF_8, WINDOWS_1252};
use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::read::MultiGzDecoder;

/// Of a job file or a scenario, which is read whole. The largest real ones have a few KiB.
const MAX_DOCUMENT_BYTES: u64 = 1 << 20;
/// Also the start of a file that shows how its lines end.
const BUFFER_BYTES: usize = 1 << 16;

/// A file that is read line by line.
pub struct Text {
    bytes: Box<dyn BufRead>,
    ending: u8,
    /// The file and the length of its byte-order mark, if `bytes` are the file's own.
    verbatim: Option<(File, u64)>,
    offset: u64,
}

impl Text {
    pub fn open(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let (start, bytes) = peek(file.try_clone()?)?;
        let is_gzip = start.starts_with(b"\x1f\x8b");
        let (start, bytes) =
            if is_gzip { peek(Gzip(MultiGzDecoder::new(bytes)))? } else { (start, bytes) };
        if let Some(advice) = foreign(&start) {
            let subject = if is_gzip { "what gzip holds" } else { "it" };
            return Err(io::Error::other(format!("{subject} is {advice}")));
        }
        let (encoding, mark) = Encoding::for_bom(&start).unwrap_or((UTF_8, 0));
        let (start, bytes) =
            peek(DecodeReaderBytesBuilder::new().utf8_passthru(true).strip_bom(true).build(bytes))?;
        // A carriage return at the very end may be the first half of a pair.
        let has_return = start.split_last().is_some_and(|(_, rest)| rest.contains(&b'\r'));
        Ok(Self {
            bytes: Box::new(BufReader::with_capacity(BUFFER_BYTES, bytes)),
            ending: if has_return && !start.contains(&b'\n') { b'\r' } else { b'\n' },
            verbatim: (!is_gzip && encoding == UTF_8).then_some((file, mark as u64)),
            offset: 0,
        })
    }

    /// Replaces `line` with the next one, without its ending. It returns the bytes that it took: 0
    /// at the end, and over `limit` if it gave up on the line.
    pub fn read_line(&mut self, line: &mut Vec<u8>, limit: u64) -> io::Result<u64> {
        line.clear();
        let taken = (&mut self.bytes).take(limit + 1).read_until(self.ending, line)? as u64;
        self.offset += taken;
        for ending in [b'\n', b'\r'] {
            line.pop_if(|last| *last == ending);
        }
        // Each line is judged alone, so it reads the same wherever a reader starts.
        if str::from_utf8(line).is_err() {
            *line = WINDOWS_1252.decode_without_bom_handling(line).0.into_owned().into_bytes();
        }
        Ok(taken)
    }

    /// Where the next line starts.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Goes to an [`Self::offset`]. False for gzip and UTF-16, which can only be read in order.
    pub fn seek(&mut self, offset: u64) -> io::Result<bool> {
        let Some((file, mark)) = &mut self.verbatim else { return Ok(false) };
        file.seek(SeekFrom::Start(*mark + offset))?;
        self.bytes = Box::new(BufReader::with_capacity(BUFFER_BYTES, file.try_clone()?));
        self.offset = offset;
        Ok(true)
    }
}

/// A small file, whole. `kind` is for the message about one that is too large.
pub fn read_document(path: &Path, kind: &str) -> io::Result<String> {
    let (mut text, mut line, mut document) = (Text::open(path)?, Vec::new(), String::new());
    while text.read_line(&mut line, MAX_DOCUMENT_BYTES)? > 0 {
        if text.offset > MAX_DOCUMENT_BYTES {
            let most = MAX_DOCUMENT_BYTES >> 20;
            return Err(io::Error::other(format!("a {kind} can hold at most {most} MiB")));
        }
        document.extend([&String::from_utf8_lossy(&line), "\n"]);
    }
    Ok(document)
}

/// The first bytes, and a reader that still has them.
fn peek(mut bytes: impl Read + 'static) -> io::Result<(Vec<u8>, Box<dyn Read>)> {
    let mut start = Vec::new();
    (&mut bytes).take(BUFFER_BYTES as u64).read_to_end(&mut start)?;
    Ok((start.clone(), Box::new(Cursor::new(start).chain(bytes))))
}

/// What a file is that cannot be read as text, and what to do about it.
fn foreign(start: &[u8]) -> Option<&'static str> {
    Some(match start {
        [b'P', b'K', 3, 4, ..] | [b'P', b'K', 5, 6, ..] => {
            "a zip archive or a spreadsheet, such as xlsx; unpack it, or save it as text"
        }
        [0xd0, 0xcf, 0x11, 0xe0, ..] => "an Office file, such as xls; save it as text",
        [b'B', b'Z', b'h', _, b'1', b'A', b'Y', ..] => {
            "compressed with bzip2; unpack it, or use gzip"
        }
        [0xfd, b'7', b'z', b'X', b'Z', ..] => "compressed with xz; unpack it, or use gzip",
        [0x28, 0xb5, 0x2f, 0xfd, ..] => "compressed with zstd; unpack it, or use gzip",
        [0x04, 0x22, 0x4d, 0x18, ..] => "compressed with lz4; unpack it, or use gzip",
        [0x1f, 0x8b, ..] => "compressed with gzip again; unpack it",
        [b'7', b'z', 0xbc, 0xaf, ..] => "a 7z archive; unpack it",
        [b'P', b'A', b'R', b'1' | b'E', 0x15, ..] => "a Parquet file, and not text",
        [b'O', b'b', b'j', 1, ..] => "an Avro file, and not text",
        [0xff, 0xfe, 0, 0, ..] | [0, 0, 0xfe, 0xff, ..] => "UTF-32 text; save it as UTF-8",
        _ if start.starts_with(b"ARROW1\0") => "an Arrow or Feather file, and not text",
        _ if matches!(start.get(257..263), Some(b"ustar\0" | b"ustar ")) && start[99] == 0 => {
            "a tar archive; unpack it"
        }
        [_, 0, _, 0, ..] | [0, _, 0, _, ..] => {
            "binary, or UTF-16 text without a byte-order mark; save it as UTF-8"
        }
        _ => return None,
    })
}

/// The decoder's own errors do not say what it was decoding.
struct Gzip<R>(MultiGzDecoder<R>);

impl<R: Read> Read for Gzip<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).map_err(|error| {
            io::Error::new(error.kind(), format!("the gzip data is cut off or damaged: {error}"))
        })
    }
}

#[cfg(test)]
mod tests;
