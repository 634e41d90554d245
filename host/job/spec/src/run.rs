//! One run of a job.

use std::collections::BTreeMap;
use std::path::PathBuf;

use sateen_model::{Lineage, Plugins, Position};
use serde::{Deserialize, Serialize};

use crate::Job;

/// What is wanted of a job, stored before anything is started.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredJob {
    pub job: Job,
    /// 0 in a job without servers.
    pub shards: u32,
    pub plugins: Plugins,
    /// The checkpoint that the servers start from.
    pub resume: Option<PathBuf>,
    /// Where it goes on from. `trainers` is empty if they all do so from the same step.
    pub start: Position,
    /// The sum of the update counts that the servers begin with.
    pub start_updates: u64,
    /// The parameters of that checkpoint that get another name, or with `None` are left out.
    #[serde(default)]
    pub renamed: BTreeMap<String, Option<String>>,
    /// This run, and those that it continues.
    #[serde(default)]
    pub lineage: Lineage,
}
