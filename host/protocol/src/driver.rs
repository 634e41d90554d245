//! What the protocol needs from the world.

use std::time::Duration;

use sateen_model::ServerId;

use crate::{CallError, Link, unless};

/// Time, tasks and connections, for one thread.
#[allow(async_fn_in_trait, reason = "a driver stays on one thread, so no future needs to be Send")]
pub trait Driver: 'static {
    type Link: Link;

    async fn connect(&self, server: ServerId, address: &str) -> Result<Self::Link, CallError>;

    /// The time since a moment that is the same for all threads of the process.
    fn now(&self) -> Duration;

    async fn sleep(&self, time: Duration);

    fn spawn(&self, task: impl Future<Output = ()> + 'static);

    /// Returns `None` if `work` takes longer than `limit`.
    async fn within<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        unless(self.sleep(limit), work).await
    }
}
