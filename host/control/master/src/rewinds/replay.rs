//! Saves the model when an optimizer faults and there is no version to fall back to.
//!
//! In sync mode the faulty step is half applied, and undoing it would cost every step a copy of its
//! rows. So the job goes back, trains up to that step again, and saves there before it goes on.

use sateen_model::{Failure, Mode, Refusal};
use sateen_planner::saves::Occasion;
use sateen_planner::{Input, ShardLoss};
use sateen_status::Event;
use sateen_wire::{CallError, ServerStub};
use tokio::time::sleep;

use super::Rewinds;
use crate::holds::RETRY;

impl Rewinds {
    /// Handles a server's report that it can no longer train, which each later report repeats.
    pub(crate) fn meet_failure(&self, Failure { reason, step }: &Failure) {
        if self.core.stored.job.mode != Mode::Sync {
            // Outside sync mode no row is half updated, so the job can end in order and save.
            self.core.observe(Input::Fail(reason.clone()));
        } else if self.core.planner.borrow().is_serving() {
            self.core.state.borrow_mut().fleet.abandon();
            self.go_back(ShardLoss { reason: reason.clone(), fault: Some(*step) });
        }
    }

    /// Waits until the replay's holds are placed, so that no trainer reaches the fault first.
    pub(crate) async fn await_replay_holds(&self) -> Result<(), Refusal> {
        let is_held = || {
            let run = &self.core.state.borrow().run;
            run.rewinds.replay.due.is_empty() || self.held_after.get() == Some(run.rewinds.setbacks)
        };
        self.core.while_serving(|| is_held().then_some(())).await
    }

    /// Saves at the due steps of each replay. Returns when the job ends.
    pub(crate) async fn save_before_faults(&self) {
        let due = || {
            Some(self.core.state.borrow().run.rewinds.replay.due.clone())
                .filter(|it| !it.is_empty())
        };
        while let Ok(steps) = self.core.while_serving(due).await {
            if self.save_at(&steps).await.is_err() {
                sleep(RETRY).await;
            }
        }
    }

    /// Holds the job at each of `steps` and saves. Fails if the roster moves or on another rewind.
    async fn save_at(&self, steps: &[u64]) -> Result<(), CallError> {
        let setbacks = || self.core.state.borrow().run.rewinds.setbacks;
        let (before, mut holds) = (setbacks(), Vec::new());
        for &step in steps {
            let hold = async |server: &ServerStub| server.hold(self.core.tenure.epoch, step).await;
            // The lease is two time-outs: one to wait for disk space, and one for the save itself.
            holds.push(
                self.core.place_hold(hold, self.core.stored.job.timeout.saturating_mul(2)).await?,
            );
        }
        self.held_after.set(Some(before));
        self.core.touch();
        for (hold, &step) in holds.into_iter().zip(steps) {
            // The hold lasts until the checkpoint is committed, or the fault would end the save.
            let _held = hold.reached().await?;
            let has_gone_back = self.core.until(|_| Ok((setbacks() != before).then_some(())));
            let saved = tokio::select! {
                biased;
                _ = has_gone_back => None,
                saved = self.saves.save_patiently(Occasion::BreakOff) => Some(saved),
            };
            if !self.core.planner.borrow().is_ending() {
                self.saves.last.take();
            }
            let saved = saved.filter(|_| setbacks() == before).ok_or(Refusal::StaleMap)?;
            saved
                .err()
                .into_iter()
                .for_each(|reason| self.core.record(Event::CheckpointFailed { reason }));
            self.core.state.borrow_mut().run.rewinds.replay.arrive(step);
        }
        self.core.touch();
        Ok(())
    }
}
