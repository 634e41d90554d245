//! Tables and dense tensors.

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1, PyReadwriteArray1};
use parking_lot::Mutex;
use pyo3::prelude::*;
use sateen_client as client;

use crate::calls::{Unforked, json};
use crate::edits::Edits;
use crate::scan::Scan;

pub(crate) type Ids<'py> = PyReadonlyArray1<'py, u64>;
pub(crate) type Values<'py> = PyReadonlyArray1<'py, f32>;
pub(crate) type Output<'py> = PyReadwriteArray1<'py, f32>;

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Table(pub(crate) Unforked<client::Table>);

impl Table {
    pub(crate) fn new(table: client::Table) -> Self {
        Self(Unforked::new(table))
    }
}

#[pymethods]
impl Table {
    fn rows(&self, py: Python<'_>) -> PyResult<u64> {
        self.0.call(py, client::Table::rows)
    }

    fn pull(&self, py: Python<'_>, ids: Ids<'_>, mut out: Output<'_>) -> PyResult<()> {
        let (ids, out) = (ids.as_slice()?, out.as_slice_mut()?);
        self.0.call(py, |table| table.pull_into(ids, out))
    }

    fn prefetch(&self, py: Python<'_>, ids: Ids<'_>) -> PyResult<Prefetch> {
        let ids = ids.as_slice()?;
        self.0.call(py, |table| table.prefetch(ids)).map(Prefetch::new)
    }

    fn push(&self, py: Python<'_>, ids: Ids<'_>, gradients: Values<'_>) -> PyResult<()> {
        let (ids, gradients) = (ids.as_slice()?, gradients.as_slice()?);
        self.0.call(py, |table| table.push(ids, gradients))
    }

    fn offer(&self, py: Python<'_>, ids: Ids<'_>, gradients: Values<'_>) -> PyResult<()> {
        let (table, ids, gradients) = (self.0.get()?, ids.as_slice()?, gradients.as_slice()?);
        py.detach(|| table.offer(ids, gradients));
        Ok(())
    }

    fn warm_start(&self, py: Python<'_>, ids: Ids<'_>, rows: Values<'_>) -> PyResult<()> {
        let (ids, rows) = (ids.as_slice()?, rows.as_slice()?);
        self.0.call(py, |table| table.warm_start(ids, rows))
    }

    fn optimizer(&self) -> PyResult<String> {
        Ok(self.0.get()?.optimizer().into())
    }

    fn initial(&self) -> PyResult<String> {
        json(serde_json::to_string(&self.0.get()?.initial()))
    }

    fn scan(&self, py: Python<'_>) -> PyResult<Scan> {
        self.0.call(py, client::Table::scan).map(Scan::new)
    }

    fn contains<'py>(&self, py: Python<'py>, ids: Ids<'_>) -> PyResult<Bound<'py, PyArray1<bool>>> {
        let ids = ids.as_slice()?;
        Ok(self.0.call(py, |table| table.contains(ids))?.into_pyarray(py))
    }

    fn assign(&self, py: Python<'_>, ids: Ids<'_>, rows: Values<'_>) -> PyResult<()> {
        let (ids, rows) = (ids.as_slice()?, rows.as_slice()?);
        self.0.call(py, |table| table.assign(ids, rows))
    }

    fn delete(&self, py: Python<'_>, ids: Ids<'_>) -> PyResult<()> {
        let ids = ids.as_slice()?;
        self.0.call(py, |table| table.delete(ids))
    }

    fn assignment(&self, py: Python<'_>, ids: Ids<'_>, rows: Values<'_>) -> PyResult<Edits> {
        let (ids, rows) = (ids.as_slice()?, rows.as_slice()?);
        self.0.call(py, |table| table.assignment(ids, rows)).map(|it| Edits::new([it]))
    }

    fn replacement(&self, py: Python<'_>, ids: Ids<'_>, rows: Values<'_>) -> PyResult<Edits> {
        let (ids, rows) = (ids.as_slice()?, rows.as_slice()?);
        self.0.call(py, |table| table.replacement(ids, rows)).map(Edits::new)
    }
}

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Dense(pub(crate) Unforked<client::Dense>);

impl Dense {
    pub(crate) fn new(dense: client::Dense) -> Self {
        Self(Unforked::new(dense))
    }
}

#[pymethods]
impl Dense {
    fn pull(&self, py: Python<'_>, mut out: Output<'_>) -> PyResult<()> {
        let out = out.as_slice_mut()?;
        self.0.call(py, |dense| dense.pull_into(out))
    }

    fn prefetch(&self, py: Python<'_>) -> PyResult<Prefetch> {
        self.0.call(py, client::Dense::prefetch).map(Prefetch::new)
    }

    fn push(&self, py: Python<'_>, gradient: Values<'_>) -> PyResult<()> {
        let gradient = gradient.as_slice()?;
        self.0.call(py, |dense| dense.push(gradient))
    }

    fn offer(&self, py: Python<'_>, gradient: Values<'_>) -> PyResult<()> {
        let (dense, gradient) = (self.0.get()?, gradient.as_slice()?);
        py.detach(|| dense.offer(gradient));
        Ok(())
    }

    fn assign(&self, py: Python<'_>, values: Values<'_>) -> PyResult<()> {
        let values = values.as_slice()?;
        self.0.call(py, |dense| dense.assign(values))
    }

    fn assignment(&self, py: Python<'_>, values: Values<'_>) -> PyResult<Edits> {
        let values = values.as_slice()?;
        self.0.call(py, |dense| dense.assignment(values)).map(|it| Edits::new([it]))
    }
}

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Prefetch(Unforked<Mutex<client::Prefetch>>);

impl Prefetch {
    fn new(prefetch: client::Prefetch) -> Self {
        Self(Unforked::new(prefetch.into()))
    }
}

#[pymethods]
impl Prefetch {
    fn wait(&self, py: Python<'_>, mut out: Output<'_>) -> PyResult<()> {
        let out = out.as_slice_mut()?;
        self.0.call_alone(py, |prefetch| prefetch.wait_into(out))
    }
}
