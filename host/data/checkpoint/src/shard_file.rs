//! The format of a shard's file, as its writer and its reader share it.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use sateen_model::{Parameter, ShardId};
use xxhash_rust::xxh3::Xxh3Default;

use crate::RowBatch;
use crate::manifest::{SavedFile, checksum};

pub(crate) const PREFIX: &str = "shard-";
pub const MAGIC: u64 = u64::from_le_bytes(*b"SATEENSH");
/// The tags that say what an entry holds.
pub const END: u64 = 0;
pub const UPDATES: u64 = 1;
pub const RUN: u64 = 2;
pub const REMOVED: u64 = 3;

/// The path of a shard's file. `place` is 0 for the whole file, and from 1 for its increments.
pub fn path_of(folder: &Path, shard: ShardId, place: usize) -> PathBuf {
    match place {
        0 => folder.join(format!("{PREFIX}{:04}", shard.0)),
        _ => folder.join(format!("{PREFIX}{:04}.{place}", shard.0)),
    }
}

/// A file, with the length and checksum of what has passed through it.
pub struct Hashed<F> {
    pub inner: F,
    hash: Xxh3Default,
    bytes: u64,
}

impl<F> Hashed<F> {
    pub fn new(inner: F) -> Self {
        Self { inner, hash: Xxh3Default::new(), bytes: 0 }
    }

    fn count(&mut self, bytes: &[u8]) {
        self.hash.update(bytes);
        self.bytes += bytes.len() as u64;
    }

    pub fn summary(&self) -> SavedFile {
        SavedFile { bytes: self.bytes, xxh3_128: checksum(self.hash.digest128()) }
    }
}

impl<W: Write> Hashed<W> {
    pub fn put<T: Pod>(&mut self, values: &[T]) -> io::Result<()> {
        self.count(bytemuck::cast_slice(values));
        self.inner.write_all(bytemuck::cast_slice(values))
    }

    pub fn put_run(&mut self, parameter: &Parameter, run: &RowBatch) -> io::Result<()> {
        let RowBatch { keys, columns, steps } = run;
        self.put(&[RUN, parameter.id().0, keys.len() as u64])?;
        self.put(keys)?;
        self.put(steps)?;
        self.put(&parameter.storage().dtype.encode(&columns[0]))?;
        columns[1..].iter().try_for_each(|slot| self.put(slot))
    }
}

impl Hashed<BufReader<File>> {
    pub(crate) fn take<T: Pod>(&mut self, len: usize) -> io::Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(len);
        self.inner.read_exact(bytemuck::cast_slice_mut(&mut values))?;
        self.count(bytemuck::cast_slice(&values));
        Ok(values)
    }
}
