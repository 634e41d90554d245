//! The distinct rows of a batch in many tables, and the bags that are made of them.

use numpy::{IntoPyArray, PyArray1, PyReadonlyArray1};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3::pybacked::PyBackedStr;
use sateen_client::{self as client, Ahead, Error, Lookup};

use crate::calls::{Unforked, wait};
use crate::parameters::{Ids, Output, Table, Values};
use crate::pooling::{self, Bags, Mode};

type Array<'py, T> = Bound<'py, PyArray1<T>>;
/// A table's distinct ids, the place of each id among them, and their rows.
type Distinct<'py> = (Array<'py, u64>, Array<'py, u32>, Array<'py, f32>);

#[pyclass(frozen, module = "sateen._native")]
pub(crate) struct Lookups(Unforked<Mutex<Ahead>>);

fn slices<'a>(ids: &'a [Ids<'_>]) -> PyResult<Vec<&'a [u64]>> {
    ids.iter().map(|ids| Ok(ids.as_slice()?)).collect()
}

#[pymethods]
impl Lookups {
    /// Starts to pull. If it `is_ahead`, all the work is left to another thread.
    #[new]
    fn new(
        py: Python<'_>,
        tables: Vec<Bound<'_, Table>>,
        ids: Vec<Ids<'_>>,
        is_ahead: bool,
    ) -> PyResult<Self> {
        let tables = tables.iter().map(|it| it.get().0.get()).collect::<PyResult<Vec<_>>>()?;
        let batch = tables.into_iter().zip(slices(&ids)?);
        let start = |(table, ids): (&client::Table, &[u64])| {
            let mut lookup = table.look_up(ids)?;
            lookup.start().map(|()| lookup)
        };
        let made = wait(py, || match is_ahead {
            true => Ahead::new(batch.map(|(table, ids)| (table.clone(), ids.to_vec())).collect()),
            false => batch.map(start).collect::<Result<Vec<_>, _>>().map(Ahead::from),
        });
        Ok(Self(Unforked::new(made?.into())))
    }

    /// Whether they are for just these ids.
    fn has(&self, py: Python<'_>, ids: Vec<Ids<'_>>) -> PyResult<bool> {
        let ids = slices(&ids)?;
        self.0.call_alone(py, |it| Ok(it.lookups()?.iter().map(Lookup::ids).eq(ids)))
    }

    /// Starts to bring the rows up to date.
    fn start(&self, py: Python<'_>) -> PyResult<()> {
        self.0.call_alone(py, |it| it.lookups()?.iter_mut().try_for_each(Lookup::start))
    }

    fn wait<'py>(&self, py: Python<'py>) -> PyResult<Vec<Distinct<'py>>> {
        let all = self.0.call_alone(py, |it| {
            let own =
                |it: &mut Lookup| Ok((it.distinct().to_vec(), it.places().to_vec(), it.wait()?));
            it.lookups()?.iter_mut().map(own).collect::<Result<Vec<_>, Error>>()
        })?;
        let arrays = |(ids, places, rows): (Vec<_>, Vec<_>, Vec<_>)| {
            (ids.into_pyarray(py), places.into_pyarray(py), rows.into_pyarray(py))
        };
        Ok(all.into_iter().map(arrays).collect())
    }
}

/// The fields of `sateen.torch._lookups._plan.Bags`.
#[derive(FromPyObject)]
pub(crate) struct Feature<'py>(
    usize,
    PyReadonlyArray1<'py, u32>,
    usize,
    Option<PyReadonlyArray1<'py, i64>>,
    Option<Values<'py>>,
    PyBackedStr,
    Option<u32>,
    usize,
);

/// For each feature: its table, where its first bag's values begin, and its bags.
fn bags_of<'a>(
    features: &'a [Feature<'_>],
    layout: Vec<(usize, usize)>,
) -> PyResult<Vec<(usize, usize, Bags<'a>)>> {
    let read = |(feature, (start, stride)): (&'a Feature<'_>, _)| {
        let Feature(table, places, count, bounds, weights, mode, padding, width) = feature;
        let bags = Bags {
            places: places.as_slice()?,
            count: *count,
            bounds: bounds.as_ref().map(|it| it.as_slice()).transpose()?,
            weights: weights.as_ref().map(|it| it.as_slice()).transpose()?,
            mode: match &**mode {
                "mean" => Mode::Mean,
                "max" => Mode::Max,
                _ => Mode::Sum,
            },
            padding: *padding,
            width: *width,
            stride,
        };
        Ok((*table, if *count == 0 { 0 } else { start }, bags))
    };
    features.iter().zip(layout).map(read).collect()
}

fn rows_of<'a>(rows: &'a [Option<Values<'_>>]) -> PyResult<Vec<&'a [f32]>> {
    rows.iter().map(|it| it.as_ref().map_or(Ok(&[][..]), |it| Ok(it.as_slice()?))).collect()
}

/// `layout` has each feature's first place in `out`, and the distance between its bags.
#[pyfunction]
pub(crate) fn pool(
    py: Python<'_>,
    rows: Vec<Option<Values<'_>>>,
    features: Vec<Feature<'_>>,
    layout: Vec<(usize, usize)>,
    mut out: Output<'_>,
) -> PyResult<()> {
    let (rows, features, out) = (rows_of(&rows)?, bags_of(&features, layout)?, out.as_slice_mut()?);
    py.detach(|| {
        for (table, start, bags) in &features {
            pooling::pool(bags, rows[*table], &mut out[*start..]);
        }
    });
    Ok(())
}

type Gradients<'py> = Vec<Option<Array<'py, f32>>>;

/// The gradients of the tables that have a number of `values`, and those of the weights of each
/// feature that `is_weighed`.
#[pyfunction]
pub(crate) fn unpool<'py>(
    rows: Vec<Option<Values<'py>>>,
    features: Vec<Feature<'py>>,
    layout: Vec<(usize, usize)>,
    gradient: Values<'py>,
    values: Vec<Option<usize>>,
    is_weighed: Vec<bool>,
) -> PyResult<(Gradients<'py>, Gradients<'py>)> {
    let (py, gradient) = (gradient.py(), gradient.as_slice()?);
    let (rows, features) = (rows_of(&rows)?, bags_of(&features, layout)?);
    let (sums, weights) = py.detach(|| {
        let (mut sums, mut weights) = (vec![None; values.len()], Vec::new());
        for ((table, start, bags), is_weighed) in features.iter().zip(is_weighed) {
            let (rows, gradient) = (rows[*table], &gradient[*start..]);
            if let Some(values) = values[*table] {
                // Adding to -0.0 changes no bit, as in a push.
                let sums = sums[*table].get_or_insert_with(|| vec![-0.0; values]);
                pooling::add_gradients(bags, rows, gradient, sums);
            }
            weights.push(is_weighed.then(|| pooling::weight_gradients(bags, rows, gradient)));
        }
        (sums, weights)
    });
    let arrays = |all: Vec<Option<Vec<f32>>>| {
        all.into_iter().map(|it| it.map(|values| values.into_pyarray(py))).collect()
    };
    Ok((arrays(sums), arrays(weights)))
}
