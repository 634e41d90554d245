//! Decides whether a job that has lost its shards rewinds to a checkpoint, and how far it replays.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

/// The most rewinds to one checkpoint, since a cause such as a model that outgrows a server recurs.
const MAX_REWINDS: u32 = 3;

/// Why the servers' shards were given up.
#[derive(Clone, Serialize, Deserialize)]
pub struct ShardLoss {
    pub reason: String,
    /// The step in which an optimizer has faulted, if that is why.
    pub fault: Option<u64>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct RewindLog {
    /// How often the servers' shards were given up.
    pub setbacks: u64,
    /// The latest setback, until it is decided which checkpoint the job goes back to.
    pub setback: Option<ShardLoss>,
    /// The checkpoint that the job last went back to, and how often it has. `None` there stands for
    /// a start from nothing.
    pub rewound: Option<(Option<PathBuf>, u32)>,
    pub replay: Replay,
}

impl RewindLog {
    /// Ends a `setback` at the `checkpoint` of `step`. An error says why the job ends instead.
    pub fn go_back(
        &mut self,
        setback: &ShardLoss,
        checkpoint: &Option<PathBuf>,
        step: u64,
    ) -> Result<(), String> {
        let (ShardLoss { reason, fault }, place) =
            (setback, checkpoint.as_ref().map(|it| it.display().to_string()));
        let earlier = self.rewound.as_ref().filter(|(path, _)| path == checkpoint);
        let times = earlier.map_or(0, |(_, times)| *times);
        if fault.is_some_and(|fault| !self.replay.plan(step, fault)) {
            let model = place.map(|it| format!("\nThe model of step {step} is in {it}"));
            return Err(format!("{reason}{}", model.unwrap_or_default()));
        }
        if fault.is_none() && times >= MAX_REWINDS {
            let place = place.unwrap_or_else(|| "its start".into());
            return Err(format!(
                "{reason}, and the job has gone back to {place} {times} times already"
            ));
        }
        self.rewound = Some((checkpoint.clone(), times + u32::from(fault.is_none())));
        self.setback = None;
        Ok(())
    }
}

/// A replay: training again from a checkpoint up to the step of an optimizer's fault.
#[derive(Default, Serialize, Deserialize)]
pub struct Replay {
    /// The steps at which to save, in order.
    pub due: Vec<u64>,
    /// The last `due` step reached. Until there is a later checkpoint, another fault ends the job.
    arrived_at: Option<u64>,
}

impl Replay {
    /// Notes that the job has reached `step`, the first of the `due` steps.
    pub fn arrive(&mut self, step: u64) {
        self.due.drain(..1.min(self.due.len()));
        self.arrived_at = Some(step);
    }

    /// Plans to go from a checkpoint at step `from` up to the step of a `fault`. False if the job
    /// should end with that checkpoint instead.
    fn plan(&mut self, from: u64, fault: u64) -> bool {
        if self.arrived_at.is_some_and(|step| from <= step) || fault <= from {
            return false;
        }
        // This fault came sooner than the last, and the next may too, so also save halfway.
        let halfway = (!self.due.is_empty()).then(|| from + (fault - from).div_ceil(2));
        self.due = halfway.filter(|&it| it < fault).into_iter().chain([fault]).collect();
        true
    }
}
