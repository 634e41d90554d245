//! Writes frozen shards to their files.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufWriter};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::{Mutex, MutexGuard};
use sateen_checkpoint::shard_file::{END, Hashed, MAGIC, REMOVED, UPDATES, path_of};
use sateen_checkpoint::{
    CheckpointError, Contents, FORMAT, Result, SavedFile, SavedParameter, run_keys,
};
use sateen_model::ShardId;

use crate::block::Block;
use crate::{Schema, Shard};

/// A shard writes about this many bytes before the next has its turn. A turn begins with a look at
/// all its parameters, so it must not get shorter as they get smaller.
const BYTES_A_TURN: usize = 1 << 20;

/// Writes `shards` in turns, so that none keeps rows set aside for long. A shard is locked only
/// while a run is copied. `turns` counts the turns, and each file that is begun or ended.
pub(crate) fn write_shards(
    shards: &[&Mutex<Shard>],
    save: u64,
    folder: &Path,
    turns: &AtomicU64,
) -> Result<Contents> {
    // All shards share one `Contents`, since it describes every parameter.
    let mut contents = Contents::default();
    let writers = shards.iter().map(|shard| {
        turns.fetch_add(1, Relaxed);
        Writer::begin(shard, save, folder, &mut contents)
    });
    let mut writers = writers.collect::<Result<Vec<_>>>()?;
    while writers.iter().any(|writer| !writer.unwritten.is_empty()) {
        for writer in &mut writers {
            writer.take_turn().map_err(CheckpointError::io(&writer.path))?;
            turns.fetch_add(1, Relaxed);
        }
    }
    for writer in writers {
        let failed = writer.path.clone();
        contents.merge(writer.end().map_err(CheckpointError::io(&failed))?);
        turns.fetch_add(1, Relaxed);
    }
    Ok(contents)
}

struct Writer<'a> {
    shard: &'a Mutex<Shard>,
    id: ShardId,
    save: u64,
    path: PathBuf,
    /// The shard's earlier files, to which this one is an increment.
    chain: Vec<SavedFile>,
    /// The file being written. `None` if the shard is unchanged since `chain`.
    file: Option<Hashed<BufWriter<File>>>,
    /// The parameters that have keys left. The last is being written.
    unwritten: Vec<Arc<Schema>>,
}

fn gone() -> io::Error {
    io::Error::other("the shard has moved, or a full server has waited too long for this save")
}

impl<'a> Writer<'a> {
    fn begin(
        shard: &'a Mutex<Shard>,
        save: u64,
        folder: &Path,
        contents: &mut Contents,
    ) -> Result<Self> {
        let (id, (chain, file, unwritten)) = (shard.lock().id, Default::default());
        let path = path_of(folder, id, 0);
        let mut writer = Self { shard, id, save, path, chain, file, unwritten };
        contents.merge(writer.open(folder).map_err(CheckpointError::io(&writer.path))?);
        Ok(writer)
    }

