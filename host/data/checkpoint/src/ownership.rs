//! Which job and run each checkpoint in a folder belongs to, and which ones a run may remove.
//!
//! A checkpoint belongs to the job that it names. A run goes back to, or removes, only those
//! checkpoints of its job that are in its own [lineage](Lineage::continues).

use std::collections::BTreeMap;
use std::path::Path;

use sateen_model::Lineage;
use sateen_spec::Checkpoints;

use crate::folder::{discard, is_checkpoint, numbered};
use crate::{Checkpoint, CheckpointError, Result};

impl Checkpoint {
    /// Opens the checkpoint that `job` resumes. `path` is that checkpoint, or a folder. A folder
    /// means the job's own newest, or else the newest of the only job that has any there.
    pub fn open_for(path: &Path, job: &str) -> Result<Self> {
        if is_checkpoint(path) {
            return Self::open(path);
        }
        let mut newest = BTreeMap::new();
        for (_, path) in numbered(path).map_err(CheckpointError::io(path))?.iter().rev() {
            // An unreadable checkpoint may be the job's own, so it is never skipped silently.
            let checkpoint = Self::open(path)?;
            if checkpoint.manifest.job == job {
                return Ok(checkpoint);
            }
            newest.entry(checkpoint.manifest.job.clone()).or_insert(checkpoint.path);
        }
        if newest.len() <= 1 {
            return Self::open(path);
        }
        let others = newest.iter().map(|(job, path)| format!("`{job}` in {}", path.display()));
        let others = Vec::from_iter(others).join(", ");
        Err(CheckpointError::new(
            path,
            format!("the job `{job}` has no checkpoint here; name one of another job: {others}"),
        ))
    }

    /// The checkpoints in `folder` that a run of `job` with this lineage continues, newest first. A
    /// checkpoint whose manifest cannot be read belongs to no run.
    pub fn continued_in(folder: &Path, job: &str, lineage: &Lineage) -> Result<Vec<Self>> {
        let all = numbered(folder).map_err(CheckpointError::io(folder))?;
        let readable = all.iter().rev().filter_map(|(_, path)| Self::open(path).ok());
        let is_own = |it: &Self| it.manifest.job == job && lineage.continues(&it.manifest.lineage);
        Ok(readable.filter(is_own).collect())
    }

    /// Removes the earlier checkpoints of this one's lineage that `policy` does not keep. Call it
    /// only on a checkpoint that has been verified.
    pub fn remove_surplus(&self, policy: &Checkpoints, has_completed: bool) -> Result<()> {
        let folder = self.path.parent().unwrap_or(&self.path);
        let mut own = Self::continued_in(folder, &self.manifest.job, &self.manifest.lineage)?;
        own.retain(|it| it.path != self.path);
        own.insert(0, self.clone());
        let are_periodic = Vec::from_iter(own.iter().map(|it| it.manifest.is_periodic));
        let mut surplus = policy.surplus(&are_periodic, has_completed).into_iter();
        surplus.try_for_each(|place| {
            discard(&own[place].path).map_err(CheckpointError::io(&own[place].path))
        })
    }

    /// Turns a periodic checkpoint into one that is kept, since a run has ended with it.
    pub fn keep_for_good(&mut self) -> Result<()> {
        self.manifest.is_periodic = false;
        self.manifest.write(&self.path)
    }
}
