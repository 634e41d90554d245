//! Saves a checkpoint every so often. One that fails is an event, and the job goes on.

use std::time::Duration;

use sateen_model::Mode;
use sateen_planner::saves::{Occasion, next_periodic_step};
use sateen_spec::Period;
use sateen_status::Event;
use sateen_wire::{CallError, HoldStub, ServerStub};
use tokio::time::{sleep, timeout};

use super::Saves;
use crate::holds::{PendingHold, RETRY};

/// The longest that training waits at a step whose save is due. Then that checkpoint is skipped.
const LEASE: Duration = Duration::from_secs(1);
impl Saves {
    pub(crate) async fn save_periodically(&self) {
        let Some(period) = self.core.stored.job.checkpoints.period else { return };
        let (mut next, mut took, mut last) = (None, Duration::ZERO, self.core.stored.start.step);
        // A job that is ending can still go back to a checkpoint, and train on.
        let goes_on = || self.core.until(|planner| Ok((!planner.is_ending()).then_some(())));
        while goes_on().await.is_ok() && self.core.await_servers().await.is_ok() {
            // The job has rewound, so its checkpoint counts as the last, and no later step is due.
            if self.core.step.get() < last {
                (next, last) = (None, self.core.step.get());
            }
            let due = async {
                // A save blocks handovers, so first give them as long as the last save took.
                let is_settled =
                    || self.core.state.borrow().fleet.census().is_settled.then_some(());
                let _ = timeout(took, self.core.while_serving(is_settled)).await;
                let pause = match (period, next.take()) {
                    (Period::Automatic, _) => Period::automatic_pause(took),
                    (Period::Time(every), _) => every,
                    (Period::Steps(_), Some(hold)) => {
                        return PendingHold::reached(hold).await.map(Some);
                    }
                    (Period::Steps(every), None) => {
                        return self.hold_at_multiple(every, last).await?.reached().await.map(Some);
                    }
                };
                sleep(pause).await;
                Ok(None)
            };
            let held = tokio::select! {
                due = due => due,
                _ = self.core.await_ending() => continue,
            };
            let Ok(held) = held else {
                sleep(RETRY).await;
                continue;
            };
            last = held.as_ref().map_or(last, HoldStub::step);
            let _before_last = self.periodic.lock().await;
            // While saves are quick, hold the next step ahead, so that fast steps skip no save.
            if let (Period::Steps(every), true) = (period, took < LEASE) {
                next = self.hold_at_multiple(every, last).await.ok();
            }
            match self.save(&self.core.own_checkpoints(), Occasion::Period, held).await {
                // Time only the save's own work, or a recovery could put the next off for hours.
                Ok(_) => took = self.began.get().elapsed(),
                Err(_) if self.core.planner.borrow().is_ending() => {}
                Err(reason) => self.core.record(Event::CheckpointFailed { reason }),
            }
        }
    }

    /// Holds the job at the first multiple of `every` that it has not passed, other than `last`.
    async fn hold_at_multiple(&self, every: u64, last: u64) -> Result<PendingHold, CallError> {
        let place = async |server: &ServerStub| {
            let mut now = self.core.step.get();
            loop {
                let step = next_periodic_step(every, now, last);
                let hold = server.hold(self.core.tenure.epoch, step).await?;
                if hold.step() == step || self.core.stored.job.mode != Mode::Sync {
                    return Ok(hold);
                }
                now = hold.step();
            }
        };
        self.core.place_hold(place, LEASE).await
    }
}
