//! Locks, which stay with the thread that took them while their Python objects go anywhere.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread::{self, ThreadId};

use pyo3::prelude::*;
use sateen_client::{self as client, Error};

use crate::calls::{Unforked, invalid, limit, wait};
use crate::coordination::Fence;

static NEXT_KEY: AtomicU64 = AtomicU64::new(0);

thread_local! {
    /// The locks that this thread holds, by key. They are released when it ends.
    static HELD: RefCell<BTreeMap<u64, Unforked<client::Lock>>> = RefCell::default();
}

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Lock {
    key: u64,
    thread: Unforked<ThreadId>,
    fence: client::Fence,
}

impl Lock {
    /// Takes a lock. Without `seconds`, it waits for the job's time-out, and then fails.
    pub(crate) fn take(
        job: &client::Job,
        name: &str,
        seconds: Option<f64>,
    ) -> Result<Option<Self>, Error> {
        let lock = match seconds {
            Some(_) => job.try_lock(name, limit(seconds))?,
            None => Some(job.lock(name)?),
        };
        Ok(lock.map(|lock| {
            let (key, fence) = (NEXT_KEY.fetch_add(1, Relaxed), lock.fence().clone());
            HELD.with_borrow_mut(|held| held.insert(key, Unforked::plain(lock)));
            Self { key, thread: Unforked::new(thread::current().id()), fence }
        }))
    }

    fn check_thread(&self) -> PyResult<()> {
        match *self.thread.get()? == thread::current().id() {
            true => Ok(()),
            false => Err(invalid("only the thread that took a lock can use it")),
        }
    }
}

#[pymethods]
impl Lock {
    fn fence(&self) -> Fence {
        Fence(self.fence.clone())
    }

    fn is_held(&self) -> PyResult<bool> {
        self.check_thread()?;
        HELD.with_borrow(|held| held.get(&self.key).map_or(Ok(false), |it| Ok(it.get()?.is_held())))
    }

    fn release(&self, py: Python<'_>) -> PyResult<()> {
        self.check_thread()?;
        wait(py, || {
            // Drop it after the borrow of `HELD`, since a signal handler may run and take a lock.
            drop(HELD.with_borrow_mut(|held| held.remove(&self.key)));
            Ok(())
        })
    }
}
