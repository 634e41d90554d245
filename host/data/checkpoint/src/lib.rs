//! Checkpoints: a manifest, and a file for each shard and plugin. See docs/checkpoints.md.
//!
//! Nothing here knows how a server holds its rows, so masters and commands can use this crate too.

mod digest;
mod export;
mod folder;
mod manifest;
mod ownership;
mod plugins;
mod read;
mod rename;
mod rows;
pub mod shard_file;
mod sorter;

use std::path::{Path, PathBuf};
use std::{fmt, io};

use sateen_model::{ShardId, Sharding};

pub use export::ExportError;
pub use folder::Pending;
pub use manifest::{Contents, FORMAT, MANIFEST, Manifest, SavedFile, SavedParameter, checksum};
pub use read::Item;
pub use rows::{RowBatch, column_widths, run_keys};

/// An error that names the file or folder at fault.
#[derive(Debug, thiserror::Error)]
#[error("{}: {reason}", path.display())]
pub struct CheckpointError {
    pub path: PathBuf,
    pub reason: String,
}

pub type Result<T> = std::result::Result<T, CheckpointError>;

impl CheckpointError {
    pub fn new(path: &Path, reason: impl fmt::Display) -> Self {
        Self { path: path.to_owned(), reason: reason.to_string() }
    }

    fn damaged(path: &Path, how: impl fmt::Display) -> Self {
        Self::new(path, format!("the checkpoint is damaged: {how}"))
    }

    pub fn io(path: &Path) -> impl Fn(io::Error) -> Self {
        move |error| Self::new(path, error)
    }
}

/// A checkpoint whose manifest is intact. Each shard's file is checked as it is read.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    path: PathBuf,
    manifest: Manifest,
}

impl Checkpoint {
    /// Opens the checkpoint at `path`, or the newest one if `path` is a folder of checkpoints.
    pub fn open(path: &Path) -> Result<Self> {
        let path = folder::newest(path)?;
        Ok(Self { manifest: Manifest::read(&path)?, path })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The files that are needed to restore `shards`.
    pub fn files_of(&self, shards: &[ShardId]) -> Vec<PathBuf> {
        let chain = |&shard: &ShardId| {
            (0..self.manifest.contents.chain(shard).len())
                .map(move |place| shard_file::path_of(&self.path, shard, place))
        };
        shards.iter().flat_map(chain).chain([self.path.join(MANIFEST)]).collect()
    }

    /// Whether a file of this name holds parameters. [`Self::open`] reads none of those.
    pub fn is_bulk(name: &str) -> bool {
        name.starts_with(shard_file::PREFIX)
    }

    pub fn sharding(&self) -> Result<Sharding> {
        let damaged = || CheckpointError::damaged(&self.path.join(MANIFEST), "it lacks a shard");
        self.manifest.sharding().ok_or_else(damaged)
    }

    pub fn manifest(&self) -> &Manifest {
        &self.manifest
    }
}
