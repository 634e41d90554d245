//! Decides where a job goes back to when its shards are lost.

use std::collections::BTreeSet;
use std::path::PathBuf;

use sateen_model::ServerId;
use sateen_params::checkpoint::{Checkpoint, CheckpointError};
use sateen_spec::StoredJob;
use serde::{Deserialize, Serialize};

use crate::Event;
use crate::master::{Master, off_thread};
use crate::planner::Input;
use crate::resume::verify_quickly;

/// To one checkpoint. What kills a server each time, such as a model that outgrows it, will again.
const MAX_REWINDS: u32 = 3;

/// Why the servers' shards were given up.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Setback {
    pub(crate) reason: String,
    /// The step in which an optimizer has faulted, if that is why.
    pub(crate) fault: Option<u64>,
}

/// Where a job can go back to.
struct WayBack {
    /// `None` for a start from nothing.
    checkpoint: Option<Checkpoint>,
    /// What is wrong with each newer one.
    passed_over: Vec<String>,
}

impl Master {
    /// The last copy of some shard has gone with `servers`.
    pub(crate) fn lose(&self, servers: &BTreeSet<ServerId>) {
        let fates = Vec::from_iter(servers.iter().filter_map(|&it| self.planner.borrow().fate(it)));
        let reason = format!(
            "the parameter server {}; it held the only copy of its shards",
            fates.join(", and ")
        );
        self.go_back(Setback { reason, fault: None });
    }

    /// Has all servers and trainers launched anew. The checkpoint is chosen once the servers are
    /// there, since that takes reading it.
    pub(crate) fn go_back(&self, setback: Setback) {
        let rewinds = self.planner.borrow().may_rewind(setback.fault.is_some());
        let mut reason = setback.reason.clone();
        {
            let tally = &mut self.book.borrow_mut().tally;
            // A successor needs it to tell how many steps are lost.
            tally.step = self.step.get();
            match tally.checkpoint.as_ref().or(self.stored.resume.as_ref()) {
                _ if rewinds => {
                    (tally.setbacks, tally.setback) = (tally.setbacks + 1, Some(setback))
                }
                Some(last) => reason += &format!(", and the last checkpoint is {}", last.display()),
                None => reason += ", and the job was ending before it had a checkpoint",
            }
        }
        self.observe(Input::Lost { reason, rewinds });
    }

    /// After a setback, decides where the job goes on from. An error is why it cannot.
    pub(crate) async fn choose_way_back(&self) -> Result<(), String> {
        let _alone = self.committing.lock().await;
        let (setback, own) = {
            let tally = &self.book.borrow().tally;
            let all = tally.saved.iter().chain(&tally.own_checkpoint).chain(&tally.checkpoint);
            (tally.setback.clone(), Vec::from_iter(all.rev().cloned()))
        };
        let Some(Setback { reason, fault }) = setback else { return Ok(()) };
        let stored = self.stored.clone();
        let WayBack { checkpoint, passed_over } = off_thread(move || way_back(&stored, own))
            .await
            .map_err(|damage| format!("{reason}, and no checkpoint can be read: {damage}"))?;
        let step = checkpoint.as_ref().map_or(0, |it| it.manifest().step);
        let checkpoint = checkpoint.map(|it| it.path().to_owned());

        let times =
            self.count_rewind(&checkpoint, step, fault).map_err(|why| format!("{reason}{why}"))?;
        let steps_lost = self.step.replace(step).saturating_sub(step);
        {
            let tally = &mut self.book.borrow_mut().tally;
            (tally.setback, tally.rewound, tally.step) =
                (None, Some((checkpoint.clone(), times)), step);
        }
        if checkpoint == self.stored.resume {
            self.observe(Input::BackAtStart);
        }
        self.record(Event::JobRewound { checkpoint, step, steps_lost, reason, passed_over });
        Ok(())
    }

    /// How often the job will have gone back to this checkpoint for a lost server. An error ends the
    /// sentence that says why it does not go back.
    fn count_rewind(
        &self,
        checkpoint: &Option<PathBuf>,
        step: u64,
        fault: Option<u64>,
    ) -> Result<u32, String> {
        let tally = &mut self.book.borrow_mut().tally;
        let place = checkpoint.as_ref().map(|path| path.display().to_string());
        let earlier = tally.rewound.as_ref().filter(|(path, _)| path == checkpoint);
        let times = earlier.map_or(0, |(_, times)| *times);
        if tally.checkpoint.is_some() {
            // The last one may have been passed over.
            tally.checkpoint.clone_from(checkpoint);
        }
        match fault {
            Some(fault) if tally.replay.plan(step, fault) => Ok(times),
            Some(_) => {
                tally.step = step;
                Err(place
                    .map_or(String::new(), |it| format!("\nThe model of step {step} is in {it}")))
            }
            None if times < MAX_REWINDS => Ok(times + 1),
            None => {
                let place = place.unwrap_or_else(|| "its start".into());
                Err(format!(", and the job has gone back to {place} {times} times already"))
            }
        }
    }
}

/// The newest that is readable: of the run's `own`, the one that it resumed, and those before that.
fn way_back(stored: &StoredJob, own: Vec<PathBuf>) -> Result<WayBack, String> {
    let (mut tried, mut passed_over) = (BTreeSet::new(), Vec::new());
    let read = |path: &PathBuf| {
        let checkpoint = Checkpoint::open(path).map_err(|it| it.to_string())?;
        // A checkpoint that was removed can have left its name to another run's.
        let (run, lineage) = (stored.lineage.at(u64::MAX), &checkpoint.manifest().lineage);
        if !(run.continues(lineage) || *lineage == Default::default()) {
            return Err(format!("{}: another run has saved it", path.display()));
        }
        verify_quickly(&checkpoint).map(|()| checkpoint).map_err(|it| it.to_string())
    };
    let candidates =
        own.into_iter().chain(stored.resume.clone()).chain(forerunners(stored).unwrap_or_default());
    for path in candidates.filter(|path| tried.insert(path.clone())) {
        match read(&path) {
            Ok(checkpoint) => return Ok(WayBack { checkpoint: Some(checkpoint), passed_over }),
            Err(why) => passed_over.push(why),
        }
    }
    match stored.resume {
        None => Ok(WayBack { checkpoint: None, passed_over }),
        Some(_) => Err(passed_over.join("; ")),
    }
}

/// The checkpoints before the resumed one that are of the same data, under the same names.
fn forerunners(stored: &StoredJob) -> Result<Vec<PathBuf>, CheckpointError> {
    let folder =
        stored.resume.as_ref().and_then(|it| it.parent()).filter(|_| stored.renamed.is_empty());
    let Some(folder) = folder else { return Ok(Vec::new()) };
    let earlier = Checkpoint::continued_in(folder, &stored.job.name, &stored.lineage)?.into_iter();
    let of_this_data = earlier.filter(|it| it.manifest().first_step == stored.start.first_step);
    Ok(of_this_data.map(|it| it.path().to_owned()).collect())
}
