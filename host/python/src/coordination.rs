//! Watches, announcements and candidacies.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use sateen_client::{self as client, Error};

use crate::calls::{Unforked, invalid, limit, wait};

/// A Rust watch, whatever its type.
trait Following: Send + Sync {
    fn current(&self, py: Python<'_>) -> PyResult<Py<PyAny>>;
    fn wait(&self, py: Python<'_>, limit: Duration) -> PyResult<bool>;
}

struct Followed<T, P> {
    watch: Unforked<Mutex<client::Watch<T>>>,
    plain: fn(&T) -> P,
    /// The last value, kept apart so that it can be read during a wait. Lock it only with the GIL.
    current: Mutex<P>,
}

impl<T, P> Following for Followed<T, P>
where
    T: Send + 'static,
    P: for<'py> IntoPyObject<'py> + Clone + Send,
{
    fn current(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        let current = self.current.lock().clone();
        current.into_py_any(py)
    }

    fn wait(&self, py: Python<'_>, limit: Duration) -> PyResult<bool> {
        let changed = self.watch.call_alone(py, |it| Ok(it.wait_for(limit)?.map(self.plain)))?;
        Ok(changed.map(|changed| *self.current.lock() = changed).is_some())
    }
}

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Watch(Box<dyn Following>);

impl Watch {
    /// `plain` turns a value into tuples and lists.
    pub(crate) fn new<T, P>(watch: client::Watch<T>, plain: fn(&T) -> P) -> Self
    where
        T: Send + 'static,
        P: for<'py> IntoPyObject<'py> + Clone + Send + 'static,
    {
        let current = plain(watch.current()).into();
        Self(Box::new(Followed { watch: Unforked::new(watch.into()), plain, current }))
    }
}

#[pymethods]
impl Watch {
    fn current(&self, py: Python<'_>) -> PyResult<Py<PyAny>> {
        self.0.current(py)
    }

    fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<bool> {
        self.0.wait(py, limit(seconds))
    }
}

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Fence(pub(crate) client::Fence);

#[pymethods]
impl Fence {
    fn number(&self) -> u64 {
        self.0.number()
    }
}

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Announcement(Unforked<Mutex<Option<client::Announcement>>>);

impl Announcement {
    pub(crate) fn new(announcement: client::Announcement) -> Self {
        Self(Unforked::new(Some(announcement).into()))
    }
}

#[pymethods]
impl Announcement {
    fn withdraw(&self, py: Python<'_>) -> PyResult<()> {
        end(py, &self.0)
    }
}

/// Threads that wait to lead share the candidacy, so it stands until the last wait has ended.
#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Candidacy(Unforked<Mutex<Option<Arc<client::Candidacy>>>>);

impl Candidacy {
    pub(crate) fn new(candidacy: client::Candidacy) -> Self {
        Self(Unforked::new(Some(Arc::new(candidacy)).into()))
    }

    fn standing(&self) -> PyResult<Option<Arc<client::Candidacy>>> {
        Ok(self.0.get()?.lock().clone())
    }
}

#[pymethods]
impl Candidacy {
    fn leads(&self) -> PyResult<Option<Fence>> {
        Ok(self.standing()?.and_then(|candidacy| candidacy.leads()).map(Fence))
    }

    fn wait_to_lead(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<Option<Fence>> {
        /// How soon a wait notices that another thread has resigned.
        const LOOK_EVERY: Duration = Duration::from_millis(200);

        let mut left = limit(seconds);
        loop {
            let candidacy =
                self.standing()?.ok_or_else(|| invalid("this candidate has resigned"))?;
            let fence = wait(py, move || candidacy.wait_to_lead(left.min(LOOK_EVERY)))?;
            left = left.saturating_sub(LOOK_EVERY);
            if fence.is_some() || left.is_zero() {
                return Ok(fence.map(Fence));
            }
            py.check_signals()?;
        }
    }

    fn resign(&self, py: Python<'_>) -> PyResult<()> {
        end(py, &self.0)
    }
}

/// Drops an announcement or a candidacy without the GIL, since that waits for the store.
fn end<T: Send>(py: Python<'_>, held: &Unforked<Mutex<Option<T>>>) -> PyResult<()> {
    let held = held.get()?.lock().take();
    wait(py, || {
        drop(held);
        Ok::<_, Error>(())
    })
}
