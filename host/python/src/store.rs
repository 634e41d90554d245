//! The job's coordination store.

use pyo3::prelude::*;
use sateen_client::{self as client, Creation, Error, Op};

use crate::calls::{ConflictError, Unforked, exception};
use crate::coordination::{Fence, Watch};

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Store(Unforked<client::Store>);

impl Store {
    pub(crate) fn new(store: client::Store) -> Self {
        Self(Unforked::new(store))
    }

    fn commit(&self, py: Python<'_>, op: Op, fence: Option<&Fence>) -> PyResult<Vec<String>> {
        let check = fence.map(|fence| fence.0.check());
        let ops = Vec::from_iter(check.iter().cloned().chain([op]));
        match self.0.call(py, |store| Ok(store.commit(&ops)))? {
            Err(Error::Conflict { path, .. }) if check.is_some_and(|it| it.path() == path) => {
                Err(ConflictError::new_err(("the fence's tenure is over", "fence")))
            }
            outcome => outcome.map_err(exception),
        }
    }
}

#[pymethods]
impl Store {
    fn watch(&self, py: Python<'_>, path: &str) -> PyResult<Watch> {
        let watch = self.0.call(py, |store| store.watch(path))?;
        Ok(Watch::new(watch, |it| {
            it.as_ref().map(|it| (it.data.clone(), it.version, it.ephemeral))
        }))
    }

    fn watch_children(&self, py: Python<'_>, path: &str) -> PyResult<Watch> {
        Ok(Watch::new(self.0.call(py, |store| store.watch_children(path))?, Clone::clone))
    }

    fn create(
        &self,
        py: Python<'_>,
        path: &str,
        data: &[u8],
        ephemeral: bool,
        sequential: bool,
        fence: Option<&Fence>,
    ) -> PyResult<String> {
        let how = match (ephemeral, sequential) {
            (false, false) => Creation::Persistent,
            (true, false) => Creation::Ephemeral,
            (false, true) => Creation::Sequential,
            (true, true) => Creation::EphemeralSequential,
        };
        Ok(self.commit(py, Op::create(path, data, how), fence)?.concat())
    }

    fn set(
        &self,
        py: Python<'_>,
        path: &str,
        data: &[u8],
        version: Option<u32>,
        fence: Option<&Fence>,
    ) -> PyResult<()> {
        self.commit(py, Op::set(path, data, version), fence).map(drop)
    }

    fn delete(
        &self,
        py: Python<'_>,
        path: &str,
        version: Option<u32>,
        fence: Option<&Fence>,
    ) -> PyResult<()> {
        self.commit(py, Op::delete(path, version), fence).map(drop)
    }
}
