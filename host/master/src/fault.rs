//! Gets the model onto the disk when an optimizer faults and no other can take over.
//!
//! In sync mode the faulty step is half applied, and undoing it would cost every step a copy of its
//! rows. So the job goes back, trains up to that step again, and saves there before it goes on.

use std::rc::Rc;

use sateen_model::{Failure, Mode, Refusal};
use sateen_wire::{CallError, ServerStub};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use crate::Event;
use crate::master::Master;
use crate::periodic::RETRY;
use crate::planner::Input;
use crate::rewind::Setback;
use crate::save::Occasion;

/// Training once more up to a fault.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Replay {
    /// The steps at which to save, in order.
    due: Vec<u64>,
    /// The last of those that it has come to. A fault ends the job until it has a later checkpoint.
    arrived_at: Option<u64>,
}

impl Replay {
    /// Plans to go from a checkpoint at step `from` up to the step of a `fault`. False if the job
    /// should end with that checkpoint instead.
    pub(crate) fn plan(&mut self, from: u64, fault: u64) -> bool {
        if self.arrived_at.is_some_and(|step| from <= step) || fault <= from {
            return false;
        }
        // A fault that has come sooner than the last may do so again.
        let halfway = (!self.due.is_empty()).then(|| from + (fault - from).div_ceil(2));
        self.due = halfway.filter(|&it| it < fault).into_iter().chain([fault]).collect();
        true
    }
}

impl Master {
    /// A server says that it can no longer train, as it does in every report from then on.
    pub(crate) fn meet_failure(&self, Failure { reason, step }: &Failure) {
        if self.stored.job.mode != Mode::Sync {
            // Every row is whole, so the job can end in order and save.
            self.observe(Input::Fail(reason.clone()));
        } else if self.planner.borrow().is_serving() {
            self.book.borrow_mut().fleet.abandon();
            self.go_back(Setback { reason: reason.clone(), fault: Some(*step) });
        }
    }

    /// A trainer waits for this, or it could come to the fault before the job is held there.
    pub(crate) async fn await_replay_holds(&self) -> Result<(), Refusal> {
        let is_held = || {
            let tally = &self.book.borrow().tally;
            tally.replay.due.is_empty() || self.replay_held_after.get() == Some(tally.setbacks)
        };
        self.while_serving(|| is_held().then_some(())).await
    }

    /// Returns when the job ends.
    pub(crate) async fn save_before_faults(self: &Rc<Self>) {
        let due = || Some(self.book.borrow().tally.replay.due.clone()).filter(|it| !it.is_empty());
        while let Ok(steps) = self.while_serving(due).await {
            if self.save_at(&steps).await.is_err() {
                sleep(RETRY).await;
            }
        }
    }

    /// It fails when the roster moves, or the job goes back again.
    async fn save_at(self: &Rc<Self>, steps: &[u64]) -> Result<(), CallError> {
        let setbacks = || self.book.borrow().tally.setbacks;
        let (before, mut appointments) = (setbacks(), Vec::new());
        for &step in steps {
            let hold = async |server: &ServerStub| server.hold(self.tenure.epoch, step).await;
            // The save may wait for room for a whole time-out, and then needs its own.
            appointments.push(self.appoint(hold, self.stored.job.timeout.saturating_mul(2)).await?);
        }
        self.replay_held_after.set(Some(before));
        self.touch();
        for (appointment, &step) in appointments.into_iter().zip(steps) {
            // It lasts until the checkpoint is committed, since the fault would end the save.
            let _held = appointment.reached().await?;
            let has_gone_back = self.until(|_| Ok((setbacks() != before).then_some(())));
            let saved = tokio::select! {
                biased;
                _ = has_gone_back => None,
                saved = self.save_patiently(Occasion::BreakOff) => Some(saved),
            };
            if !self.planner.borrow().is_ending() {
                self.last_save.take();
            }
            let saved = saved.filter(|_| setbacks() == before).ok_or(Refusal::StaleMap)?;
            saved
                .err()
                .into_iter()
                .for_each(|reason| self.record(Event::CheckpointFailed { reason }));
            let replay = &mut self.book.borrow_mut().tally.replay;
            replay.due.drain(..1.min(replay.due.len()));
            replay.arrived_at = Some(step);
        }
        self.touch();
        Ok(())
    }
}
