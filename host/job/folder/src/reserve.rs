//! A little disk space that is reserved beside a job's state, and released when the disk is full.
//!
//! A master that cannot store its state exits. Without this, nothing could then tell the servers to
//! save their model elsewhere.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::io::Errno;
use sateen_machine::at_path;

use crate::JobDir;

/// The reserve's size: enough for a few new masters, with their commits, logs and status.
const BYTES: u64 = 2 << 20;
/// A disk that has less room than this counts as full.
const LEAST_FREE: u64 = BYTES / 2;

fn file(dir: &JobDir) -> PathBuf {
    dir.run().join("reserve")
}

fn has_free(dir: &JobDir, bytes: u64) -> bool {
    statvfs(dir.run()).is_ok_and(|it| it.f_blocks == 0 || it.f_bavail * it.f_frsize >= bytes)
}

/// Creates the reserve if it is missing. False if the disk is too full for it.
pub fn keep(dir: &JobDir) -> bool {
    // An empty file is a reserve that could not be made.
    let is_kept = file(dir).metadata().is_ok_and(|it| it.len() > 0);
    if !is_kept && !has_free(dir, BYTES + LEAST_FREE) {
        return false;
    }
    // A job must still run on a file system that cannot preallocate.
    if !is_kept && let Ok(file) = File::create(file(dir)) {
        let _ = fallocate(file, FallocateFlags::empty(), 0, BYTES);
    }
    true
}

/// Fails if a checkpoint in `folder` could take the last disk space that the master has.
pub fn keep_beside(dir: &JobDir, folder: &Path) -> io::Result<()> {
    let disk = |path: &Path| path.ancestors().find_map(|it| Some(it.metadata().ok()?.dev()));
    match disk(folder) != disk(&dir.run()) || keep(dir) {
        true => Ok(()),
        false => Err(at_path(folder)(Errno::NOSPC.into())),
    }
}

pub fn release(dir: &JobDir) {
    // The reserve is gone already if the disk has been full.
    let _ = fs::remove_file(file(dir));
}

pub fn release_if_full(dir: &JobDir) {
    if !has_free(dir, LEAST_FREE) {
        release(dir);
    }
}
