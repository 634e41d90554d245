//! What a backend provides. Everything else is written once, on top of this.

use std::time::Duration;

use async_trait::async_trait;
use sateen_model::store::{Aspect, Found, Mark, Op};

use crate::Result;

/// A way to reach one tree.
#[async_trait(?Send)]
pub trait Backend: 'static {
    /// One attempt. Only a lost one is worth repeating.
    async fn open(&self) -> Result<Box<dyn Session>>;
}

/// A session with the store. It reconnects by itself until it expires, and a call waits for that.
///
/// Paths and commits have passed their checks. A call that was lost takes no effect after a later
/// one has, so reading tells whether it did.
#[async_trait(?Send)]
pub trait Session {
    /// What its ephemeral entries have in `Stat::session`.
    fn id(&self) -> u64;

    /// How long it outlasts a renewal, at least.
    fn timeout(&self) -> Duration;

    async fn renew(&self) -> Result<()>;

    /// Ends it and its ephemeral entries.
    async fn close(&self);

    /// Sees every commit that was answered before it began, to whichever session.
    ///
    /// With `seen`, it first waits until the entry has another mark. So a watch is a comparison of
    /// states: nothing queues for it, and no reconnection can make it miss a lasting change.
    async fn read(&self, path: &str, aspect: Aspect, seen: Option<Mark>) -> Result<Option<Found>>;

    /// Carries out all of `ops`, which are at least one, or none. Returns the paths that it created.
    async fn commit(&self, ops: &[Op]) -> Result<Vec<String>>;
}
