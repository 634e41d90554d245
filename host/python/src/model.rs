//! A read-only model in this process.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process;

use numpy::{IntoPyArray, PyArray1};
use parking_lot::Mutex;
use pyo3::prelude::*;
use sateen_client::{self as client, ModelOptions, Precision};
use sateen_model::{Distinct, ParameterId, mix};

use crate::calls::{exception, invalid, json, limit, wait};
use crate::parameters::{Ids, Output};
use crate::places::Address;

/// A lookup of fewer values keeps the GIL, since getting it back can take longer than the lookup.
const DETACHED_VALUES: usize = 4096;

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Model {
    /// `None` once it is closed.
    model: Mutex<Option<client::Model>>,
    /// The process whose thread keeps a follower fresh.
    follower: Option<u32>,
}

impl Model {
    fn is_forked(&self) -> bool {
        self.follower.is_some_and(|it| it != process::id())
    }

    fn get(&self) -> PyResult<client::Model> {
        if self.is_forked() {
            return Err(invalid(
                "a follower cannot be used after a fork; call `sateen.follow` in each worker process",
            ));
        }
        self.model
            .lock()
            .clone()
            .ok_or_else(|| exception(client::Error::Failed("the model is closed".into())))
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        // A forked child's copy of a lock may be held forever.
        if self.is_forked() {
            std::mem::forget(self.model.get_mut().take());
        }
    }
}

#[pymethods]
impl Model {
    /// Follows `job`, or else opens `dir`.
    #[new]
    fn new(
        py: Python<'_>,
        job: Option<Address>,
        dir: PathBuf,
        tables: Option<Vec<String>>,
        dtype: Option<&str>,
    ) -> PyResult<Self> {
        let mut options = ModelOptions::default();
        if let Some(tables) = tables {
            options = options.tables(tables);
        }
        if let Some(dtype) = dtype {
            options =
                options.dtype(dtype.parse().map_err(|why| invalid(format!("`dtype`: {why}")))?);
        }
        let model = wait(py, || {
            job.as_ref().map_or_else(|| options.open(dir), |it| options.follow(&it.0))
        })?;
        Ok(Self { model: Some(model).into(), follower: job.map(|_| process::id()) })
    }

    fn snapshot(&self) -> PyResult<Snapshot> {
        Ok(Snapshot(self.get()?.snapshot()))
    }

    fn snapshot_with(&self, py: Python<'_>, name: &str) -> PyResult<Snapshot> {
        let model = self.get()?;
        wait(py, || model.snapshot_with(name)).map(Snapshot)
    }

    fn age(&self) -> PyResult<f64> {
        Ok(self.get()?.age().as_secs_f64())
    }

    fn problem(&self) -> PyResult<Option<String>> {
        Ok(self.get()?.problem())
    }

    fn checkpoint(&self) -> PyResult<Option<PathBuf>> {
        Ok(self.get()?.checkpoint())
    }

    fn refresh(&self, py: Python<'_>) -> PyResult<bool> {
        let model = self.get()?;
        wait(py, || model.refresh())
    }

    fn wait_for_step(&self, py: Python<'_>, step: u64, seconds: Option<f64>) -> PyResult<u64> {
        let model = self.get()?;
        wait(py, || model.wait_for_step(step, limit(seconds)))
    }

    fn close(&self) {
        if !self.is_forked() {
            self.model.lock().take();
        }
    }
}

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Snapshot(client::Snapshot);

#[pymethods]
impl Snapshot {
    fn step(&self) -> u64 {
        self.0.step()
    }

    fn tables(&self) -> Vec<&str> {
        self.0.tables().collect()
    }

    fn dim(&self, table: &str) -> PyResult<usize> {
        self.0.dim(table).map_err(exception)
    }

    fn rows(&self, table: &str) -> PyResult<u64> {
        self.0.rows(table).map_err(exception)
    }

    fn initial(&self, table: &str) -> PyResult<String> {
        json(serde_json::to_string(&self.0.initial(table).map_err(exception)?))
    }

    /// The rows are rounded as they would be on their way to a trainer with that `transfer`.
    fn pull(
        &self,
        py: Python<'_>,
        table: &str,
        ids: Ids<'_>,
        mut out: Output<'_>,
        transfer: &str,
    ) -> PyResult<()> {
        let (ids, out) = (ids.as_slice()?, out.as_slice_mut()?);
        let transfer = match transfer {
            "float16" => Precision::Float16,
            "bfloat16" => Precision::Bfloat16,
            _ => Precision::Float32,
        };
        let is_short = out.len() < DETACHED_VALUES;
        let mut pull = || self.0.pull_into(table, ids, out).map(|()| transfer.round(out));
        if is_short { pull() } else { py.detach(pull) }.map_err(exception)
    }

    fn contains<'py>(
        &self,
        py: Python<'py>,
        table: &str,
        ids: Ids<'_>,
    ) -> PyResult<Bound<'py, PyArray1<bool>>> {
        let ids = ids.as_slice()?;
        Ok(py.detach(|| self.0.contains(table, ids)).map_err(exception)?.into_pyarray(py))
    }

    fn ids(&self, table: &str) -> PyResult<StoredIds> {
        Ok(StoredIds(Mutex::new(Box::new(self.0.ids(table).map_err(exception)?))))
    }

    fn dense<'py>(&self, py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyArray1<f32>>> {
        Ok(PyArray1::from_slice(py, self.0.dense(name).map_err(exception)?))
    }

    fn describe(&self, name: &str) -> PyResult<(String, Vec<u64>)> {
        let (element, shape) = self.0.describe(name).map_err(exception)?;
        Ok((element.name(), shape))
    }

    fn versions(&self) -> BTreeMap<&str, u64> {
        self.0.tensors().collect()
    }

    /// A number that changes with any dense tensor or buffer.
    fn dense_version(&self) -> u64 {
        let own = self.0.tensors().map(|(name, version)| mix(ParameterId::of(name).0 ^ version));
        own.fold(0, u64::wrapping_add)
    }
}

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct StoredIds(Mutex<Box<dyn Iterator<Item = Vec<u64>> + Send>>);

#[pymethods]
impl StoredIds {
    fn next<'py>(&self, py: Python<'py>) -> Option<Bound<'py, PyArray1<u64>>> {
        py.detach(|| self.0.lock().next()).map(|ids| ids.into_pyarray(py))
    }
}

type Numbered<'py> = (Bound<'py, PyArray1<u64>>, Bound<'py, PyArray1<u32>>);

/// The distinct ids, and the place of each id among them.
#[pyfunction]
pub(crate) fn distinct<'py>(py: Python<'py>, ids: Ids<'_>) -> PyResult<Numbered<'py>> {
    let (ids, mut distinct) = (ids.as_slice()?, Distinct::default());
    let mut places = Vec::with_capacity(ids.len());
    distinct.reset(ids.len());
    distinct.extend(ids, |place| places.push(place));
    Ok((PyArray1::from_slice(py, distinct.keys()), places.into_pyarray(py)))
}
