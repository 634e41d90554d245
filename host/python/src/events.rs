//! A container's events.

use std::collections::BTreeMap;

use parking_lot::Mutex;
use pyo3::IntoPyObjectExt;
use pyo3::prelude::*;
use sateen_client::{self as client, Error, Event, Levels};

use crate::calls::{Unforked, limit};

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Events(Unforked<Mutex<client::Events>>);

impl Events {
    pub(crate) fn new(events: client::Events) -> Self {
        Self(Unforked::new(events.into()))
    }
}

#[pymethods]
impl Events {
    fn log_levels(&self, py: Python<'_>) -> PyResult<(String, BTreeMap<String, String>)> {
        self.0.call_alone(py, |events| Ok(names(events.log_levels())))
    }

    /// Waits for an event, and returns a tuple of its kind and its fields.
    fn wait(&self, py: Python<'_>, seconds: Option<f64>) -> PyResult<Option<Py<PyAny>>> {
        let event = self.0.call_alone(py, |events| events.wait_for(limit(seconds)))?;
        let plain = match event {
            Some(Event::Message(message)) => {
                let (name, values) = (message.name().to_owned(), message.values().clone());
                let message = Message(Unforked::new(Some(message).into()));
                ("message", name, values, message).into_py_any(py)
            }
            Some(Event::Instances(instances)) => ("instances", instances).into_py_any(py),
            Some(Event::Secret(name)) => ("secret", name).into_py_any(py),
            Some(Event::LogLevels(levels)) => {
                let (default, loggers) = names(&levels);
                ("levels", default, loggers).into_py_any(py)
            }
            Some(Event::Stop) => ("stop",).into_py_any(py),
            _ => return Ok(None),
        };
        plain.map(Some)
    }
}

fn names(levels: &Levels) -> (String, BTreeMap<String, String>) {
    let loggers = levels.loggers.iter().map(|(logger, level)| (logger.clone(), level.to_string()));
    (levels.default.to_string(), loggers.collect())
}

/// A message to this container. It holds `None` once it is answered.
#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Message(Unforked<Mutex<Option<client::Message>>>);

#[pymethods]
impl Message {
    fn answer(&self, py: Python<'_>, rejection: Option<&str>) -> PyResult<()> {
        self.0.call_alone(py, |message| match (message.take(), rejection) {
            (Some(message), Some(reason)) => message.reject(reason),
            (Some(message), None) => message.acknowledge(),
            (None, _) => Err(Error::Invalid("this message has been answered already".into())),
        })
    }
}
