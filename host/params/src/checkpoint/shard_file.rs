//! The file of one shard: a section for each parameter, and in it runs of rows or slices.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufReader, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytemuck::Pod;
use sateen_model::{Parameter, ParameterId, ShardId, all_finite};
use xxhash_rust::xxh3::Xxh3Default;

use super::manifest::{SavedFile, checksum};
use super::{Checkpoint, CheckpointError, Contents, FORMAT, Result, SavedParameter};
use crate::block::Values;
use crate::schema::column_widths;
use crate::{Schema, Shard};

const MAGIC: u64 = u64::from_le_bytes(*b"SATEENSH");
/// Weights in a full run of rows. It is part of the format, and bounds a reader's memory.
const RUN_VALUES: usize = 16_384;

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

fn run_keys(parameter: &Parameter) -> usize {
    if parameter.is_table() { (RUN_VALUES / parameter.width()).max(1) } else { 1 }
}

/// A shard's file that may not be on disk yet. Waiting for that needs no lock on the shard.
pub struct Written {
    path: PathBuf,
    file: File,
    contents: Contents,
}

impl Written {
    pub fn sync(self) -> Result<Contents> {
        self.file.sync_all().map_err(CheckpointError::io(&self.path))?;
        Ok(self.contents)
    }
}

impl Shard {
    /// Writes this shard's share of `schemas` to `folder`.
    pub fn save(&mut self, folder: &Path, schemas: &[Arc<Schema>]) -> Result<Written> {
        let path = path_of(folder, self.id);
        self.write(&path, schemas).map_err(CheckpointError::io(&path))
    }

    fn write(&mut self, path: &Path, schemas: &[Arc<Schema>]) -> io::Result<Written> {
        let mut contents = Contents::default();
        let mut file = Hashed::new(BufWriter::new(File::create_new(path)?));
        file.put(&[MAGIC, FORMAT.into(), self.id.0.into(), schemas.len() as u64])?;
        for Schema { parameter, lineup, .. } in schemas.iter().map(|schema| &**schema) {
            let (layout, mut block) = (lineup.top(), self.blocks.get_mut(&parameter.id()));
            block.iter_mut().for_each(|block| self.memory.add(block.arrange(parameter, &layout)));
            let (block, used) = (block.as_deref(), 1 + layout.slots.len());
            let (updates, keys) =
                block.map_or((0, 0), |block| (block.counted(&layout), block.keys() as u64));
            file.put(&[parameter.id().0, updates, keys])?;
            let mut put_run = |keys: &[u64], columns: &[Vec<f32>]| {
                file.put(keys)?;
                columns[..used].iter().try_for_each(|column| file.put(column))
            };
            match block.map(|block| &block.values) {
                Some(Values::Table(table)) => table.runs(run_keys(parameter), used, put_run)?,
                Some(Values::Dense(dense)) => {
                    dense.slices().try_for_each(|(key, columns)| put_run(&[key], columns))?;
                }
                None => {}
            }
            let saved = SavedParameter {
                parameter: parameter.clone(),
                slots: layout.slots.clone(),
                keys,
                updates,
            };
            contents.parameters.insert(parameter.name().to_owned(), saved);
        }
        contents.files.insert(self.id, file.summary());
        Ok(Written { path: path.to_owned(), file: file.inner.into_inner()?, contents })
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
