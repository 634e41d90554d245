//! One run of a job.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use sateen_model::{Lineage, Plugins, Position};
use serde::{Deserialize, Serialize};

use crate::{Coordination, Job};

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

/// What a client must know of a run before it connects.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Terms {
    pub name: String,
    pub run_id: u64,
    pub seed: u64,
    pub timeout: Duration,
    pub coordination: Coordination,
    /// The optimizers that a resume has taken over from an earlier run's swap.
    pub swapped_optimizers: Vec<String>,
}

impl StoredJob {
    pub fn terms(&self) -> Terms {
        let Job { name, seed, timeout, coordination, .. } = self.job.clone();
        let swapped = self.plugins.optimizers.iter().filter(|(_, it)| it.swapped);
        let swapped_optimizers = swapped.map(|(name, _)| name.clone()).collect();
        let run_id = self.lineage.run().unwrap_or(0);
        Terms { name, run_id, seed, timeout, coordination, swapped_optimizers }
    }
}
