//! Scans a table's stored rows, and computes the initial values of ids without a row.

use numpy::{IntoPyArray, PyArray1};
use parking_lot::Mutex;
use pyo3::prelude::*;
use sateen_client::{self as client, Initial};

use crate::calls::{Unforked, invalid};
use crate::parameters::{Ids, Output};

type Batch<'py> = (Bound<'py, PyArray1<u64>>, Bound<'py, PyArray1<f32>>);

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Scan(Unforked<Mutex<client::Scan>>);

impl Scan {
    pub(crate) fn new(scan: client::Scan) -> Self {
        Self(Unforked::new(scan.into()))
    }
}

#[pymethods]
impl Scan {
    fn next<'py>(&self, py: Python<'py>) -> PyResult<Option<Batch<'py>>> {
        let rows = self.0.call_alone(py, |scan| scan.next().transpose())?;
        Ok(rows.map(|rows| (rows.ids.into_pyarray(py), rows.values.into_pyarray(py))))
    }
}

/// Fills `out` with the ids' initial rows. `initial` is JSON, from a table or an export.
#[pyfunction]
pub(crate) fn initial_rows(initial: &str, ids: Ids<'_>, mut out: Output<'_>) -> PyResult<()> {
    let wrong = |error| invalid(format!("the description of initial values is wrong: {error}"));
    let initial: Initial = serde_json::from_str(initial).map_err(wrong)?;
    let (ids, out) = (ids.as_slice()?, out.as_slice_mut()?);
    let dim = out.len().checked_div(ids.len()).unwrap_or(0).max(1);
    ids.iter().zip(out.chunks_mut(dim)).for_each(|(&id, row)| initial.fill(id, row));
    Ok(())
}
