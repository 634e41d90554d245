//! How a caller waits for the network thread, and how such a wait is cut short.

use std::cell::Cell;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;

use crate::{Error, Result};

/// How often a wait checks for an interruption: often enough for Ctrl-C to feel instant.
const ASK_EVERY: Duration = Duration::from_millis(50);

thread_local! {
    static IS_INTERRUPTED: Cell<Option<fn() -> bool>> = const { Cell::new(None) };
}

/// Runs `work`, in which any wait of this library asks `is_interrupted` 20 times a second, and ends
/// with [`Error::Interrupted`] once it says yes. No lock is held while it is asked.
pub fn interruptible<T>(is_interrupted: fn() -> bool, work: impl FnOnce() -> T) -> T {
    struct Restore(Option<fn() -> bool>);
    impl Drop for Restore {
        fn drop(&mut self) {
            IS_INTERRUPTED.set(self.0);
        }
    }
    let _outer = Restore(IS_INTERRUPTED.replace(Some(is_interrupted)));
    work()
}

/// Calls `wait` with the time that it may take, until it gives a value or `limit` has passed.
pub(crate) fn within<T>(
    limit: Duration,
    mut wait: impl FnMut(Duration) -> Option<T>,
) -> Result<Option<T>> {
    let (began, is_interrupted) = (Instant::now(), IS_INTERRUPTED.get());
    let most = if is_interrupted.is_some() { ASK_EVERY } else { Duration::MAX };
    loop {
        let found = wait(limit.saturating_sub(began.elapsed()).min(most));
        if found.is_some() || began.elapsed() >= limit {
            return Ok(found);
        }
        if is_interrupted.is_some_and(|ask| ask()) {
            return Err(Error::Interrupted);
        }
    }
}

/// As [`within`], without a limit, for an operation that has a time limit of its own.
pub(crate) fn until<T>(mut wait: impl FnMut(Duration) -> Option<T>) -> Result<T> {
    loop {
        if let Some(found) = within(Duration::MAX, &mut wait)? {
            return Ok(found);
        }
    }
}

/// The results of a task on the network thread. Dropping this cancels the task.
pub(crate) struct Pending<T> {
    /// The lock is never taken. It only makes the receiver `Sync`.
    results: Mutex<Receiver<Result<T>>>,
    _wanted: oneshot::Sender<()>,
}

impl<T> Pending<T> {
    pub(crate) fn new(results: Receiver<Result<T>>, wanted: oneshot::Sender<()>) -> Self {
        Self { results: results.into(), _wanted: wanted }
    }

    fn receive(&mut self, limit: Duration) -> Option<Result<T>> {
        match self.results.get_mut().recv_timeout(limit) {
            Ok(result) => Some(result),
            Err(RecvTimeoutError::Timeout) => None,
            Err(RecvTimeoutError::Disconnected) => Some(Err(Error::closed())),
        }
    }

    pub(crate) fn wait(&mut self) -> Result<T> {
        until(|limit| self.receive(limit))?
    }

    /// Waits for the task in `slot`, which `start` fills. A task that outlasts the wait stays there
    /// for the next one, so that even polls with a zero limit get its result in the end.
    pub(crate) fn poll(
        slot: &mut Option<Self>,
        limit: Duration,
        start: impl FnOnce() -> Self,
    ) -> Result<Option<T>> {
        let pending = slot.get_or_insert_with(start);
        let result = within(limit, |limit| pending.receive(limit))?;
        slot.take_if(|_| result.is_some());
        result.transpose()
    }
}
