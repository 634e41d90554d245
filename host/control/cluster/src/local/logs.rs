//! A container's output: written to a journal without its secrets, and read back merged by time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use sateen_credentials::Redactor;
use sateen_job_folder::JobDir;
use sateen_journal::{JournalReader, JournalWriter, timestamp};
use sateen_model::ContainerId;
use sateen_spec::Rotation;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, BufReader};
use tokio::task::yield_now;

use super::files::{self, Files};

/// A longer line is stored as several.
const MAX_LINE_BYTES: u64 = 16 << 10;
/// The most lines between two checks for signals, however fast a container writes.
const LINES_A_TURN: u64 = 64;
/// The most characters of the last line, which is quoted to explain a failure.
const LAST_WORDS_CHARS: usize = 400;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Stream {
    Stdout,
    Stderr,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct LogLine {
    /// RFC 3339 in UTC, always of one length, so that it sorts as text.
    pub time: String,
    pub stream: Stream,
    pub text: String,
}

/// The path of a container's log, a journal of [`LogLine`]s in the container's folder.
pub(crate) fn log_of(root: &Path, id: &ContainerId) -> PathBuf {
    Files::of(root, id).log()
}

/// The end of a container's log, from about `bytes` of its files.
pub fn last_lines(dir: &JobDir, id: &ContainerId, bytes: u64) -> io::Result<Vec<LogLine>> {
    let mut log = JournalReader::recent(&log_of(&dir.containers(), id), bytes)?;
    // Without a cutoff, a container that never stops writing would keep the caller here.
    let began = timestamp();
    Ok(std::iter::from_fn(|| log.read()).take_while(|it: &LogLine| it.time <= began).collect())
}

/// The log that a container's two streams share.
pub(super) struct Recorder(Mutex<(JournalWriter, Redactor)>);

impl Recorder {
    pub(super) fn open(path: &Path, rotation: Rotation, hidden: &Path) -> io::Result<Self> {
        Ok(Self(Mutex::new((JournalWriter::open(path, rotation)?, Redactor::in_file(hidden)))))
    }

    /// Records `pipe` until its end, and returns the last line that was not blank.
    pub(super) async fn record(
        self: Arc<Self>,
        pipe: impl AsyncRead + Unpin,
        stream: Stream,
    ) -> Option<String> {
        let mut pipe = BufReader::new(pipe);
        let (mut bytes, mut last) = (Vec::new(), None);
        for turn in 1u64.. {
            let read = (&mut pipe).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut bytes).await;
            let read = read.unwrap_or(0) as u64;
            let goes_on = read > MAX_LINE_BYTES && !bytes.ends_with(b"\n");
            let line = self.write(&mut bytes, stream, goes_on);
            last = line.filter(|text| !text.trim().is_empty()).or(last);
            if read == 0 {
                break;
            }
            if turn % LINES_A_TURN == 0 {
                yield_now().await;
            }
        }
        Some(last?.chars().take(LAST_WORDS_CHARS).collect())
    }

    /// Adds a line of the shim's own.
    pub(super) fn note(&self, text: String) {
        self.write(&mut text.into_bytes(), Stream::Stderr, false);
    }

    /// Writes `bytes` as a line. If the line `goes_on`, holds back what may be a secret's start.
    fn write(&self, bytes: &mut Vec<u8>, stream: Stream, goes_on: bool) -> Option<String> {
        let (journal, hidden) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let shown = Some(hidden.take(bytes, goes_on)).filter(|shown| !shown.is_empty())?;
        let text = String::from_utf8_lossy(&shown);
        let text = if goes_on { &text } else { text.trim_end_matches(['\n', '\r']) };
        let line = LogLine { time: timestamp(), stream, text: text.into() };
        // A full disk costs log lines, but must not block or end the container.
        let _ = journal.append(&line);
        Some(line.text)
    }
}

/// A position in the logs of some containers.
pub struct Logs {
    root: PathBuf,
    wanted: Box<dyn Fn(&ContainerId) -> bool>,
    sources: BTreeMap<ContainerId, JournalReader>,
}

impl Logs {
    pub fn new(dir: &JobDir, wanted: impl Fn(&ContainerId) -> bool + 'static) -> Self {
        Self { root: dir.containers(), wanted: Box::new(wanted), sources: BTreeMap::new() }
    }

    /// Gives `show` the lines that were written between the last call and this one, oldest first.
    pub fn read_new(
        &mut self,
        mut show: impl FnMut(&ContainerId, &LogLine) -> io::Result<()>,
    ) -> io::Result<()> {
        for id in files::list(&self.root).into_iter().filter(&self.wanted) {
            let reader = |id: &ContainerId| JournalReader::new(&log_of(&self.root, id));
            self.sources.entry(id).or_insert_with_key(reader);
        }
        let began = timestamp();
        let mut sources: Vec<_> = self.sources.iter_mut().collect();
        let firsts = sources
            .iter_mut()
            .enumerate()
            .map(|(place, (_, source))| Some(Reverse((source.read::<LogLine>()?, place))));
        let mut heads: BinaryHeap<_> = firsts.flatten().collect();
        while let Some(Reverse((line, place))) = heads.pop() {
            let (id, source) = &mut sources[place];
            show(id, &line)?;
            // Without a cutoff, a container that never stops writing would keep the caller here.
            if line.time <= began {
                heads.extend(source.read::<LogLine>().map(|line| Reverse((line, place))));
            }
        }
        Ok(())
    }
}

#[cfg(test)]
mod properties;
