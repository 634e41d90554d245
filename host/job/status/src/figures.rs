//! Where a job's memory and time go.

use derive_more::Display;
use sateen_model::RowCounts;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TableStatus {
    pub rows: u64,
    /// Of one copy, with its slots, its index and its candidates for admission.
    pub bytes: u64,
    /// The recent growth.
    pub rows_per_second: f64,
    pub bytes_per_second: f64,
    /// Totals of this run. A failover loses their last second.
    #[serde(flatten)]
    pub counts: RowCounts,
    /// The share of recent lookups that found no row. `None` without any.
    pub missing: Option<f64>,
    /// Its name in the job file.
    pub optimizer: String,
}

/// The shares of a trainer's recent time, which add up to 1.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct TrainerTime {
    pub compute: f64,
    pub pulls: f64,
    /// It includes the wait for the servers to apply a step.
    pub pushes: f64,
    /// Waiting for other trainers.
    pub others: f64,
    pub steps_per_second: f64,
}

impl TrainerTime {
    pub fn servers(&self) -> f64 {
        self.pulls + self.pushes
    }
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct FollowerStatus {
    pub step: u64,
    pub age_seconds: f64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bottleneck {
    pub kind: BottleneckKind,
    /// One sentence that names it, and says what to do.
    pub text: String,
}

#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[display(rename_all = "lowercase")]
#[serde(rename_all = "lowercase")]
pub enum BottleneckKind {
    Compute,
    Straggler,
    Servers,
    Memory,
}
