//! Holds training at a step that is still to come.

use std::rc::Rc;
use std::time::Duration;

use sateen_model::Refusal;
use sateen_wire::{CallError, HoldStub, ServerStub};
use tokio::task::{JoinHandle, spawn_local};

use crate::core::Core;

/// The pause before a hold is tried again, while the roster gets another owner.
pub(crate) const RETRY: Duration = Duration::from_millis(10);

/// A hold on a future step. It ends when its lease expires, or when this is dropped.
pub(crate) struct PendingHold(JoinHandle<Result<HoldStub, CallError>>);

impl PendingHold {
    /// Waits until training reaches the held step. Fails if the roster moves.
    pub(crate) async fn reached(mut self) -> Result<HoldStub, CallError> {
        (&mut self.0).await.map_err(|error| Refusal::Failed(error.to_string()))?
    }
}

impl Drop for PendingHold {
    fn drop(&mut self) {
        self.0.abort();
    }
}

impl Core {
    /// Has the roster's owner `place` a hold, at which training then waits for at most `lease`.
    pub(crate) async fn place_hold(
        self: &Rc<Self>,
        place: impl AsyncFn(&ServerStub) -> Result<HoldStub, CallError>,
        lease: Duration,
    ) -> Result<PendingHold, CallError> {
        let map = self.router.map()?;
        let (core, owner) = (self.clone(), map.owner(map.sharding().roster()));
        let hold = self.router.call(owner, place).await?;
        Ok(PendingHold(spawn_local(async move {
            let reached = core.router.call(owner, async |_| hold.reach(Some(lease)).await).await?;
            core.note_step(reached.step);
            Ok(hold)
        })))
    }
}
