//! The step and the metrics over time.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

/// A line of a job's history.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// In seconds since 1970.
    pub time: f64,
    pub step: u64,
    /// The metrics that have changed since this master's last sample.
    pub metrics: BTreeMap<String, Option<f64>>,
}
