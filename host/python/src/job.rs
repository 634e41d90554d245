//! A connection to a job.

use std::collections::VecDeque;
use std::mem;

use numpy::PyReadonlyArray1;
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyList;
use sateen_client::{self as client, Error, Gradient};

use crate::calls::{Unforked, wait};
use crate::coordination::{Announcement, Candidacy, Watch};
use crate::events::Events;
use crate::locks::Lock;
use crate::options::TableChoices;
use crate::outbox;
use crate::parameters::{Dense, Table};
use crate::pieces::Pieces;
use crate::store::Store;

/// With the gradients that an interrupted step has left.
#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Job(Unforked<client::Job>, Mutex<VecDeque<Gradient>>);

#[pymethods]
impl Job {
    /// As this container, or as a reader of the job `name`.
    #[new]
    fn connect(py: Python<'_>, name: Option<&str>) -> PyResult<Self> {
        let job = wait(py, || name.map_or_else(client::Job::connect, client::Job::connect_to))?;
        Ok(Self(Unforked::new(job), Mutex::default()))
    }

    fn instance(&self) -> PyResult<u32> {
        Ok(self.0.get()?.instance())
    }

    fn instances(&self) -> PyResult<u32> {
        Ok(self.0.get()?.instances())
    }

    fn is_trainer(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_trainer())
    }

    fn is_leaving(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_leaving())
    }

    fn current_step(&self, py: Python<'_>) -> PyResult<u64> {
        self.0.call(py, client::Job::current_step)
    }

    fn first_step(&self, py: Python<'_>) -> PyResult<u64> {
        self.0.call(py, client::Job::first_step)
    }

    fn keep_instances(&self, py: Python<'_>, why: &str) -> PyResult<u32> {
        self.0.call(py, |job| job.keep_instances(why))
    }

    fn table(
        &self,
        py: Python<'_>,
        name: &str,
        dim: usize,
        optimizer: &str,
        choices: TableChoices,
    ) -> PyResult<Table> {
        let (init, options) = choices.check(name)?;
        self.0.call(py, |job| job.table_with(name, dim, optimizer, init, options)).map(Table::new)
    }

    fn dense(
        &self,
        py: Python<'_>,
        name: &str,
        shape: Vec<usize>,
        initial: PyReadonlyArray1<'_, f32>,
        optimizer: &str,
    ) -> PyResult<Dense> {
        let initial = initial.as_slice()?;
        self.0.call(py, |job| job.dense(name, &shape, initial, optimizer)).map(Dense::new)
    }

    /// Pushes the gradients of both lists, and ends the step.
    fn step(&self, rows: &Bound<'_, PyList>, dense: &Bound<'_, PyList>) -> PyResult<()> {
        let taken = outbox::take(rows, dense)?;
        self.0.call(rows.py(), |job| {
            let mut unsent = mem::take(&mut *self.1.lock());
            unsent.extend(taken);
            let pushed = job.push_all(&mut unsent);
            if pushed == Err(Error::Interrupted) {
                self.1.lock().append(&mut unsent);
            }
            pushed.and_then(|()| job.step())
        })
    }

    fn pieces(
        &self,
        py: Python<'_>,
        name: &str,
        size: u64,
        piece: u64,
        epochs: u64,
    ) -> PyResult<Pieces> {
        self.0.call(py, |job| job.pieces(name, size, piece, epochs)).map(Pieces::new)
    }

    fn wait_for_step(&self, py: Python<'_>, step: u64) -> PyResult<u64> {
        self.0.call(py, |job| job.wait_for_step(step))
    }

    fn finish(&self, py: Python<'_>) -> PyResult<()> {
        self.0.call(py, client::Job::finish)
    }

    fn report(&self, py: Python<'_>, metrics: Vec<(String, f64)>) -> PyResult<()> {
        let metrics: Vec<_> = metrics.iter().map(|(name, value)| (name.as_str(), *value)).collect();
        self.0.call(py, |job| job.report(&metrics))
    }

    fn ready(&self, py: Python<'_>) -> PyResult<()> {
        self.0.call(py, client::Job::ready)
    }

    fn give_up(&self, py: Python<'_>, reason: &str) -> PyResult<()> {
        self.0.call(py, |job| job.give_up(reason))
    }

    fn stop_job(&self, py: Python<'_>) -> PyResult<()> {
        self.0.call(py, client::Job::stop_job)
    }

    fn secret(&self, py: Python<'_>, name: &str) -> PyResult<Option<Vec<u8>>> {
        self.0.call(py, |job| Ok(job.secret(name)))
    }

    fn events(&self, py: Python<'_>) -> PyResult<Events> {
        self.0.call(py, client::Job::events).map(Events::new)
    }

    fn store(&self) -> PyResult<Store> {
        Ok(Store::new(self.0.get()?.store()))
    }

    fn announce(&self, py: Python<'_>, service: &str, address: &str) -> PyResult<Announcement> {
        self.0.call(py, |job| job.announce(service, address)).map(Announcement::new)
    }

    fn discover(&self, py: Python<'_>, service: &str) -> PyResult<Watch> {
        let watch = self.0.call(py, |job| job.discover(service))?;
        Ok(Watch::new(watch, |endpoints| {
            let plain = |it: &client::Endpoint| (it.group.clone(), it.instance, it.address.clone());
            Vec::from_iter(endpoints.iter().map(plain))
        }))
    }

    fn campaign(&self, py: Python<'_>, election: &str) -> PyResult<Candidacy> {
        self.0.call(py, |job| job.campaign(election)).map(Candidacy::new)
    }

    fn leader(&self, py: Python<'_>, election: &str) -> PyResult<Watch> {
        let watch = self.0.call(py, |job| job.leader(election))?;
        Ok(Watch::new(watch, |it| it.as_ref().map(|it| (it.group.clone(), it.instance, it.fence))))
    }

    fn lock(&self, py: Python<'_>, name: &str, seconds: Option<f64>) -> PyResult<Option<Lock>> {
        self.0.call(py, |job| Lock::take(job, name, seconds))
    }

    fn close(&self, py: Python<'_>) -> PyResult<()> {
        self.0.call(py, client::Job::close)
    }
}
