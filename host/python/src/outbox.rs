//! Takes a step's gradients out of Python's lists.
//!
//! Python can raise `KeyboardInterrupt`, or switch threads, between any two of its instructions.
//! Here, no gradient can be both taken and left in its list.

use std::borrow::Cow;
use std::collections::BTreeMap;

use pyo3::prelude::*;
use pyo3::types::PyList;
use sateen_client::{self as client, Error, Gradient};

use crate::calls::wait;
use crate::parameters::{Dense, Ids, Table, Values};

/// One table's batches, which make one push.
struct Batches<'a> {
    table: &'a client::Table,
    ids: Vec<&'a [u64]>,
    gradients: Vec<&'a [f32]>,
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
    wait(py, || {
        let rows = tables.values().map(|it| {
            it.table.check_count(it.ids.iter().map(|ids| ids.len()).sum())?;
            it.table.gradient(&joined(&it.ids), &joined(&it.gradients))
        });
        let all = rows.chain(tensors.iter().map(|(tensor, values)| tensor.gradient(values)));
        let discarded =
            |why| Error::Invalid(format!("{why}, so this step's gradients are discarded"));
        all.collect::<Result<_, _>>().map_err(discarded)
    })
}
