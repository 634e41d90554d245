//! Records the step and the metrics over time, for the dashboard's curves.

use std::collections::BTreeMap;
use std::io;
use std::time::{Duration, SystemTime};

use sateen_job_folder::JobDir;
use sateen_journal::JournalWriter;
use sateen_planner::since_1970;
use sateen_spec::Rotation;
use sateen_status::Sample;
use tokio::time::sleep;

use crate::core::Core;

/// The pause between two samples, in a job's first minutes and after its first hours.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(10);
/// Between those bounds, the pause is the job's age divided by this.
const PAUSES_IN_AGE: u32 = 1000;

pub(crate) struct History {
    journal: JournalWriter,
    metrics: BTreeMap<String, Option<f64>>,
}

impl History {
    pub(crate) fn open(dir: &JobDir) -> io::Result<Self> {
        let journal = JournalWriter::open(&dir.history(), Rotation::default())?;
        Ok(Self { journal, metrics: BTreeMap::new() })
    }

    pub(crate) async fn keep(&mut self, core: &Core) {
        // The stored step is old, and the leap from it would look like a burst of speed.
        let is_successor = core.tenure.epoch.0 > 1 && core.stored.job.servers.is_some();
        while is_successor && !core.ask_step().await {
            sleep(SHORTEST_PAUSE).await;
        }
        loop {
            self.take_sample(core);
            sleep((core.now() / PAUSES_IN_AGE).clamp(SHORTEST_PAUSE, LONGEST_PAUSE)).await;
            core.ask_step().await;
        }
    }

    pub(crate) fn take_sample(&mut self, core: &Core) {
        let mut metrics = core.state.borrow().metrics.clone();
        metrics.retain(|name, value| self.metrics.insert(name.clone(), *value) != Some(*value));
        if (metrics.is_empty() && core.stored.job.servers.is_none()) || !core.leads() {
            return;
        }
        let time = since_1970(SystemTime::now()).as_millis() as f64 / 1000.0;
        // A full disk costs only a stretch of the curves.
        let _ = self.journal.append(&Sample { time, step: core.step.get(), metrics });
    }
}
