//! Records the step and the metrics over time, for the dashboard's curves.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, SystemTime};

use sateen_spec::{JournalWriter, Rotation};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::book::since_1970;
use crate::master::Master;

/// Between two samples, in a job's first minutes and after its first hours.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// Between those, a pause is this share of the job's age.
const PAUSES_IN_AGE: u32 = 1000;

/// A line of a job's history.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    /// In seconds since 1970.
    pub time: f64,
    pub step: u64,
    /// Those that have changed since this master's last sample.
    pub metrics: BTreeMap<String, Option<f64>>,
}

pub(crate) struct History {
    journal: JournalWriter,
    metrics: BTreeMap<String, Option<f64>>,
}

impl History {
    pub(crate) fn open(path: &std::path::Path) -> io::Result<Self> {
        let journal = JournalWriter::open(path, Rotation::default())?;
        Ok(Self { journal, metrics: BTreeMap::new() })
    }
}

impl Master {
    pub(crate) async fn keep_history(&self) {
        loop {
            self.take_sample();
            sleep((self.now() / PAUSES_IN_AGE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
            self.refresh_step().await;
        }
    }

    pub(crate) fn take_sample(&self) {
        let history = &mut *self.history.borrow_mut();
        let mut metrics = self.book.borrow().metrics.clone();
        metrics.retain(|name, value| history.metrics.insert(name.clone(), *value) != Some(*value));
        if (metrics.is_empty() && self.stored.job.servers.is_none()) || !self.leads() {
            return;
        }
        let time = since_1970(SystemTime::now()).as_millis() as f64 / 1000.0;
        // A full disk costs only a stretch of the curves.
        let _ = history.journal.append(&Sample { time, step: self.step.get(), metrics });
    }
}
