//! A connection to a job.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::mem;
use std::path::PathBuf;
use std::time::Duration;

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::types::PyList;
use sateen_client::{
    self as client, Edit, Element, Error, Gradient, LocalGroup, Overrides, Slots, Tuning,
};

use crate::calls::{Unforked, invalid, json, wait};
use crate::coordination::{Announcement, Candidacy, Watch};
use crate::edits::{Edits, TrainerState};
use crate::events::Events;
use crate::locks::Lock;
use crate::options::TableChoices;
use crate::outbox;
use crate::parameters::{Dense, Ids, Table, Values};
use crate::pieces::Pieces;
use crate::places::{Address, Place};
use crate::store::Store;

/// The update count, a table's ids, and the slots by name.
type PlainSlots<'py> =
    (u64, Bound<'py, PyArray1<u64>>, BTreeMap<String, Bound<'py, PyArray1<f32>>>);

/// A tensor's element type if it is a buffer, and its shape.
type PlainTensor = (Option<String>, Vec<u64>);
/// The plugin, its settings as JSON, those that are defaults, and the names of its slots.
type PlainOptimizer = (String, String, BTreeSet<String>, Vec<String>);
/// The fields of a [`LocalGroup`], in their order.
type PlainGroup = (String, Overrides, Overrides, Overrides);

/// A connection, and the edits and gradients that an interrupted step has left unsent.
#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Job(Unforked<client::Job>, Mutex<(VecDeque<Edit>, VecDeque<Gradient>)>);

#[pymethods]
impl Job {
    /// Connects as this container, or else to the job at `address`: in a `place`, or as a reader.
    #[new]
    fn connect(py: Python<'_>, address: Option<Address>, place: Option<Place>) -> PyResult<Self> {
        let job = wait(py, || match (address, place) {
            (None, _) => client::Job::connect(),
            (Some(Address(job)), None) => client::Job::read(&job),
            (Some(Address(job)), Some(Place(place))) => client::Job::attach(&job, place),
        })?;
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

    fn is_sync(&self) -> PyResult<bool> {
        Ok(self.0.get()?.is_sync())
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

    fn buffer(
        &self,
        py: Python<'_>,
        name: &str,
        shape: Vec<usize>,
        element: &str,
        initial: Values<'_>,
    ) -> PyResult<Dense> {
        let known = Element::ALL.into_iter().find(|it| it.name() == element);
        let element = known.ok_or_else(|| invalid(format!("a buffer cannot hold {element}")))?;
        let initial = initial.as_slice()?;
        self.0.call(py, |job| job.buffer(name, &shape, element, initial)).map(Dense::new)
    }

    fn tables(&self, py: Python<'_>) -> PyResult<Vec<(String, usize, Table)>> {
        let tables = self.0.call(py, client::Job::tables)?.into_iter();
        Ok(tables.map(|it| (it.name().to_owned(), it.dim(), Table::new(it))).collect())
    }

    fn tensors(&self, py: Python<'_>) -> PyResult<BTreeMap<String, PlainTensor>> {
        let tensors = self.0.call(py, client::Job::tensors)?.into_iter();
        Ok(tensors.map(|(name, it)| (name, (it.buffer.map(Element::name), it.shape))).collect())
    }

    fn drop(&self, py: Python<'_>, name: &str) -> PyResult<()> {
        self.0.call(py, |job| job.drop(name))
    }

    fn save(&self, py: Python<'_>, folder: Option<PathBuf>) -> PyResult<PathBuf> {
        self.0.call(py, |job| job.save(folder.as_deref()))
    }

    fn began_swapped(&self, optimizer: &str) -> PyResult<bool> {
        Ok(self.0.get()?.began_swapped(optimizer))
    }

    fn run_id(&self) -> PyResult<u64> {
        Ok(self.0.get()?.run_id())
    }

    fn revision(&self, py: Python<'_>) -> PyResult<u64> {
        self.0.call(py, client::Job::revision)
    }

    fn swaps(&self) -> PyResult<u64> {
        Ok(self.0.get()?.swaps())
    }

    fn optimizer(&self, py: Python<'_>, name: &str) -> PyResult<PlainOptimizer> {
        let info = self.0.call(py, |job| job.optimizer(name))?;
        Ok((info.plugin, json(serde_json::to_string(&info.settings))?, info.defaulted, info.slots))
    }

    /// Returns the values that the plugin then has, as JSON, or `null` if nothing is changed.
    fn tune(
        &self,
        py: Python<'_>,
        optimizer: &str,
        names: Vec<String>,
        values: Overrides,
        local: Option<PlainGroup>,
    ) -> PyResult<String> {
        let local = local.map(|(plugin, now, first, defaults)| {
            Box::new(LocalGroup { plugin, now, first, defaults })
        });
        let tuning = Tuning { values, local };
        let names = Vec::from_iter(names.iter().map(String::as_str));
        let settings = self.0.call(py, |job| job.tune_for_any_plugin(optimizer, &names, tuning))?;
        json(serde_json::to_string(&settings))
    }

    fn slots<'py>(&self, py: Python<'py>, name: &str) -> PyResult<PlainSlots<'py>> {
        let Slots { updates, ids, values } = self.0.call(py, |job| job.slots(name))?;
        let values = values.into_iter().map(|(name, values)| (name, values.into_pyarray(py)));
        Ok((updates, ids.into_pyarray(py), values.collect()))
    }

