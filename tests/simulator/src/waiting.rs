//! How the simulator's own tasks wait for each other.

use sateen_protocol::{unless, until};

use crate::runtime::sleep;

#[derive(Default)]
pub(crate) struct Notify(tokio::sync::Notify);

impl Notify {
    pub(crate) fn notified(&self) -> impl Future<Output = ()> {
        self.0.notified()
    }

    /// Wakes only those who have asked before.
    pub(crate) fn notify(&self) {
        self.0.notify_waiters();
    }

    /// Asks `probe` now and after each notice.
    pub(crate) async fn until<T>(&self, probe: impl Fn() -> Option<T>) -> T {
        until(&self.0, probe).await
    }
}

pub(crate) async fn timeout<T>(time: u64, work: impl Future<Output = T>) -> Option<T> {
    unless(sleep(time), work).await
}
