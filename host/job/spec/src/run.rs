//! One run of a job.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sateen_model::{Lineage, Plugins, Position};
use serde::{Deserialize, Serialize};

use crate::Job;

/// The job and the starting point of this run, stored before anything is started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredJob {
    pub job: Job,
    /// The number of shards, or 0 in a job without servers.
    pub shards: u32,
    pub plugins: Plugins,
    /// The checkpoint that the servers start from.
    pub resume: Option<PathBuf>,
    /// The position that the run starts from. `trainers` is empty if all start at the same step.
    pub start: Position,
    /// The sum of the update counts that the servers begin with.
    pub start_updates: u64,
    /// New names for parameters of the resumed checkpoint. `None` leaves a parameter out.
    #[serde(default)]
    pub renamed: BTreeMap<String, Option<String>>,
    /// This run, and those that it continues.
    #[serde(default)]
    pub lineage: Lineage,
}
