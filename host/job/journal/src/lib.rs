//! A stream of JSON lines in a bounded number of files: a container's output, or a job's events.
//!
//! The files are `PATH`, `PATH.1`, `PATH.2` and so on, of which the oldest are removed. None is
//! ever renamed, so a reader can follow the writer without a lock.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Seek, SeekFrom, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::Serialize;
use serde::de::DeserializeOwned;

use sateen_machine::at_path;
use sateen_spec::Rotation;

/// The current time in RFC 3339 and UTC, always of one length so that it sorts as text.
pub fn timestamp() -> String {
    humantime::format_rfc3339_micros(SystemTime::now()).to_string()
}

fn file_of(path: &Path, number: u64) -> PathBuf {
    if number == 0 { path.to_owned() } else { path.with_extension(number.to_string()) }
}

/// The numbers of the files that exist.
fn numbers(path: &Path) -> impl Iterator<Item = u64> {
    let entries = fs::read_dir(path.parent().unwrap_or(path)).into_iter().flatten().flatten();
    // Skip a name like `PATH.01`, for which a reader would try to open `PATH.1` without end.
    entries.map(|entry| entry.path()).filter_map(move |file| {
        let number = file.extension().map_or(Some(0), |number| number.to_str()?.parse().ok())?;
        (file.file_name() == file_of(path, number).file_name()).then_some(number)
    })
}

pub struct JournalWriter {
    path: PathBuf,
    rotation: Rotation,
    number: u64,
    file: File,
    bytes: u64,
    /// Whether a crash or a full disk cut the last line short, so the next needs a newline first.
    is_cut: bool,
}

impl JournalWriter {
    /// Opens the newest file, to append where the last writer stopped.
    pub fn open(path: &Path, rotation: Rotation) -> io::Result<Self> {
        Self::open_file(path, rotation, numbers(path).max().unwrap_or(0))
    }

    fn open_file(path: &Path, rotation: Rotation, number: u64) -> io::Result<Self> {
        let file = File::options().create(true).read(true).append(true).open(file_of(path, number));
        let file = file.map_err(at_path(path))?;
        let (bytes, mut last) = (file.metadata()?.len(), *b"\n");
        file.read_at(&mut last, bytes.saturating_sub(1)).map_err(at_path(path))?;
        Ok(Self { path: path.to_owned(), rotation, number, file, bytes, is_cut: last != *b"\n" })
    }

    fn rotate(&mut self) -> io::Result<()> {
        *self = Self::open_file(&self.path, self.rotation, self.number + 1)?;
        let Some(oldest) = self.number.checked_sub(self.rotation.files.into()) else {
            return Ok(());
        };
        match fs::remove_file(file_of(&self.path, oldest)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            removed => removed.map_err(at_path(&self.path)),
        }
    }

    /// Appends a line. If rotation fails, the line is still written, and that error is returned.
    pub fn append(&mut self, entry: &impl Serialize) -> io::Result<()> {
        let rotated = if self.bytes >= self.rotation.file_bytes { self.rotate() } else { Ok(()) };
        let mut line = Vec::with_capacity(128);
        line.extend(self.is_cut.then_some(b'\n'));
        serde_json::to_writer(&mut line, entry)?;
        line.push(b'\n');
        self.bytes += line.len() as u64;
        let written = self.file.write_all(&line);
        self.is_cut = written.is_err();
        written.and(rotated)
    }
}

/// Reads from the oldest line that is kept, and skips files that are removed before their turn.
pub struct JournalReader {
    path: PathBuf,
    file: Option<(u64, BufReader<File>)>,
    /// The start of a line that is still being written.
    partial: Vec<u8>,
}

impl JournalReader {
    pub fn new(path: &Path) -> Self {
        Self { path: path.to_owned(), file: None, partial: Vec::new() }
    }

    /// Starts about `bytes` before the end.
    pub fn recent(path: &Path, mut bytes: u64) -> io::Result<Self> {
        let (mut reader, mut newest_first) = (Self::new(path), Vec::from_iter(numbers(path)));
        newest_first.sort_by_key(|&number| std::cmp::Reverse(number));
        for number in newest_first {
            let mut file = match File::open(file_of(path, number)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => continue,
                opened => opened.map_err(at_path(path))?,
            };
            let size = file.metadata()?.len();
            // If the seek lands inside a line, that line is skipped.
            file.seek(SeekFrom::Start(size.saturating_sub(bytes)))?;
            reader.file = Some((number, BufReader::new(file)));
            bytes = bytes.saturating_sub(size);
            if bytes == 0 {
                break;
            }
        }
        Ok(reader)
    }

    /// The next entry, or `None` until more is written.
    pub fn read<T: DeserializeOwned>(&mut self) -> Option<T> {
        loop {
            if let Some(entry) = self.read_from_file() {
                return Some(entry);
            }
            let is_later = |number: &u64| self.file.as_ref().is_none_or(|(own, _)| number > own);
            let next = numbers(&self.path).filter(is_later).min()?;
            // Read again: only once a later file exists is it certain that this one gets no more.
            if let Some(entry) = self.read_from_file() {
                return Some(entry);
            }
            self.partial.clear();
            match File::open(file_of(&self.path, next)) {
                Ok(file) => self.file = Some((next, BufReader::new(file))),
                Err(error) if error.kind() == io::ErrorKind::NotFound => {}
                Err(_) => return None,
            }
        }
    }

    fn read_from_file<T: DeserializeOwned>(&mut self) -> Option<T> {
        let (_, file) = self.file.as_mut()?;
        while file.read_until(b'\n', &mut self.partial).is_ok() && self.partial.ends_with(b"\n") {
            // A line that a full disk cut short is passed over.
            if let Ok(entry) = serde_json::from_slice(&std::mem::take(&mut self.partial)) {
                return Some(entry);
            }
        }
        None
    }
}

#[cfg(test)]
mod properties;

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_follower_sees_every_line_and_a_latecomer_the_newest() {
        let folder = tempfile::tempdir().unwrap();
        let (path, rotation) = (folder.path().join("log"), Rotation { file_bytes: 40, files: 3 });
        let mut follower = JournalReader::new(&path);
        for number in 100..225 {
            JournalWriter::open(&path, rotation).unwrap().append(&number).unwrap();
            assert_eq!([follower.read(), follower.read()], [Some(number), None]);
        }
        let mut latecomer = JournalReader::new(&path);
        assert!(std::iter::from_fn(|| latecomer.read::<u32>()).eq(200..225));
        let mut recent = JournalReader::recent(&path, 48).unwrap();
        assert!(std::iter::from_fn(|| recent.read::<u32>()).eq(213..225));
    }

    #[test]
    fn no_line_is_lost_when_the_oldest_file_has_gone_or_the_next_cannot_be_made() {
        let folder = tempfile::tempdir().unwrap();
        let (path, rotation) = (folder.path().join("log"), Rotation { file_bytes: 4, files: 2 });
        let mut writer = JournalWriter::open(&path, rotation).unwrap();
        (100..102).for_each(|number| writer.append(&number).unwrap());
        fs::remove_file(&path).unwrap();
        writer.append(&102).unwrap();
        fs::create_dir(file_of(&path, 3)).unwrap();
        writer.append(&103).unwrap_err();
        let mut reader = JournalReader::new(&path);
        assert!(std::iter::from_fn(|| reader.read::<u32>()).eq(101..104));
    }
}