    fn slot_replacement(
        &self,
        py: Python<'_>,
        name: &str,
        updates: u64,
        ids: Ids<'_>,
        values: BTreeMap<String, Values<'_>>,
    ) -> PyResult<Edits> {
        let values =
            values.into_iter().map(|(name, values)| Ok((name, values.as_slice()?.to_vec())));
        let slots = Slots {
            updates,
            ids: ids.as_slice()?.to_vec(),
            values: values.collect::<PyResult<_>>()?,
        };
        self.0.call(py, |job| job.slot_replacement(name, &slots)).map(Edits::new)
    }

    fn trainer_state(&self, py: Python<'_>, instance: u32) -> PyResult<TrainerState> {
        self.0.call(py, |job| job.trainer_state(instance)).map(TrainerState::new)
    }

    fn amend(&self, py: Python<'_>, edits: Vec<Bound<'_, Edits>>) -> PyResult<()> {
        let edits = Edits::take(&edits);
        self.0.call(py, |job| job.amend(edits))
    }

    /// Sends the edits, pushes the gradients of all lists, and ends the step.
    fn step(
        &self,
        rows: Vec<Bound<'_, PyList>>,
        dense: &Bound<'_, PyList>,
        edits: Vec<Bound<'_, Edits>>,
    ) -> PyResult<()> {
        let (taken, edits) = (outbox::take(&rows, dense)?, Edits::take(&edits));
        self.0.call(dense.py(), |job| {
            let (mut first, mut unsent) = mem::take(&mut *self.1.lock());
            first.extend(edits);
            unsent.extend(taken);
            let pushed = job.edit_first(&mut first).and_then(|()| job.push_all(&mut unsent));
            if pushed == Err(Error::Interrupted) {
                let left = &mut *self.1.lock();
                left.0.append(&mut first);
                left.1.append(&mut unsent);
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

    fn note_wait_for_others(&self, seconds: f64) -> PyResult<()> {
        let wait = Duration::try_from_secs_f64(seconds).unwrap_or_default();
        self.0.get().map(|job| job.note_wait_for_others(wait))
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

    /// With a `failure`, an attached instance has failed as that says.
    fn close(&self, py: Python<'_>, failure: Option<&str>) -> PyResult<()> {
        self.0.call(py, |job| failure.map_or_else(|| job.close(), |how| job.close_failed(how)))
    }
}
