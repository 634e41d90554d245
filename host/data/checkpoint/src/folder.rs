//! A folder of checkpoints: adding one atomically, finding the newest, and removing one.
//!
//! Each is named `NUMBER-step-STEP`. The number orders them, because a job that is run again, or
//! resumed from an older checkpoint, goes through the same steps again.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tempfile::TempDir;

use crate::{Checkpoint, CheckpointError, MANIFEST, Manifest, Result};

const PARTIAL: &str = ".partial-";
/// The prefix that a checkpoint gets before its removal, so that the next save can finish that.
const DISCARDED: &str = ".discarded-";
/// A partial checkpoint that has had no lock for this long has no writer.
const UNLOCKED_LIMIT: Duration = Duration::from_secs(60);
/// The file that is locked while a partial checkpoint's writer lives.
const LOCK: &str = "lock";

/// A checkpoint that is being written, under a name that no reader chooses. Dropping it removes it.
#[derive(Debug)]
pub struct Pending {
    folder: PathBuf,
    partial: TempDir,
    _lock: File,
}

impl Pending {
    /// Makes `folder` if need be, and clears away what killed writers left in it.
    pub fn begin(folder: &Path) -> Result<Self> {
        if is_checkpoint(folder) {
            return Err(CheckpointError::new(
                folder,
                "this is a checkpoint; name a folder to put one in",
            ));
        }
        let begin = || {
            fs::create_dir_all(folder)?;
            for entry in fs::read_dir(folder)?.flatten() {
                // A leftover that cannot be removed is no reason to lose this checkpoint.
                let _ = match entry.file_name().to_string_lossy() {
                    name if name.starts_with(DISCARDED) => fs::remove_dir_all(entry.path()),
                    name if name.starts_with(PARTIAL) && is_abandoned(&entry.path()) => {
                        discard(&entry.path())
                    }
                    _ => Ok(()),
                };
            }
            let partial = tempfile::Builder::new().prefix(PARTIAL).tempdir_in(folder)?;
            // Lock the file before naming it, or another writer could take this one for dead.
            let lock = tempfile::NamedTempFile::new_in(partial.path())?;
            lock.as_file().lock()?;
            let _lock = lock.persist(partial.path().join(LOCK))?;
            Ok(Self { folder: folder.to_owned(), partial, _lock })
        };
        begin().map_err(CheckpointError::io(folder))
    }

    /// Where the shards' files go.
    pub fn path(&self) -> &Path {
        self.partial.path()
    }

    /// What has been written, to be read back before it is committed.
    pub fn as_checkpoint(&self, manifest: &Manifest) -> Checkpoint {
        Checkpoint { path: self.path().to_owned(), manifest: manifest.clone() }
    }

    /// Makes the checkpoint durable and visible in one rename, and returns its path.
    pub fn commit(mut self, manifest: &Manifest) -> Result<PathBuf> {
        manifest.write(self.partial.path())?;
        Manifest::read(self.partial.path())?;
        let mut commit = || {
            let number =
                numbered(&self.folder)?.last().map_or(1, |(last, _)| last.saturating_add(1));
            let path = self.folder.join(format!("{number:06}-step-{}", manifest.position.step));
            fs::rename(self.partial.path(), &path)?;
            self.partial.disable_cleanup(true);
            fs::remove_file(path.join(LOCK))?;
            File::open(&self.folder)?.sync_all()?;
            Ok(path)
        };
        commit().map_err(CheckpointError::io(&self.folder))
    }
}

impl Drop for Pending {
    /// Renames before removing, as servers may still add files. After a commit, nothing is left.
    fn drop(&mut self) {
        let _ = discard(self.partial.path());
    }
}

fn is_abandoned(partial: &Path) -> bool {
    let age = || fs::metadata(partial).ok()?.modified().ok()?.elapsed().ok();
    match File::options().write(true).open(partial.join(LOCK)) {
        Ok(lock) => lock.try_lock().is_ok(),
        Err(_) => age() > Some(UNLOCKED_LIMIT),
    }
}

pub(crate) fn discard(path: &Path) -> io::Result<()> {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    let aside = path.with_file_name(format!("{DISCARDED}{name}"));
    fs::rename(path, &aside).and_then(|()| fs::remove_dir_all(&aside))
}

pub(crate) fn newest(path: &Path) -> Result<PathBuf> {
    if is_checkpoint(path) {
        return Ok(path.to_owned());
    }
    let newest = numbered(path).map_err(CheckpointError::io(path))?.pop().map(|(_, path)| path);
    newest
        .ok_or_else(|| CheckpointError::new(path, "there is no complete checkpoint in this folder"))
}

/// Whether `path` is a checkpoint, even one without a manifest, so that the error names that file.
pub(crate) fn is_checkpoint(path: &Path) -> bool {
    path.join(MANIFEST).is_file() || path.join("shard-0000").is_file()
}

/// The checkpoints in `folder` with their numbers, oldest first.
pub(crate) fn numbered(folder: &Path) -> io::Result<Vec<(u64, PathBuf)>> {
    let mut all = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        let parts = name.to_str().and_then(|name| name.split_once("-step-"));
        if let Some((Ok(number), Ok(_))) =
            parts.map(|(number, step)| (number.parse(), step.parse::<u64>()))
            && entry.path().is_dir()
        {
            all.push((number, entry.path()));
        }
    }
    all.sort();
    Ok(all)
}

#[cfg(test)]
mod tests {
    use std::time::SystemTime;

    use super::*;

    #[test]
    fn a_save_clears_away_what_was_half_removed_and_nothing_that_is_being_written() {
        let folder = TempDir::new().unwrap();
        let path = |name: &str| folder.path().join(name);
        let names = [".discarded-000001-step-5", ".partial-old", ".partial-new", "notes"];
        names.iter().for_each(|name| fs::create_dir_all(path(name).join("rest")).unwrap());
        let long_ago = SystemTime::now() - UNLOCKED_LIMIT * 2;
        File::open(path(".partial-old")).unwrap().set_modified(long_ago).unwrap();
        let (first, _second) =
            (Pending::begin(folder.path()).unwrap(), Pending::begin(folder.path()));
        assert_eq!(names.map(|name| path(name).exists()), [false, false, true, true]);
        assert!(first.path().exists());
    }
}
