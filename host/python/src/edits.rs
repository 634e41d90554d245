//! Edits that Python collects before it sends them, and a trainer's own state.

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use parking_lot::Mutex;
use pyo3::prelude::*;
use sateen_client as client;
use xxhash_rust::xxh3::xxh3_64;

use crate::calls::Unforked;

type Bytes<'py> = PyReadonlyArray1<'py, u8>;

/// Unsent edits. They can be taken only once, so that a repeated call sends none twice.
#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Edits(Mutex<Vec<client::Edit>>);

impl Edits {
    pub(crate) fn new(edits: impl IntoIterator<Item = client::Edit>) -> Self {
        Self(Mutex::new(edits.into_iter().collect()))
    }

    pub(crate) fn take(all: &[Bound<'_, Self>]) -> Vec<client::Edit> {
        all.iter().flat_map(|edits| std::mem::take(&mut *edits.get().0.lock())).collect()
    }
}

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct TrainerState(Unforked<Mutex<client::TrainerState>>);

impl TrainerState {
    pub(crate) fn new(state: client::TrainerState) -> Self {
        Self(Unforked::new(state.into()))
    }
}

#[pymethods]
impl TrainerState {
    fn read<'py>(&self, py: Python<'py>) -> PyResult<Option<(u64, Bound<'py, PyArray1<u8>>)>> {
        let kept = self.0.call_alone(py, client::TrainerState::read)?;
        Ok(kept.map(|(ended, bytes)| (ended, bytes.into_pyarray(py))))
    }

    fn assignment(&self, py: Python<'_>, ended: u64, bytes: Bytes<'_>) -> PyResult<Edits> {
        let bytes = bytes.as_slice()?;
        self.0.call_alone(py, |state| state.assignment(ended, bytes)).map(|it| Edits::new([it]))
    }
}

/// Hashes a tensor's bytes, to detect a change without keeping a copy to compare with.
#[pyfunction]
pub(crate) fn checksum(bytes: Bytes<'_>) -> PyResult<u64> {
    Ok(xxh3_64(bytes.as_slice()?))
}
