//! Where a job is, and the place in it that a process attaches to.

use std::path::PathBuf;

use pyo3::prelude::*;
use sateen_client as client;

use crate::calls::exception;

#[derive(Clone)]
#[pyclass(frozen, from_py_object, module = "sateen._native")]
pub(crate) struct Address(pub(crate) client::Address);

#[pymethods]
impl Address {
    /// The job of the `ticket`, or else that of this name.
    #[new]
    fn new(name: String, ticket: Option<PathBuf>) -> Self {
        Self(ticket.map_or(client::Address::Name(name), client::Address::Ticket))
    }

    fn name(&self) -> PyResult<String> {
        self.0.name().map_err(exception)
    }
}

#[derive(Clone)]
#[pyclass(frozen, from_py_object, module = "sateen._native")]
pub(crate) struct Place(pub(crate) client::Place);

#[pymethods]
impl Place {
    /// Without an `instance`, the process's rank is taken.
    #[new]
    fn new(group: &str, instance: Option<u32>, is_watched: bool) -> PyResult<Self> {
        let place = match instance {
            Some(instance) => client::Place::new(group, instance),
            None => client::Place::of_rank(group).map_err(exception)?,
        };
        Ok(Self(if is_watched { place.watched() } else { place }))
    }

    fn instance(&self) -> u32 {
        self.0.instance()
    }
}
