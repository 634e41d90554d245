//! Where things are in a pod.

use std::path::{Path, PathBuf};

use sateen_job_folder::JobDir;
use sateen_spec::VOLUME;

/// Scratch space on the node's disk, which lasts as long as the pod.
pub(crate) const SCRATCH: &str = "/sateen";
/// The copy of the job file's folder, where the container starts.
pub(crate) const FOLDER: &str = "/sateen/folder";
/// Holds a checkpoint on its way to the user's machine, if the volume cannot take it.
pub(crate) const COPIES: &str = "/sateen/copies";
/// The cache of compiled plugins. On a volume, `fsGroup` would open it to others, which turns it off.
pub(crate) const COMPILED: &str = "/sateen/compiled";
/// The group's `files`.
pub(crate) const FILES: &str = "/sateen/files";

/// Holds each job's state. It is on the volume only for masters; other pods mount a private folder.
pub(crate) const STATE: &str = "/volume/.sateen";

/// A folder in memory, whose files never reach a disk.
pub(crate) const MEMORY: &str = "/run/sateen/memory";
pub(crate) const SHARED_MEMORY: &str = "/dev/shm";
/// Where the job's Secrets are mounted. The last two are in the master's pod alone.
pub(crate) const CREDENTIALS: &str = "/run/sateen/credentials";
pub(crate) const MASTER_TOKEN: &str = "/run/sateen/master";
pub(crate) const SECRETS: &str = "/run/sateen/secrets";
/// A token's key in its Secret.
pub(crate) const TOKEN: &str = "token";

/// Where a job saves if it wants its checkpoints on the user's machine. The last is copied there.
pub(crate) fn checkpoints(job: &str) -> PathBuf {
    Path::new(VOLUME).join(job).join("checkpoints")
}

pub(crate) fn folder_archive(dir: &JobDir) -> PathBuf {
    dir.archives().join("folder.tar")
}

/// The archive of a group's `files`. A group without `files` has none.
pub(crate) fn files_archive(dir: &JobDir, group: &str) -> PathBuf {
    dir.archives().join(format!("files-{group}.tar"))
}
