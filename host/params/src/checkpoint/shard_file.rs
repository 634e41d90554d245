//! The file of one shard: a section for each parameter, and in it runs of rows or slices.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};

use bytemuck::Pod;
use parking_lot::Mutex;
use sateen_model::{ParameterId, ShardId, all_finite};
use xxhash_rust::xxh3::Xxh3Default;

use super::manifest::{SavedFile, checksum};
use super::{Checkpoint, CheckpointError, Contents, FORMAT, Result, SavedParameter};
use crate::Shard;
use crate::block::{Block, run_keys};
use crate::schema::column_widths;

const MAGIC: u64 = u64::from_le_bytes(*b"SATEENSH");

/// Rows or one slice of a parameter. A section without keys gives one empty run.
pub(super) struct Run<'a> {
    pub(super) saved: &'a SavedParameter,
    /// The shard's own update count.
    pub(super) updates: u64,
    pub(super) keys: Vec<u64>,
    pub(super) columns: Vec<Vec<f32>>,
}

fn path_of(folder: &Path, shard: ShardId) -> PathBuf {
    folder.join(format!("shard-{:04}", shard.0))
}

impl Shard {
    /// Until it is saved or thawed, it keeps what it holds now for the save of this number.
    pub(crate) fn freeze(&mut self, save: u64) {
        self.blocks.values_mut().for_each(|block| block.freeze(&mut self.memory));
        self.frozen_for = Some(save);
    }

    pub(crate) fn thaw(&mut self, save: u64) {
        if self.frozen_for.take_if(|own| *own == save).is_some() {
            self.blocks.values_mut().for_each(|block| block.frozen = None);
        }
    }

    /// Writes a frozen shard to `folder`. It is locked only while a run is copied.
    pub(crate) fn save(shard: &Mutex<Self>, save: u64, folder: &Path) -> Result<Contents> {
        let path = path_of(folder, shard.lock().id);
        Self::write(shard, save, &path).map_err(CheckpointError::io(&path))
    }

    fn write(shard: &Mutex<Self>, save: u64, path: &Path) -> io::Result<Contents> {
        let gone = || io::Error::other("the shard has moved");
        let lock = || Some(shard.lock()).filter(|it| it.frozen_for == Some(save)).ok_or_else(gone);
        let describe = |block: &Block| {
            let (frozen, parameter) = (block.frozen.as_ref()?, block.schema.parameter.clone());
            let (slots, keys) = (frozen.layout.slots.clone(), frozen.keys as u64);
            Some(SavedParameter { parameter, slots, keys, updates: frozen.updates })
        };
        let (id, all) =
            lock().map(|it| (it.id, Vec::from_iter(it.blocks.values().filter_map(describe))))?;

        let mut contents = Contents::default();
        let mut file = Hashed::new(BufWriter::new(File::create_new(path)?));
        file.put(&[MAGIC, FORMAT.into(), id.0.into(), all.len() as u64])?;
        for saved in all {
            let parameter = saved.parameter.id();
            file.put(&[parameter.0, saved.updates, saved.keys])?;
            loop {
                let run = lock()?.blocks.get_mut(&parameter).ok_or_else(gone)?.thaw_run();
                let (keys, columns) = run.map_err(io::Error::other)?;
                if keys.is_empty() {
                    break;
                }
                file.put(&keys)?;
                columns.iter().try_for_each(|column| file.put(column))?;
            }
            contents.parameters.insert(saved.parameter.name().to_owned(), saved);
        }
        contents.files.insert(id, file.summary());
        file.inner.into_inner()?.sync_all().map(|()| contents)
    }
}

impl Checkpoint {
    /// Visits a shard's runs. They are well-formed, but only a return of `Ok` shows them unaltered.
    pub(super) fn read_shard(
        &self,
        shard: ShardId,
        mut visit: impl FnMut(Run<'_>) -> Result<()>,
    ) -> Result<()> {
        let path = path_of(&self.path, shard);
        let damaged = |how: &str| CheckpointError::damaged(&path, how);
        let failed = |error: io::Error| match error.kind() {
            io::ErrorKind::UnexpectedEof => damaged("it ends too early"),
            _ => CheckpointError::new(&path, error),
        };
        let (Some(sharding), Some(expected)) =
            (self.manifest.sharding(), self.manifest.contents.files.get(&shard))
        else {
            return Err(damaged("the manifest does not list it"));
        };
        let file = File::open(&path).map_err(failed)?;
        let bytes = file.metadata().map_err(failed)?.len();
        if bytes != expected.bytes {
            return Err(damaged(&format!("it has {bytes} bytes instead of {}", expected.bytes)));
        }

        let parameters = self.manifest.contents.parameters.values();
        let by_id: BTreeMap<_, _> = parameters.map(|saved| (saved.parameter.id(), saved)).collect();
        let mut file = Hashed::new(BufReader::new(file));
        let head: Vec<u64> = file.take(4).map_err(failed)?;
        if head[..3] != [MAGIC, FORMAT.into(), shard.0.into()] {
            return Err(damaged("its header is wrong"));
        }
        for _ in 0..head[3] {
            let section: Vec<u64> = file.take(3).map_err(failed)?;
            let saved = by_id
                .get(&ParameterId(section[0]))
                .ok_or_else(|| damaged("it holds an unknown parameter"))?;
            let (parameter, updates, mut left) = (&saved.parameter, section[1], section[2]);
            loop {
                let keys: Vec<u64> =
                    file.take(left.min(run_keys(parameter) as u64) as usize).map_err(failed)?;
                if !sharding.holds(shard, parameter, &keys) {
                    return Err(damaged("it holds a key of another shard"));
                }
                let rows = parameter.values_of(&keys) / parameter.width();
                let columns =
                    column_widths(parameter, &saved.slots).map(|width| file.take(rows * width));
                let columns: Vec<Vec<f32>> = columns.collect::<io::Result<_>>().map_err(failed)?;
                if !columns.iter().all(|column| all_finite(column)) {
                    return Err(damaged("it holds NaN or infinity"));
                }
                left -= keys.len() as u64;
                if saved.is_whole() {
                    visit(Run { saved, updates, keys, columns })?;
                }
                if left == 0 {
                    break;
                }
            }
        }
        if file.summary() == *expected {
            Ok(())
        } else {
            Err(damaged("its checksum does not match"))
        }
    }
}

/// A file, with the length and checksum of what has passed through it.
struct Hashed<F> {
    inner: F,
    hash: Xxh3Default,
    bytes: u64,
}

impl<F> Hashed<F> {
    fn new(inner: F) -> Self {
        Self { inner, hash: Xxh3Default::new(), bytes: 0 }
    }

    fn count(&mut self, bytes: &[u8]) {
        self.hash.update(bytes);
        self.bytes += bytes.len() as u64;
    }

    fn summary(&self) -> SavedFile {
        SavedFile { bytes: self.bytes, xxh3_128: checksum(self.hash.digest128()) }
    }
}

impl Hashed<BufWriter<File>> {
    fn put<T: Pod>(&mut self, values: &[T]) -> io::Result<()> {
        self.count(bytemuck::cast_slice(values));
        self.inner.write_all(bytemuck::cast_slice(values))
    }
}

impl Hashed<BufReader<File>> {
    fn take<T: Pod>(&mut self, len: usize) -> io::Result<Vec<T>> {
        let mut values = bytemuck::zeroed_vec(len);
        self.inner.read_exact(bytemuck::cast_slice_mut(&mut values))?;
        self.count(bytemuck::cast_slice(&values));
        Ok(values)
    }
}
