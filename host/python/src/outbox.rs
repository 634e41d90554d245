//! Takes a step's gradients out of Python's lists.
//!
//! Python can raise `KeyboardInterrupt`, or switch threads, between any two of its instructions.
//! Here, no gradient can be both taken and left in its list.

use std::borrow::Cow;
use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::PyList;
use sateen_client::{self as client, Error, Gradient, Offered};

use crate::calls::wait;
use crate::parameters::{Dense, Ids, Table, Values};

/// One table's batches, which make one push.
struct Batches<'a> {
    table: &'a client::Table,
    ids: Vec<&'a [u64]>,
    gradients: Vec<&'a [f32]>,
}

/// What one parameter gets in this step.
enum Due<'a> {
    Rows(Batches<'a>),
    Dense(&'a client::Dense, &'a [f32]),
}

impl Due<'_> {
    fn offered(&self) -> Option<Offered<'_>> {
        match self {
            Self::Rows(Batches { table, ids, gradients }) if ids.len() == 1 => {
                table.offered(ids[0], gradients[0])
            }
            Self::Rows(_) => None,
            Self::Dense(tensor, values) => tensor.offered(values),
        }
    }

    fn gradient(&self) -> Result<Gradient, Error> {
        let gradient = match self {
            Self::Rows(Batches { table, ids, gradients }) => table
                .check_count(ids.iter().map(|ids| ids.len()).sum())
                .and_then(|()| table.gradient(&joined(ids), &joined(gradients))),
            Self::Dense(tensor, values) => tensor.gradient(values),
        };
        gradient
            .map_err(|why| Error::Invalid(format!("{why}, so this step's gradients are discarded")))
    }
}

fn joined<'a, T: Clone>(slices: &[&'a [T]]) -> Cow<'a, [T]> {
    if let [only] = slices { Cow::Borrowed(only) } else { Cow::Owned(slices.concat()) }
}

fn drain<'py>(list: &Bound<'py, PyList>) -> PyResult<Vec<Bound<'py, PyAny>>> {
    let items = Vec::from_iter(list.iter());
    list.del_slice(0, items.len()).map(|()| items)
}

/// Takes and validates the gradients. It empties all lists, even if a gradient is invalid.
pub(crate) fn take(
    rows: &[Bound<'_, PyList>],
    dense: &Bound<'_, PyList>,
) -> PyResult<Vec<Gradient>> {
    let py = dense.py();
    let (rows, dense) = (rows.iter().map(drain).collect::<PyResult<Vec<_>>>(), drain(dense));
    let rows: Vec<(String, Bound<'_, Table>, Ids<'_>, Values<'_>)> =
        rows?.iter().flatten().map(|item| item.extract()).collect::<PyResult<_>>()?;
    let dense: Vec<(Bound<'_, Dense>, Values<'_>)> =
        dense?.iter().map(|item| item.extract()).collect::<PyResult<_>>()?;

    let mut tables = BTreeMap::new();
    for (name, table, ids, gradients) in &rows {
        let new = Batches { table: table.get().0.get()?, ids: Vec::new(), gradients: Vec::new() };
        let batches = tables.entry(name).or_insert(new);
        batches.ids.push(ids.as_slice()?);
        batches.gradients.push(gradients.as_slice()?);
    }
    let tensors =
        dense.iter().map(|(tensor, values)| Ok((tensor.get().0.get()?, values.as_slice()?)));
    let tensors: Vec<_> = tensors.collect::<PyResult<_>>()?;
    let tensors = tensors.into_iter().map(|(tensor, values)| Due::Dense(tensor, values));
    let all = Vec::from_iter(tables.into_values().map(Due::Rows).chain(tensors));
    wait(py, || {
        let (mut unsent, mut offered) = (Vec::new(), Vec::new());
        for due in &all {
            match due.offered() {
                Some(offer) => offered.push((offer, due)),
                None => unsent.push(due.gradient()?),
            }
        }
        // Only now is it known that every gradient is valid.
        for (offer, due) in offered {
            if !offer.confirm() {
                unsent.push(due.gradient()?);
            }
        }
        Ok(unsent)
    })
}
