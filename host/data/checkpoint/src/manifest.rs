//! The manifest: the file that describes a checkpoint, and has its other files' checksums.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::Path;

use sateen_model::{Lineage, Parameter, Plugins, Position, ShardId, Sharding, Slot};
use sateen_spec::PluginUse;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_128;

use crate::{CheckpointError, Result};

/// The format version, the only one released. Code for a later format must still read this one.
pub const FORMAT: u32 = 2;

pub const MANIFEST: &str = "manifest";
const MAGIC: &str = "sateen-checkpoint";
const MAX_BYTES: u64 = 64 << 20;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Manifest {
    pub job: String,
    #[serde(default)]
    pub lineage: Lineage,
    /// Whether the checkpoint was saved on schedule. Such a one is removed before any other.
    #[serde(default)]
    pub is_periodic: bool,
    /// The job's position. Its `trainers` is empty in sync mode, where all are at the same step.
    #[serde(flatten)]
    pub position: Position,
    pub seed: u64,
    /// The plugins that were running.
    #[serde(flatten)]
    pub plugins: Plugins,
    /// The plugins that the job file named, by keys such as `optimizers.default`. The checkpoint
    /// holds the plugin that was running for each key.
    pub declared: BTreeMap<String, PluginUse>,
    pub contents: Contents,
}

/// What some shards saved. The contents of all shards are merged into the manifest.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Contents {
    pub parameters: BTreeMap<String, SavedParameter>,
    pub files: BTreeMap<ShardId, SavedFile>,
    /// The increments that follow each shard's whole file, oldest first.
    pub increments: BTreeMap<ShardId, Vec<SavedFile>>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SavedParameter {
    pub parameter: Parameter,
    pub slots: Vec<Slot>,
    /// The number of rows or slices.
    pub keys: u64,
    /// The highest update count of any shard.
    pub updates: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct SavedFile {
    pub bytes: u64,
    pub xxh3_128: String,
}

impl SavedParameter {
    /// The column that holds a slot of the same name and shape.
    pub fn column_of(&self, slot: &Slot) -> Option<usize> {
        self.slots.iter().position(|saved| saved.is_like(slot)).map(|place| place + 1)
    }

    /// Those of `slots` that the checkpoint has no values for.
    pub fn fresh<'a>(&self, slots: &'a [Slot]) -> impl Iterator<Item = &'a Slot> {
        slots.iter().filter(|slot| self.column_of(slot).is_none())
    }

    /// False for a dense tensor that was still getting its initial values. It counts as absent.
    pub(crate) fn is_whole(&self) -> bool {
        self.parameter.is_table() || self.keys == self.parameter.slices()
    }
}

impl Contents {
    /// A shard's whole file, and then its increments.
    pub fn chain(&self, shard: ShardId) -> Vec<SavedFile> {
        let increments = self.increments.get(&shard).into_iter().flatten();
        self.files.get(&shard).into_iter().chain(increments).cloned().collect()
    }

    pub fn merge(&mut self, other: Self) {
        self.files.extend(other.files);
        self.increments.extend(other.increments);
        for (name, theirs) in other.parameters {
            let (keys, updates) = (theirs.keys, theirs.updates);
            let ours = self.parameters.entry(name).or_insert(SavedParameter { keys: 0, ..theirs });
            ours.keys += keys;
            ours.updates = ours.updates.max(updates);
        }
    }
}

impl Manifest {
    /// Whether the checkpoint holds nothing that a new job lacks.
    pub fn is_blank(&self) -> bool {
        (self.position.step, self.position.amendments) == (0, 0)
            && self.parameters().all(|saved| saved.keys == 0)
    }

    /// Whether both describe the same state, whenever and why they were saved.
    pub fn holds_the_same(&self, other: &Self) -> bool {
        let state = |it: &Self| {
            let bare = Self { lineage: Lineage::default(), is_periodic: false, ..it.clone() };
            serde_json::to_value(bare).ok()
        };
        state(self) == state(other)
    }

