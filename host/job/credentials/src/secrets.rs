//! A job's secrets: a file for each, and a list of the texts that logs must not show.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{self, Read};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use aho_corasick::{AhoCorasick, AhoCorasickKind, MatchKind};
use sateen_machine::{at_path, write_atomically};
use sateen_model::mix;
use sateen_spec::{NAME_RULE, is_name};

const MAX_SECRET_BYTES: usize = 64 << 10;
const INSTEAD_OF_SECRET: &[u8] = b"[secret]";
const MAX_SECRETS: usize = 64;
/// The shortest line of a secret that is redacted. A shorter one would match all over a log.
const MIN_HIDDEN_BYTES: usize = 4;
/// Replaced secrets stay redacted until the list of hidden texts has grown to this size.
const MAX_RETIRED_BYTES: usize = 1 << 20;

#[derive(Clone, Debug)]
pub struct Secrets {
    folder: PathBuf,
    hidden: PathBuf,
}

impl Secrets {
    pub fn at(staging: &Path) -> Self {
        Self { folder: staging.join("secrets"), hidden: staging.join("hidden") }
    }

    pub fn create(&self) -> io::Result<()> {
        let created = DirBuilder::new().recursive(true).mode(0o700).create(&self.folder);
        created.map_err(at_path(&self.folder))?;
        write_atomically(&self.hidden, b"")
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// The texts to redact, one a line. The file is replaced whole before a new value can be read.
    pub fn hidden_file(&self) -> &Path {
        &self.hidden
    }

    /// The secrets' names, sorted.
    pub fn names(&self) -> Vec<String> {
        let entries = fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let names = entries.filter_map(|entry| entry.file_name().into_string().ok());
        let mut names: Vec<String> = names.filter(|name| is_name(name)).collect();
        names.sort();
        names
    }

    /// For each secret, a number that changes with its value and survives a change of master.
    pub fn versions(&self) -> BTreeMap<String, u64> {
        let version = |name: String| {
            let file = fs::metadata(self.folder.join(&name)).ok()?;
            let written =
                (file.mtime() as u64).wrapping_mul(1_000_000_000) ^ file.mtime_nsec() as u64;
            // File times are coarse, but a new value never has its predecessor's inode.
            Some((name, mix(written) ^ file.ino()))
        };
        self.names().into_iter().filter_map(version).collect()
    }

    pub fn get(&self, name: &str) -> Option<Vec<u8>> {
        is_name(name).then(|| fs::read(self.folder.join(name)).ok())?
    }

    /// Reads no more than it takes to tell that a value is too long.
    pub fn read_value(from: impl Read) -> io::Result<Vec<u8>> {
        let mut value = Vec::new();
        from.take(MAX_SECRET_BYTES as u64 + 1).read_to_end(&mut value)?;
        Ok(value)
    }

    pub fn read_file(path: &Path) -> io::Result<Vec<u8>> {
        File::open(path).and_then(Self::read_value).map_err(at_path(path))
    }

    /// Checks that this secret can be added to the secrets called `others`.
    pub fn check(name: &str, value: &[u8], others: &[String]) -> Result<(), String> {
        if !is_name(name) {
            // The name is not quoted, in case it is a value that was given in its place.
            return Err(format!("a secret needs a name of {NAME_RULE}"));
        }
        if !(1..=MAX_SECRET_BYTES).contains(&value.len()) {
            return Err(format!("secret `{name}` must hold 1 to {MAX_SECRET_BYTES} bytes"));
        }
        if others.iter().filter(|other| *other != name).count() >= MAX_SECRETS {
            return Err(format!("a job can have at most {MAX_SECRETS} secrets"));
        }
        Ok(())
    }

    /// Stores a secret, which must have passed [`Self::check`].
    pub fn set(&self, name: &str, value: &[u8]) -> io::Result<()> {
        let mut earlier = fs::read(&self.hidden).map_err(at_path(&self.hidden))?;
        earlier.truncate(MAX_RETIRED_BYTES);
        earlier.truncate(earlier.iter().rposition(|&byte| byte == b'\n').unwrap_or(0));
        let current: Vec<Vec<u8>> = self.names().iter().filter_map(|name| self.get(name)).collect();

        let (mut hidden, mut seen) = (Vec::new(), std::collections::BTreeSet::new());
        let texts = [value].into_iter().chain(current.iter().chain([&earlier]).map(Vec::as_slice));
        for line in texts.flat_map(|text| text.split(|&byte| byte == b'\n').map(<[u8]>::trim_ascii))
        {
            if line.len() >= MIN_HIDDEN_BYTES && seen.insert(line) {
                hidden.extend(line.iter().chain(b"\n"));
            }
        }
        write_atomically(&self.hidden, &hidden)?;
        write_atomically(&self.folder.join(name), value)
    }

    /// Removes a secret, which must be one of [`Self::names`].
    pub fn remove(&self, name: &str) -> io::Result<()> {
        fs::remove_file(self.folder.join(name)).map_err(at_path(&self.folder))
    }
}

/// Redacts secrets from texts, following [`Secrets::hidden_file`] as it changes.
pub struct Redactor {
    path: PathBuf,
    /// The file and its matcher. The file stays open, so a link count of 0 shows it was replaced.
    read: Option<(File, AhoCorasick)>,
}

impl Redactor {
    pub fn in_file(path: &Path) -> Self {
        Self { path: path.to_owned(), read: None }
    }

    fn load(&self) -> Option<(File, AhoCorasick)> {
        let (mut file, mut lines) = (File::open(&self.path).ok()?, Vec::new());
        file.read_to_end(&mut lines).ok()?;
        let texts = lines.split(|&byte| byte == b'\n').filter(|text| !text.is_empty());
        let mut builder = AhoCorasick::builder();
        // The default, a DFA, takes quadratic time to build for a long text that repeats itself.
        builder.kind(Some(AhoCorasickKind::ContiguousNFA)).match_kind(MatchKind::LeftmostLongest);
        Some((file, builder.build(texts).ok()?))
    }

    pub fn hide(&mut self, line: &mut Vec<u8>) {
        *line = self.take(line, false);
    }

    /// Drains `bytes`, and returns them redacted. If the line `goes_on`, a tail that may be the
    /// beginning of a secret or of a UTF-8 character stays in `bytes`.
    pub fn take(&mut self, bytes: &mut Vec<u8>, goes_on: bool) -> Vec<u8> {
        let is_current = |file: &File| file.metadata().is_ok_and(|file| file.nlink() > 0);
        if !self.read.as_ref().is_some_and(|(file, _)| is_current(file)) {
            self.read = self.load().or(self.read.take());
        }
        let (texts, mut end) = (self.read.as_ref().map(|(_, texts)| texts), bytes.len());
        if goes_on {
            end = end.saturating_sub(texts.map_or(0, AhoCorasick::max_pattern_len).max(1));
            let is_inner = |at: &usize| bytes.get(*at).is_some_and(|byte| byte & 0xc0 == 0x80);
            end -= (1..=end).rev().take(3).take_while(is_inner).count();
        }
        let (mut shown, mut taken) = (Vec::with_capacity(end), 0);
        let found = texts.into_iter().flat_map(|texts| texts.find_iter(&bytes[..]));
        for secret in found.take_while(|secret| secret.start() < end) {
            shown.extend(bytes[taken..secret.start()].iter().chain(INSTEAD_OF_SECRET));
            taken = secret.end();
        }
        shown.extend_from_slice(&bytes[taken..end.max(taken)]);
        bytes.drain(..end.max(taken));
        shown
    }
}