    fn lock(&self) -> io::Result<MutexGuard<'a, Shard>> {
        let is_own = |it: &MutexGuard<'_, Shard>| {
            it.saving.frozen.as_ref().is_some_and(|it| it.save == self.save)
        };
        Some(self.shard.lock()).filter(is_own).ok_or_else(gone)
    }

    /// Begins the file, and returns the parameters that it has.
    fn open(&mut self, folder: &Path) -> io::Result<Contents> {
        let describe = |block: &mut Block| {
            let (frozen, parameter) = (block.frozen.as_mut()?, block.schema.parameter.clone());
            let (slots, keys) = (frozen.layout.slots.clone(), frozen.keys as u64);
            let saved = SavedParameter { parameter, slots, keys, updates: frozen.updates };
            let unwritten = frozen.has_keys_left().then(|| block.schema.clone());
            Some((saved, std::mem::take(&mut frozen.removed), unwritten))
        };
        let mut shard = self.lock()?;
        let freeze = shard.saving.frozen.clone().ok_or_else(gone)?;
        let all = Vec::from_iter(shard.blocks.values_mut().filter_map(describe));
        drop(shard);

        let hidden =
            BTreeSet::from_iter(all.iter().filter_map(|it| it.0.parameter.candidates_id()));
        let mut contents = Contents::default();
        for (saved, ..) in all.iter().filter(|(it, ..)| !hidden.contains(&it.parameter.id())) {
            contents.parameters.insert(saved.parameter.name().to_owned(), saved.clone());
        }
        if let Some((base, chain)) = freeze.base {
            for place in 0..chain.len() {
                share(&path_of(&base, self.id, place), &path_of(folder, self.id, place))?;
            }
            (self.path, self.chain) = (path_of(folder, self.id, chain.len()), chain);
        }
        if freeze.is_unchanged {
            return Ok(contents);
        }
        let file = self.file.insert(Hashed::new(BufWriter::new(File::create_new(&self.path)?)));
        file.put(&[MAGIC, FORMAT.into(), self.id.0.into()])?;
        for (SavedParameter { parameter, updates, .. }, removed, unwritten) in all {
            file.put(&[UPDATES, parameter.id().0, updates])?;
            for ids in removed.chunks(run_keys(&parameter)) {
                file.put(&[REMOVED, parameter.id().0, ids.len() as u64])?;
                file.put(ids)?;
            }
            self.unwritten.extend(unwritten);
        }
        Ok(contents)
    }

    fn take_turn(&mut self) -> io::Result<()> {
        let (mut bytes, mut is_first) = (0, true);
        while let Some(current) =
            self.unwritten.len().checked_sub(1).filter(|_| bytes < BYTES_A_TURN)
        {
            let (mut shard, mut runs, mut is_over) = (self.lock()?, Vec::new(), false);
            let first = if std::mem::take(&mut is_first) { 0 } else { current };
            let mut held = Vec::new();
            for (place, schema) in self.unwritten.iter().enumerate().skip(first) {
                let parameter = &schema.parameter;
                let block = shard.blocks.get_mut(&parameter.id()).ok_or_else(gone)?;
                let aside = block.take_aside().map_err(io::Error::other)?;
                let (mut own, memory): (Vec<_>, Vec<_>) = aside.into_iter().unzip();
                held.extend(memory);
                if place == current {
                    let run = block.next_run().map_err(io::Error::other)?;
                    is_over = run.is_none();
                    own.extend(run.filter(|run| !run.keys.is_empty()));
                }
                runs.extend(own.into_iter().map(|run| (parameter, run)));
            }
            drop(shard);
            let file = self.file.as_mut().ok_or_else(gone)?;
            runs.iter().try_for_each(|(parameter, run)| file.put_run(parameter, run))?;
            drop(held);
            let columns = runs.iter().flat_map(|(_, run)| &run.columns);
            bytes += columns.map(|column| size_of_val(&column[..])).sum::<usize>();
            self.unwritten.truncate(current + usize::from(!is_over));
        }
        Ok(())
    }

    fn end(mut self) -> io::Result<Contents> {
        if let Some(mut file) = self.file.take() {
            file.put(&[END; 3])?;
            self.chain.push(file.summary());
            file.inner.into_inner()?.sync_all()?;
        }
        let saving = &mut self.lock()?.saving;
        if saving.frozen.as_ref().is_some_and(|freeze| freeze.is_of_series) {
            saving.chain.clone_from(&self.chain);
        }
        let mut contents = Contents::default();
        contents.files.insert(self.id, self.chain.remove(0));
        contents.increments.extend((!self.chain.is_empty()).then_some((self.id, self.chain)));
        Ok(contents)
    }
}

/// Links or copies a file, so that each checkpoint is complete and any other can be removed.
fn share(from: &Path, to: &Path) -> io::Result<()> {
    let copy = |_| fs::copy(from, to).and_then(|_| File::open(to)?.sync_all());
    fs::hard_link(from, to).or_else(copy).map_err(|error| {
        io::Error::new(error.kind(), format!("cannot take it from {}: {error}", from.display()))
    })
}
