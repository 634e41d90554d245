//! Saves a checkpoint every so often. One that fails is an event, and the job goes on.

use std::cell::Cell;
use std::rc::Rc;
use std::time::Duration;

use sateen_model::{Mode, Refusal};
use sateen_spec::Period;
use sateen_wire::{CallError, HoldStub, ServerStub};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use crate::Event;
use crate::master::Master;

/// Training waits at a step that is due no longer than this. Then that checkpoint is left out.
const LEASE: Duration = Duration::from_secs(1);
/// Until the roster has another owner.
const RETRY: Duration = Duration::from_millis(10);

/// A hold on a step to come. It ends with its lease, or when this is dropped.
struct Appointment(JoinHandle<Result<HoldStub, CallError>>);

impl Drop for Appointment {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Master {
    /// Returns when the job ends.
    pub(crate) async fn save_periodically(self: &Rc<Self>) {
        let Some(period) = self.stored.job.checkpoints.period else { return };
        let (mut next, mut took, mut last) = (None, Duration::ZERO, self.stored.start.step);
        while self.await_servers().await.is_ok() {
            // It has gone back to a checkpoint, so that one is the last, and no later step is due.
            if self.step.get() < last {
                (next, last) = (None, self.step.get());
            }
            let due = async {
                // A save keeps shards from being handed over, so it leaves them half of the time.
                let is_settled = || self.book.borrow().fleet.census().is_settled.then_some(());
                let _ = timeout(took, self.while_serving(is_settled)).await;
                match period {
                    Period::Time(every) => {
                        sleep(every).await;
                        Ok(None)
                    }
                    Period::Steps(every) => {
                        self.await_multiple(every, last, next.take()).await.map(Some)
                    }
                }
            };
            let held = tokio::select! {
                due = due => due,
                _ = self.await_ending() => return,
            };
            let Ok(held) = held else {
                sleep(RETRY).await;
                continue;
            };
            last = held.as_ref().map_or(last, HoldStub::step);
            let (_before_last, began) = (self.saving_periodically.lock().await, Instant::now());
            // While saves are quick, none is left out, however fast the steps are.
            if let (Period::Steps(every), true) = (period, took < LEASE) {
                next = self.appoint(every, last).await.ok();
            }
            match self.save_due(held).await {
                Ok(false) => continue,
                Err(reason) if !self.planner.borrow().is_ending() => {
                    self.record(Event::CheckpointFailed { reason })
                }
                Ok(true) | Err(_) => {}
            }
            took = began.elapsed();
        }
    }

    /// Holds the job at the first multiple of `every` that it has not passed, and that is not `last`.
    async fn appoint(self: &Rc<Self>, every: u64, last: u64) -> Result<Appointment, CallError> {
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
        let map = self.router.map()?;
        let (master, owner) = (self.clone(), map.owner(map.sharding().roster()));
        let hold = self.router.call(owner, place).await?;
        Ok(Appointment(spawn_local(async move {
            let reached =
                master.router.call(owner, async |_| hold.reach(Some(LEASE)).await).await?;
            master.note_step(reached.step);
            Ok(hold)
        })))
    }

    /// It fails when the roster moves.
    async fn await_multiple(
        self: &Rc<Self>,
        every: u64,
        last: u64,
        made: Option<Appointment>,
    ) -> Result<HoldStub, CallError> {
        let mut appointment = match made {
            Some(appointment) => appointment,
            None => self.appoint(every, last).await?,
        };
        (&mut appointment.0).await.map_err(|error| Refusal::Failed(error.to_string()))?
    }

    /// False if it is left out: it is of a step, and the job has gone on or lost a server.
    async fn save_due(&self, held: Option<HoldStub>) -> Result<bool, String> {
        let (folder, is_of_step, held) = (self.own_checkpoints(), held.is_some(), Cell::new(held));
        let attempt = async || match held.take() {
            None if is_of_step => Ok(None),
            held => self.write_once(&folder, held).await.map(Some),
        };
        let written = self.persist(self.stored.job.timeout, attempt).await;
        let Some(written) = written.map_err(|refusal| refusal.to_string())? else {
            return Ok(false);
        };
        if self.has_trained(&written.1) && !self.is_repetition(&written.1).await {
            self.commit(written).await?;
            self.prune().await;
        }
        Ok(true)
    }
}
