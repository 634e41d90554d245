//! A container's output: written as one JSON object a line, and read back merged by time.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::fs::File;
use std::io::{self, BufRead, Write};
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::net::unix::pipe::Receiver;

use super::files::{self, Files};
use crate::ContainerId;

/// A longer line is stored as several.
const MAX_LINE_BYTES: u64 = 16 << 10;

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

/// Copies `pipe` to `log` until its end, and returns the last line that was not blank.
pub(super) async fn record(pipe: Receiver, stream: Stream, mut log: File) -> Option<String> {
    let mut pipe = BufReader::new(pipe);
    let (mut bytes, mut last) = (Vec::new(), None);
    while (&mut pipe).take(MAX_LINE_BYTES).read_until(b'\n', &mut bytes).await.is_ok_and(|n| n > 0)
    {
        let text = String::from_utf8_lossy(&bytes).trim_end_matches(['\n', '\r']).to_owned();
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let line = LogLine { time, stream, text };
        if let Ok(json) = serde_json::to_string(&line) {
            // A full disk costs log lines, but must not block or end the container.
            let _ = log.write_all((json + "\n").as_bytes());
        }
        if !line.text.trim().is_empty() {
            last = Some(line.text);
        }
        bytes.clear();
    }
    last
}

/// A position in the logs of some containers.
pub struct Logs {
    root: PathBuf,
    wanted: Box<dyn Fn(&ContainerId) -> bool>,
    sources: BTreeMap<ContainerId, Source>,
}

struct Source {
    file: io::BufReader<File>,
    /// The start of a line that is still being written.
    partial: Vec<u8>,
}

impl Source {
    fn next(&mut self) -> Option<LogLine> {
        while self.file.read_until(b'\n', &mut self.partial).is_ok()
            && self.partial.ends_with(b"\n")
        {
            // A line that a full disk cut short is passed over.
            if let Ok(line) = serde_json::from_slice(&std::mem::take(&mut self.partial)) {
                return Some(line);
            }
        }
        None
    }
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
        for id in files::list(&self.root) {
            if (self.wanted)(&id)
                && !self.sources.contains_key(&id)
                && let Ok(file) = File::open(Files::of(&self.root, &id).log())
            {
                self.sources
                    .insert(id, Source { file: io::BufReader::new(file), partial: Vec::new() });
            }
        }
        let began = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let mut sources: Vec<_> = self.sources.iter_mut().collect();
        let firsts = sources
            .iter_mut()
            .enumerate()
            .map(|(place, (_, source))| Some(Reverse((source.next()?, place))));
        let mut heads: BinaryHeap<_> = firsts.flatten().collect();
        while let Some(Reverse((line, place))) = heads.pop() {
            let (id, source) = &mut sources[place];
            show(id, &line)?;
            // Or a container that never stops writing would keep the caller here.
            if line.time <= began {
                heads.extend(source.next().map(|line| Reverse((line, place))));
            }
        }
        Ok(())
    }
}
