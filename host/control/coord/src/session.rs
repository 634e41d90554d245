//! What a backend provides. Everything else is written once, on top of this.

use std::time::Duration;

use async_trait::async_trait;
use sateen_model::store::{Aspect, Found, Mark, Op};

use crate::Result;

/// A way to reach one tree.
#[async_trait(?Send)]
pub trait Backend: 'static {
    /// Makes one attempt to open a session. Only a `Lost` error is worth a retry.
    async fn open(&self) -> Result<Box<dyn Session>>;
}

/// A session with the store. It reconnects by itself until it expires, and a call waits for that.
///
/// Callers have validated all paths and commits. A lost call never takes effect after a later call
/// has, so a read shows whether it did.
#[async_trait(?Send)]
pub trait Session {
    /// The id that the session's ephemeral entries have in `Stat::session`.
    fn id(&self) -> u64;

    /// The least time for which the session stays alive after a renewal.
    fn timeout(&self) -> Duration;

    async fn renew(&self) -> Result<()>;

    /// Ends the session, and removes its ephemeral entries.
    async fn close(&self);

    /// A linearizable read: it sees every commit that any session had answered before it began.
    ///
    /// With `seen`, it first waits until the entry has another mark. So a watch compares states: no
    /// events queue for it, and no reconnection can make it miss a lasting change.
    async fn read(&self, path: &str, aspect: Aspect, seen: Option<Mark>) -> Result<Option<Found>>;

    /// Carries out all of `ops`, which is not empty, or none. Returns the paths that it created.
    async fn commit(&self, ops: &[Op]) -> Result<Vec<String>>;
}
