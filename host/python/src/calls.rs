//! What every call shares: the GIL, signals, forks and errors.

use std::cell::Cell;
use std::time::Duration;
use std::{mem, process};

use parking_lot::Mutex;
use pyo3::import_exception;
use pyo3::prelude::*;
use sateen_client::{Conflict, Error, interruptible};

import_exception!(sateen._errors, ConflictError);
import_exception!(sateen._errors, FailedError);
import_exception!(sateen._errors, FullError);
import_exception!(sateen._errors, InDoubtError);
import_exception!(sateen._errors, InvalidError);
import_exception!(sateen._errors, TimedOutError);

thread_local! {
    /// What a signal handler has raised during this thread's wait.
    static RAISED: Cell<Option<PyErr>> = const { Cell::new(None) };
}

/// Runs `work` without the GIL. Signal handlers run meanwhile, and one that raises ends the wait.
pub(crate) fn wait<T: Send>(
    py: Python<'_>,
    work: impl FnOnce() -> Result<T, Error> + Send,
) -> PyResult<T> {
    let outcome = py.detach(|| interruptible(has_raised, work));
    RAISED.take().map_or_else(|| outcome.map_err(exception), Err)
}

/// Whether a signal handler has raised. It stays true, since a call may wait again as it cleans up.
fn has_raised() -> bool {
    let raised = RAISED.take().or_else(|| Python::try_attach(|py| py.check_signals().err())?);
    let has_raised = raised.is_some();
    RAISED.set(raised);
    has_raised
}

pub(crate) fn exception(error: Error) -> PyErr {
    let message = error.to_string();
    match error {
        Error::Invalid(_) => InvalidError::new_err(message),
        Error::Full(_) => FullError::new_err(message),
        Error::TimedOut(_) => TimedOutError::new_err(message),
        Error::InDoubt(_) => InDoubtError::new_err(message),
        Error::Conflict { conflict, .. } => {
            let reason = match conflict {
                Conflict::Missing => "missing",
                Conflict::Exists => "exists",
                Conflict::Version => "version",
                Conflict::HasChildren => "children",
                Conflict::EphemeralParent => "ephemeral-parent",
            };
            ConflictError::new_err((message, reason))
        }
        _ => FailedError::new_err(message),
    }
}

pub(crate) fn invalid(message: impl Into<String>) -> PyErr {
    exception(Error::Invalid(message.into()))
}

pub(crate) fn json(written: serde_json::Result<String>) -> PyResult<String> {
    written.map_err(|error| FailedError::new_err(error.to_string()))
}

/// Converts a time limit. `None`, like any time too long for a `Duration`, means no limit.
pub(crate) fn limit(seconds: Option<f64>) -> Duration {
    seconds.and_then(|seconds| Duration::try_from_secs_f64(seconds).ok()).unwrap_or(Duration::MAX)
}

/// A part of a connection, which only the process that made it can touch.
///
/// A forked child has no network thread, and its copy of a lock may be held forever. So there,
/// this is neither used nor dropped.
pub(crate) struct Unforked<T> {
    /// The wrapped value. It is `None` only during `drop`.
    value: Option<T>,
    process: u32,
    dispose: fn(T),
}

impl<T: Send> Unforked<T> {
    /// Wraps a value that is dropped without the GIL, since its drop can wait for the job.
    pub(crate) fn new(value: T) -> Self {
        let dispose = |value| _ = Python::try_attach(|py| py.detach(|| drop(value)));
        Self { value: Some(value), process: process::id(), dispose }
    }
}

impl<T> Unforked<T> {
    /// Wraps a value that no Python object holds, so its drop need not release the GIL.
    pub(crate) fn plain(value: T) -> Self {
        Self { value: Some(value), process: process::id(), dispose: drop }
    }

    pub(crate) fn get(&self) -> PyResult<&T> {
        self.value.as_ref().filter(|_| self.process == process::id()).ok_or_else(|| {
            invalid(format!(
                "this connection belongs to process {}, and cannot be used after a fork; \
                 call `sateen.connect()` in this process to read",
                self.process
            ))
        })
    }
}

impl<T: Sync> Unforked<T> {
    pub(crate) fn call<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&T) -> Result<R, Error> + Send,
    ) -> PyResult<R> {
        let value = self.get()?;
        wait(py, || work(value))
    }
}

impl<T: Send> Unforked<Mutex<T>> {
    /// Calls exclusively. A second caller is refused, as its wait could not be interrupted.
    pub(crate) fn call_alone<R: Send>(
        &self,
        py: Python<'_>,
        work: impl FnOnce(&mut T) -> Result<R, Error> + Send,
    ) -> PyResult<R> {
        let busy = || Error::Invalid("another call is waiting on this already".into());
        self.call(py, |value| work(&mut *value.try_lock().ok_or_else(busy)?))
    }
}

impl<T> Drop for Unforked<T> {
    fn drop(&mut self) {
        let dispose = if self.process == process::id() { self.dispose } else { mem::forget };
        self.value.take().map(dispose);
    }
}
