//! Saves a checkpoint every so often. One that fails is an event, and the job goes on.

use std::rc::Rc;
use std::time::Duration;

use sateen_model::{Mode, Refusal};
use sateen_spec::Period;
use sateen_wire::{CallError, HoldStub, ServerStub};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{sleep, timeout};

use crate::Event;
use crate::master::Master;
use crate::save::Occasion;

/// Training waits at a step that is due no longer than this. Then that checkpoint is left out.
const LEASE: Duration = Duration::from_secs(1);
/// Until the roster has another owner.
pub(crate) const RETRY: Duration = Duration::from_millis(10);

/// A hold on a step to come. It ends with its lease, or when this is dropped.
pub(crate) struct Appointment(JoinHandle<Result<HoldStub, CallError>>);

impl Appointment {
    /// It fails when the roster moves.
    pub(crate) async fn reached(mut self) -> Result<HoldStub, CallError> {
        (&mut self.0).await.map_err(|error| Refusal::Failed(error.to_string()))?
    }
}

impl Drop for Appointment {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Master {
    pub(crate) async fn save_periodically(self: &Rc<Self>) {
        let Some(period) = self.stored.job.checkpoints.period else { return };
        let (mut next, mut took, mut last) = (None, Duration::ZERO, self.stored.start.step);
        // A job that is ending can still go back to a checkpoint, and train on.
        let goes_on = || self.until(|planner| Ok((!planner.is_ending()).then_some(())));
        while goes_on().await.is_ok() && self.await_servers().await.is_ok() {
            // It has gone back to a checkpoint, so that one is the last, and no later step is due.
            if self.step.get() < last {
                (next, last) = (None, self.step.get());
            }
            let due = async {
                // A save keeps shards from being handed over, so it leaves them half of the time.
                let is_settled = || self.book.borrow().fleet.census().is_settled.then_some(());
                let _ = timeout(took, self.while_serving(is_settled)).await;
                let pause = match (period, next.take()) {
                    (Period::Automatic, _) => Period::automatic_pause(took),
                    (Period::Time(every), _) => every,
                    (Period::Steps(_), Some(appointment)) => {
                        return Appointment::reached(appointment).await.map(Some);
                    }
                    (Period::Steps(every), None) => {
                        return self.appoint_multiple(every, last).await?.reached().await.map(Some);
                    }
                };
                sleep(pause).await;
                Ok(None)
            };
            let held = tokio::select! {
                due = due => due,
                _ = self.await_ending() => continue,
            };
            let Ok(held) = held else {
                sleep(RETRY).await;
                continue;
            };
            last = held.as_ref().map_or(last, HoldStub::step);
            let _before_last = self.saving_periodically.lock().await;
            // While saves are quick, none is left out, however fast the steps are.
            if let (Period::Steps(every), true) = (period, took < LEASE) {
                next = self.appoint_multiple(every, last).await.ok();
            }
            match self.save(&self.own_checkpoints(), Occasion::Period, held).await {
                // A wait for a recovery, or a time-out, must not put the next save off for hours.
                Ok(_) => took = self.save_began.get().elapsed(),
                Err(_) if self.planner.borrow().is_ending() => {}
                Err(reason) => self.record(Event::CheckpointFailed { reason }),
            }
        }
    }

    /// Holds the job at the first multiple of `every` that it has not passed, and that is not `last`.
    async fn appoint_multiple(
        self: &Rc<Self>,
        every: u64,
        last: u64,
    ) -> Result<Appointment, CallError> {
        let place = async |server: &ServerStub| {
            let mut now = self.step.get();
            loop {
                let step =
                    now.saturating_add((now == last).into()).div_ceil(every).saturating_mul(every);
                let hold = server.hold(self.tenure.epoch, step).await?;
                if hold.step() == step || self.stored.job.mode != Mode::Sync {
                    return Ok(hold);
                }
                now = hold.step();
            }
        };
        self.appoint(place, LEASE).await
    }

    /// Has the roster's owner `place` a hold, at which training then waits for at most `lease`.
    pub(crate) async fn appoint(
        self: &Rc<Self>,
        place: impl AsyncFn(&ServerStub) -> Result<HoldStub, CallError>,
        lease: Duration,
    ) -> Result<Appointment, CallError> {
        let map = self.router.map()?;
        let (master, owner) = (self.clone(), map.owner(map.sharding().roster()));
        let hold = self.router.call(owner, place).await?;
        Ok(Appointment(spawn_local(async move {
            let reached =
                master.router.call(owner, async |_| hold.reach(Some(lease)).await).await?;
            master.note_step(reached.step);
            Ok(hold)
        })))
    }
}
