//! A container's output: written to a journal without its secrets, and read back merged by time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::io;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use sateen_model::ContainerId;
use sateen_spec::{Hidden, JournalReader, JournalWriter, Rotation, timestamp};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe::Receiver;

use super::files::{self, Files};

/// A longer line is stored as several.
const MAX_LINE_BYTES: u64 = 16 << 10;
/// Of the line that a failure is explained with.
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

/// The log that a container's two streams share.
pub(super) struct Recorder(Mutex<(JournalWriter, Hidden)>);

impl Recorder {
    pub(super) fn open(path: &Path, rotation: Rotation, hidden: &Path) -> io::Result<Self> {
        Ok(Self(Mutex::new((JournalWriter::open(path, rotation)?, Hidden::in_file(hidden)))))
    }

    /// Records `pipe` until its end, and returns the last line that was not blank.
    pub(super) async fn record(self: Arc<Self>, pipe: Receiver, stream: Stream) -> Option<String> {
        let mut pipe = BufReader::new(pipe);
        let (mut bytes, mut last) = (Vec::new(), None);
        while let Ok(1..) = (&mut pipe).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes).await {
            let (journal, hidden) = &mut *self.0.lock().unwrap_or_else(PoisonError::into_inner);
            hidden.hide(&mut bytes);
            let text = String::from_utf8_lossy(&bytes).trim_end_matches(['\n', '\r']).to_owned();
            let line = LogLine { time: timestamp(), stream, text };
            // A full disk costs log lines, but must not block or end the container.
            let _ = journal.append(&line);
            if !line.text.trim().is_empty() {
                last = Some(line.text);
            }
            bytes.clear();
        }
        Some(last?.chars().take(LAST_WORDS_CHARS).collect())
    }
}

/// A position in the logs of some containers.
pub struct Logs {
    root: PathBuf,
    wanted: Box<dyn Fn(&ContainerId) -> bool>,
    sources: BTreeMap<ContainerId, JournalReader>,
}

impl Logs {
    pub(super) fn new(root: &Path, wanted: Box<dyn Fn(&ContainerId) -> bool>) -> Self {
        Self { root: root.to_owned(), wanted, sources: BTreeMap::new() }
    }

    /// Gives `show` the lines that were written between the last call and this one, oldest first.
    pub fn read_new(
        &mut self,
        mut show: impl FnMut(&ContainerId, &LogLine) -> io::Result<()>,
    ) -> io::Result<()> {
        for id in files::list(&self.root).into_iter().filter(&self.wanted) {
            let reader = |id: &ContainerId| JournalReader::new(&Files::of(&self.root, id).log());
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
            // Or a container that never stops writing would keep the caller here.
            if line.time <= began {
                heads.extend(source.read::<LogLine>().map(|line| Reverse((line, place))));
            }
        }
        Ok(())
    }
}