    /// As [`Self::holds_the_same`], but ignores the shard files, whose rows a resume can reorder.
    pub fn same_except_files(&self, other: &Self) -> bool {
        let parameters = self.contents.parameters.clone();
        let contents = Contents { parameters, ..other.contents.clone() };
        Self { contents, ..self.clone() }.holds_the_same(other)
    }

    /// The parameters that were saved whole, sorted by name.
    pub fn parameters(&self) -> impl Iterator<Item = &SavedParameter> {
        self.contents.parameters.values().filter(|saved| saved.is_whole())
    }

    /// Those of [`Self::parameters`] that users see.
    pub fn model(&self) -> impl Iterator<Item = &SavedParameter> {
        self.parameters().filter(|saved| saved.parameter.is_of_model())
    }

    /// The sum of all parameters' update counts, which grows as the model is trained.
    pub fn updates(&self) -> u64 {
        self.parameters().fold(0, |sum, saved| sum.saturating_add(saved.updates))
    }

    pub fn shards(&self) -> u32 {
        self.contents.files.len() as u32
    }

    /// The total size of all shards' files.
    pub fn bytes(&self) -> u64 {
        let Contents { files, increments, .. } = &self.contents;
        let all = files.values().chain(increments.values().flatten());
        all.fold(0, |sum, file| sum.saturating_add(file.bytes))
    }

    /// The most increments that any shard has.
    pub fn increments(&self) -> usize {
        self.contents.increments.values().map(Vec::len).max().unwrap_or(0)
    }

    /// The job's sharding, or `None` if a shard has no file.
    pub(crate) fn sharding(&self) -> Option<Sharding> {
        Sharding::new(self.shards())
            .filter(|all| all.shards().eq(self.contents.files.keys().copied()))
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        let path = folder.join(MANIFEST);
        if self.sharding().is_none() {
            return Err(CheckpointError::new(&path, "not every shard was saved"));
        }
        let write = || {
            let body = serde_json::to_string_pretty(self)? + "\n";
            let text = format!("{MAGIC} {FORMAT} {}\n{body}", checksum(xxh3_128(body.as_bytes())));
            check_size(text.len() as u64)?;
            // This may replace a manifest, which a crash must not leave half written.
            let fresh = path.with_extension("new");
            let mut file = File::create(&fresh)?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            fs::rename(&fresh, &path)?;
            File::open(folder)?.sync_all()
        };
        write().map_err(CheckpointError::io(&path))
    }

    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(MANIFEST);
        let damaged = |how: &str| CheckpointError::damaged(&path, how);
        let mut bytes = Vec::new();
        File::open(&path)
            .and_then(|file| check_size(file.metadata()?.len()).map(|()| file))
            .and_then(|file| file.take(MAX_BYTES).read_to_end(&mut bytes))
            .map_err(CheckpointError::io(&path))?;
        let text = str::from_utf8(&bytes).map_err(|_| damaged("it is not text"))?;
        let (head, body) = text.split_once('\n').ok_or_else(|| damaged("it is cut short"))?;
        let [MAGIC, format, sum] = head.splitn(3, ' ').collect::<Vec<_>>()[..] else {
            return Err(damaged("its first line is wrong"));
        };
        if format != FORMAT.to_string() {
            let reason =
                format!("it has format {format}, and this version of Sateen reads format {FORMAT}");
            return Err(CheckpointError::new(&path, reason));
        }
        if sum != checksum(xxh3_128(body.as_bytes())) {
            return Err(damaged("its checksum does not match"));
        }
        let manifest: Self =
            serde_json::from_str(body).map_err(|error| damaged(&error.to_string()))?;
        manifest.sharding().ok_or_else(|| damaged("it lacks a shard"))?;
        Ok(manifest)
    }
}

/// Limits saves as well as reads, so that an unreadable checkpoint never replaces a readable one.
fn check_size(bytes: u64) -> io::Result<()> {
    let too_large = || format!("a manifest can have at most {} MiB", MAX_BYTES >> 20);
    if bytes <= MAX_BYTES { Ok(()) } else { Err(io::Error::other(too_large())) }
}

pub fn checksum(hash: u128) -> String {
    format!("{hash:032x}")
}
