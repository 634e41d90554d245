//! What a job file says of Slurm. docs/slurm.md explains each key.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Slurm {
    /// What each group asks for, the servers and the master included.
    pub requests: BTreeMap<String, SlurmRequest>,
    /// How long before its time limit the job saves and ends. `None` leaves that to the limit.
    pub save_before: Option<Duration>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SlurmRequest {
    pub partition: Option<String>,
    pub account: Option<String>,
    pub time: Option<Duration>,
    pub gpus: u32,
    /// Further arguments of `sbatch`.
    pub options: Vec<String>,
}
