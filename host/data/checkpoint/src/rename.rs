//! Copies a checkpoint, with some parameters under other names and some left out.
//!
//! A name decides where a dense tensor's slices lie, so renaming one moves them between the shards'
//! files. With a copy, each server still reads only the files of its own shards.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use sateen_model::{Parameter, ShardId};

use crate::manifest::FORMAT;
use crate::read::Item;
use crate::shard_file::{END, Hashed, MAGIC, UPDATES, path_of};
use crate::{Checkpoint, CheckpointError, Contents, Manifest, Pending, Result, SavedParameter};

/// A file that is open only during each write, since a job can have more shards than a process can
/// have open files.
struct Appended(PathBuf);

impl Appended {
    fn open(&self) -> io::Result<File> {
        File::options().append(true).create(true).open(&self.0)
    }
}

impl Write for Appended {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.open()?.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.open()?.sync_all()
    }
}

impl Checkpoint {
    /// Adds the copy to `folder`. In `names`, `None` leaves a parameter out. The copy is for servers
    /// to load, and so lacks the plugins.
    pub fn copy_renamed(
        &self,
        names: &BTreeMap<String, Option<String>>,
        folder: &Path,
    ) -> Result<Self> {
        let mut by_old_name = BTreeMap::new();
        for saved in self.manifest.parameters() {
            let old = saved.parameter.name();
            if let Some(new) = names.get(old).map_or(Some(old), Option::as_deref) {
                let parameter = saved
                    .parameter
                    .renamed(new)
                    .map_err(|why| CheckpointError::new(&self.path, why))?;
                by_old_name.insert(old, SavedParameter { parameter, ..saved.clone() });
            }
        }
        let pending = Pending::begin(folder)?;
        let mut contents = self.copy_shards(&by_old_name, pending.path())?;
        contents.parameters =
            by_old_name.into_values().map(|it| (it.parameter.name().into(), it)).collect();
        Self::open(&pending.commit(&Manifest { contents, ..self.manifest.clone() })?)
    }

    fn copy_shards(
        &self,
        by_old_name: &BTreeMap<&str, SavedParameter>,
        folder: &Path,
    ) -> Result<Contents> {
        let lacking = || CheckpointError::damaged(&self.path, "it lacks a shard");
        let (sharding, failed) =
            (self.manifest.sharding().ok_or_else(lacking)?, CheckpointError::io(folder));
        let begin = |shard: ShardId| {
            let mut file = Hashed::new(BufWriter::new(Appended(path_of(folder, shard, 0))));
            file.put(&[MAGIC, FORMAT.into(), shard.0.into()]).map(|()| file)
        };
        let mut files =
            sharding.shards().map(begin).collect::<io::Result<Vec<_>>>().map_err(&failed)?;
        for old in self.manifest.parameters() {
            let new = by_old_name.get(old.parameter.name()).map(|saved| &saved.parameter);
            let Some(new) = new.filter(|new| has_moved(new, &old.parameter)) else { continue };
            for shard in sharding.shards_of(new) {
                files[shard.0 as usize]
                    .put(&[UPDATES, new.id().0, old.updates])
                    .map_err(&failed)?;
            }
        }
        for shard in sharding.shards() {
            self.read_shard(shard, |old, item| {
                let Some(SavedParameter { parameter, .. }) = by_old_name.get(old.parameter.name())
                else {
                    return Ok(());
                };
                let own = &mut files[shard.0 as usize];
                let written = match item {
                    Item::Updates(_) if has_moved(parameter, &old.parameter) => Ok(()),
                    Item::Updates(count) => own.put(&[UPDATES, parameter.id().0, count]),
                    Item::Candidates(run) => {
                        parameter.candidates().iter().try_for_each(|it| own.put_run(it, &run))
                    }
                    Item::Keys(run) => files[sharding.of_key(parameter, run.keys[0]).0 as usize]
                        .put_run(parameter, &run),
                };
                written.map_err(&failed)
            })?;
        }
        let mut contents = Contents::default();
        for (shard, mut file) in sharding.shards().zip(files) {
            file.put(&[END; 3]).and_then(|()| file.inner.flush()).map_err(&failed)?;
            contents.files.insert(shard, file.summary());
        }
        Ok(contents)
    }
}

/// A dense tensor's name decides which shards have its slices, and so its update count.
fn has_moved(new: &Parameter, old: &Parameter) -> bool {
    !new.is_table() && new.id() != old.id()
}
