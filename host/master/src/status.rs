//! What `sateen status --json` prints, and a finished job's folder keeps.

use std::collections::BTreeMap;
use std::fmt;
use std::path::PathBuf;

use sateen_spec::ActivePlugin;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Status {
    pub name: String,
    pub state: JobState,
    /// Why the job failed.
    pub reason: Option<String>,
    pub step: u64,
    pub master: MasterStatus,
    pub groups: BTreeMap<String, GroupStatus>,
    pub optimizers: BTreeMap<String, ActivePlugin>,
    /// `None` stands for NaN or infinity, which JSON lacks.
    pub metrics: BTreeMap<String, Option<f64>>,
    /// The last one that this run saved.
    pub checkpoint: Option<PathBuf>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct MasterStatus {
    pub pid: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct GroupStatus {
    pub expected: u32,
    pub instances: Vec<InstanceStatus>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InstanceStatus {
    pub id: u32,
    pub state: InstanceState,
    pub node: Option<String>,
    pub pid: Option<u32>,
    pub restarts: u32,
    pub memory_bytes: Option<u64>,
    /// How it ended, in words.
    pub exit: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum JobState {
    Starting,
    Running,
    Completed,
    Failed,
    Stopped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum InstanceState {
    Pending,
    Running,
    Completed,
    Failed,
    Stopped,
}

impl JobState {
    pub fn is_final(self) -> bool {
        !matches!(self, Self::Starting | Self::Running)
    }
}

impl fmt::Display for JobState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

impl fmt::Display for InstanceState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}
