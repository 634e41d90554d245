//! Saves a checkpoint every so often. One that fails is an event, and the job goes on.

use std::rc::Rc;
use std::time::Duration;

use sateen_cluster::Cluster;
use sateen_model::{Position, Refusal};
use sateen_spec::Period;
use sateen_wire::{Attempts, CallError, HoldStub, ServerStub};
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use crate::Event;
use crate::master::Master;
use crate::save::Written;

/// Training waits at a step that is due no longer than this. Then that checkpoint is left out.
const LEASE: Duration = Duration::from_secs(1);

/// A hold on a step to come. It ends with its lease, or when this is dropped.
struct Appointment(JoinHandle<Result<(Position, HoldStub), CallError>>);

impl Drop for Appointment {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl<C: Cluster> Master<C> {
    /// Returns when the job ends.
    pub(crate) async fn save_periodically(self: &Rc<Self>) {
        let Some(period) = self.stored.job.checkpoints.period else { return };
        let (mut next, mut took, mut last) = (None, Duration::ZERO, self.step.get());
        while self.await_servers().await.is_ok() {
            let due = async {
                // A save keeps shards from being handed over, so it leaves them half of the time.
                let is_settled = || self.book.borrow().fleet.census().is_settled.then_some(());
                let _ = timeout(took, self.while_serving(is_settled)).await;
                match period {
                    Period::Time(every) => Ok(sleep(every).await).map(|()| None),
                    Period::Steps(every) => {
                        self.keep_appointment(next.take(), every, last).await.map(Some)
                    }
                }
            };
            let held = tokio::select! {
                due = due => due,
                _ = self.await_ending() => return,
            };
            let (_before_last, began) = (self.saving_periodically.lock().await, Instant::now());
            let written = match (held, period) {
                (Ok(Some((position, hold))), Period::Steps(every)) => {
                    last = position.step;
                    // While saves are quick, none is left out, however fast the steps are.
                    if took < LEASE {
                        next = self.appoint(every, last).await.ok();
                    }
                    self.write_held(position, hold).await
                }
                (Ok(_), _) => self.write(&self.own_checkpoints()).await.map(Some),
                (Err(_), _) => {
                    last = self.step.get();
                    sleep(Attempts::default().pause()).await;
                    continue;
                }
            };
            if let Err(reason) = self.keep(written).await
                && !self.planner.borrow().is_ending()
            {
                self.record(Event::CheckpointFailed { reason });
            }
            took = began.elapsed();
        }
    }

    /// Holds the job at the first multiple of `every` that is after `last`, and still to come.
    async fn appoint(self: &Rc<Self>, every: u64, last: u64) -> Result<Appointment, CallError> {
        let place = async |server: &ServerStub| {
            let mut after = last;
            loop {
                let step = (after / every + 1).saturating_mul(every);
                let hold = server.hold(self.tenure.epoch, step).await?;
                if hold.step() == step {
                    return Ok(hold);
                }
                after = hold.step();
            }
        };
        let map = self.router.map()?;
        let (master, owner) = (self.clone(), map.owner(map.sharding().roster()));
        let hold = self.router.call(owner, place).await?;
        Ok(Appointment(spawn_local(async move {
            Ok((master.router.call(owner, async |_| hold.reach(Some(LEASE)).await).await?, hold))
        })))
    }

    async fn keep_appointment(
        self: &Rc<Self>,
        made: Option<Appointment>,
        every: u64,
        last: u64,
    ) -> Result<(Position, HoldStub), CallError> {
        let mut appointment = match made {
            Some(appointment) => appointment,
            None => self.appoint(every, last.min(self.step.get())).await?,
        };
        (&mut appointment.0).await.map_err(|error| Refusal::Failed(error.to_string()))?
    }

    /// `None` if the job has gone on, or lost a server, before its shards were written.
    async fn write_held(
        &self,
        position: Position,
        hold: HoldStub,
    ) -> Result<Option<Written>, String> {
        let write = async {
            let saving = self.begin_saving().await?;
            let frozen = saving.freeze(position.step).await?;
            drop(hold);
            saving.write(&self.own_checkpoints(), position, frozen).await
        };
        let limit = self.stored.job.timeout;
        let written = timeout(limit, write)
            .await
            .map_err(|_| format!("it took longer than {limit:?} (`training.timeout`)"))?;
        Attempts::default().judge(written).map_err(|refusal| refusal.to_string())
    }

    async fn keep(&self, written: Result<Option<Written>, String>) -> Result<(), String> {
        if let Some(written) = written?
            && self.has_trained(&written.1)
            && !self.is_repetition(&written.1).await
        {
            self.commit(written).await?;
            self.prune().await;
        }
        Ok(())
    }
}
