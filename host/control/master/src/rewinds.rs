//! Takes a job back to its newest readable checkpoint when its shards are lost.

mod replay;

use std::cell::Cell;
use std::collections::BTreeSet;
use std::path::PathBuf;
use std::rc::Rc;

use sateen_checkpoint::{Checkpoint, CheckpointError};
use sateen_model::ServerId;
use sateen_planner::{Input, ShardLoss};
use sateen_spec::StoredJob;
use sateen_status::Event;
use sateen_wire::off_thread;

use crate::core::Core;
use crate::saves::Saves;

/// The checkpoint that a job can go back to.
struct RewindTarget {
    /// The checkpoint, or `None` for a start from nothing.
    checkpoint: Option<Checkpoint>,
    /// Why each newer checkpoint was skipped.
    passed_over: Vec<String>,
}

pub(crate) struct Rewinds {
    core: Rc<Core>,
    saves: Rc<Saves>,
    /// The number of the setback for whose replay this master has placed its holds.
    held_after: Cell<Option<u64>>,
}

impl Rewinds {
    pub(crate) fn new(core: Rc<Core>, saves: Rc<Saves>) -> Self {
        Self { core, saves, held_after: Cell::new(None) }
    }

    /// Handles the loss of some shard's last copy, which was on `servers`.
    pub(crate) fn lose(&self, servers: &BTreeSet<ServerId>) {
        let fates =
            Vec::from_iter(servers.iter().filter_map(|&it| self.core.planner.borrow().fate(it)));
        let reason = format!(
            "the parameter server {}; it held the only copy of its shards",
            fates.join(", and ")
        );
        self.go_back(ShardLoss { reason, fault: None });
    }

    /// Has all servers and trainers relaunched. The checkpoint is chosen only once the servers are
    /// up, since choosing means reading it.
    fn go_back(&self, setback: ShardLoss) {
        let rewinds = self.core.planner.borrow().may_rewind(setback.fault.is_some());
        let mut reason = setback.reason.clone();
        {
            let run = &mut self.core.state.borrow_mut().run;
            // A successor needs the step to tell how many steps are lost.
            run.step = self.core.step.get();
            match run.saves.last.as_ref().or(self.core.stored.resume.as_ref()) {
                _ if rewinds => {
                    run.rewinds.setbacks += 1;
                    run.rewinds.setback = Some(setback);
                }
                Some(last) => reason += &format!(", and the last checkpoint is {}", last.display()),
                None => reason += ", and the job was ending before it had a checkpoint",
            }
        }
        self.core.observe(Input::Lost { reason, rewinds });
    }

    /// After a setback, chooses the checkpoint to go on from. An error says why the job cannot.
    pub(crate) async fn choose_target(&self) -> Result<(), String> {
        let _alone = self.saves.committing.lock().await;
        let Some(setback) = self.core.state.borrow().run.rewinds.setback.clone() else {
            return Ok(());
        };
        let (stored, own) =
            (self.core.stored.clone(), self.core.state.borrow().run.saves.newest_first());
        let RewindTarget { checkpoint, passed_over } =
            off_thread(move || rewind_target(&stored, own)).await.map_err(|damage| {
                format!("{}, and no checkpoint can be read: {damage}", setback.reason)
            })?;
        let step = checkpoint.as_ref().map_or(0, |it| it.manifest().position.step);
        let checkpoint = checkpoint.map(|it| it.path().to_owned());

        {
            let run = &mut self.core.state.borrow_mut().run;
            if run.saves.last.is_some() {
                // The last checkpoint may have been skipped as unreadable.
                run.saves.last.clone_from(&checkpoint);
            }
            run.rewinds.go_back(&setback, &checkpoint, step)?;
            run.step = step;
        }
        let (reason, steps_lost) =
            (setback.reason, self.core.step.replace(step).saturating_sub(step));
        if checkpoint == self.core.stored.resume {
            self.core.observe(Input::BackAtStart);
        }
        self.core.record(Event::JobRewound { checkpoint, step, steps_lost, reason, passed_over });
        Ok(())
    }
}

/// The newest readable checkpoint among the run's `own`, the resumed one, and those before that.
fn rewind_target(stored: &StoredJob, own: Vec<PathBuf>) -> Result<RewindTarget, String> {
    let (mut tried, mut passed_over) = (BTreeSet::new(), Vec::new());
    let read = |path: &PathBuf| {
        let checkpoint = Checkpoint::open(path).map_err(|it| it.to_string())?;
        // Another run may have reused the name of a checkpoint that was removed.
        let (run, lineage) = (stored.lineage.at(u64::MAX), &checkpoint.manifest().lineage);
        if !(run.continues(lineage) || *lineage == Default::default()) {
            return Err(format!("{}: another run has saved it", path.display()));
        }
        checkpoint.verify_on_all_cores().map(|()| checkpoint).map_err(|it| it.to_string())
    };
    let candidates = own
        .into_iter()
        .chain(stored.resume.clone())
        .chain(earlier_checkpoints(stored).unwrap_or_default());
    for path in candidates.filter(|path| tried.insert(path.clone())) {
        match read(&path) {
            Ok(checkpoint) => {
                return Ok(RewindTarget { checkpoint: Some(checkpoint), passed_over });
            }
            Err(why) => passed_over.push(why),
        }
    }
    match stored.resume {
        None => Ok(RewindTarget { checkpoint: None, passed_over }),
        Some(_) => Err(passed_over.join("; ")),
    }
}

/// The checkpoints before the resumed one, from the same data and with the same parameter names.
fn earlier_checkpoints(stored: &StoredJob) -> Result<Vec<PathBuf>, CheckpointError> {
    let folder =
        stored.resume.as_ref().and_then(|it| it.parent()).filter(|_| stored.renamed.is_empty());
    let Some(folder) = folder else { return Ok(Vec::new()) };
    let earlier = Checkpoint::continued_in(folder, &stored.job.name, &stored.lineage)?.into_iter();
    let of_this_data =
        earlier.filter(|it| it.manifest().position.first_step == stored.start.first_step);
    Ok(of_this_data.map(|it| it.path().to_owned()).collect())
}
