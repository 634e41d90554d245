//! Pools a table's distinct rows into bags, and sums the bags' gradients for each distinct row.
//! Neither way is there a row for each id.

use std::ops::Range;

use multiversion::multiversion;
use sateen_model::{prefetch, with_width};

/// How many ids or bags ahead memory is asked for.
const AHEAD: usize = 8;
const LINE_VALUES: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Mode {
    Sum,
    Mean,
    Max,
}

/// The bags of one feature.
pub(crate) struct Bags<'a> {
    /// For each id, the number of its row.
    pub(crate) places: &'a [u32],
    pub(crate) count: usize,
    /// Where each bag begins and the last one ends. Without them, all are equally long.
    pub(crate) bounds: Option<&'a [i64]>,
    pub(crate) weights: Option<&'a [f32]>,
    pub(crate) mode: Mode,
    /// The number of the row that bags leave out.
    pub(crate) padding: Option<u32>,
    pub(crate) width: usize,
    /// The distance between two bags' values, among those of all features.
    pub(crate) stride: usize,
}

impl Bags<'_> {
    /// Whether each bag is just one row.
    fn are_rows(&self) -> bool {
        let is_plain = self.bounds.is_none() && self.weights.is_none() && self.padding.is_none();
        is_plain && self.places.len() == self.count
    }

    /// The ids of each bag.
    #[inline(always)]
    fn ranges(&self) -> impl Iterator<Item = Range<usize>> {
        let length = self.places.len() / self.count.max(1);
        (0..self.count).map(move |bag| match self.bounds {
            Some(bounds) => bounds[bag] as usize..bounds[bag + 1] as usize,
            None => bag * length..(bag + 1) * length,
        })
    }

    /// Those of `ids` that are no padding, each with the number of its row.
    #[inline(always)]
    fn members(&self, ids: Range<usize>) -> impl Iterator<Item = (usize, usize)> {
        let members = ids.map(|id| (id, self.places[id]));
        members.filter(|&(_, row)| Some(row) != self.padding).map(|(id, row)| (id, row as usize))
    }

    #[inline(always)]
    fn weight(&self, id: usize) -> f32 {
        self.weights.map_or(1.0, |weights| weights[id])
    }

    #[inline(always)]
    fn prefetch_row(&self, rows: &[f32], id: usize, width: usize) {
        if let Some(&row) = self.places.get(id + AHEAD) {
            rows[row as usize * width..][..width].iter().step_by(LINE_VALUES).for_each(prefetch);
        }
    }

    #[inline(always)]
    fn prefetch_bag(&self, bags: &[f32], bag: usize, width: usize) {
        let start = (bag + 2 * AHEAD) * self.stride;
        let values = bags.get(start..start + width).unwrap_or_default();
        values.iter().step_by(LINE_VALUES).for_each(prefetch);
    }
}

/// Adds `factor` times `values`, in pieces that the compiler turns into vectors.
#[inline(always)]
fn add_scaled(sums: &mut [f32], values: &[f32], factor: f32) {
    let ((sums, last_sums), (values, last_values)) =
        (sums.as_chunks_mut::<16>(), values.as_chunks::<16>());
    for (sums, &values) in sums.iter_mut().zip(values) {
        let old = *sums;
        *sums = std::array::from_fn(|lane| old[lane] + factor * values[lane]);
    }
    last_sums.iter_mut().zip(last_values).for_each(|(sum, value)| *sum += factor * value);
}

/// Writes each bag's values to `out`. An empty bag gives zeros.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub(crate) fn pool(bags: &Bags, rows: &[f32], out: &mut [f32]) {
    with_width(
        bags.width,
        #[inline(always)]
        |width| {
            let (row, are_rows) =
                (|number: usize| &rows[number * width..][..width], bags.are_rows());
            for (bag, ids) in bags.ranges().enumerate() {
                bags.prefetch_bag(out, bag, width);
                let (to, mut size) = (&mut out[bag * bags.stride..][..width], 0);
                if are_rows {
                    bags.prefetch_row(rows, bag + 2 * AHEAD, width);
                    to.copy_from_slice(row(bags.places[bag] as usize));
                    continue;
                }
                to.fill(0.0);
                for (id, number) in bags.members(ids) {
                    bags.prefetch_row(rows, id, width);
                    match bags.mode {
                        Mode::Max if size == 0 => to.copy_from_slice(row(number)),
                        Mode::Max => {
                            to.iter_mut().zip(row(number)).for_each(|(a, b)| *a = a.max(*b))
                        }
                        Mode::Sum | Mode::Mean => add_scaled(to, row(number), bags.weight(id)),
                    }
                    size += 1;
                }
                if bags.mode == Mode::Mean && size > 1 {
                    to.iter_mut().for_each(|sum| *sum /= size as f32);
                }
            }
        },
    );
}

/// Adds the bags' `gradient` to the `sums` of their rows, in the order of the ids. Only the mode
/// [`Mode::Max`] reads `rows`.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub(crate) fn add_gradients(bags: &Bags, rows: &[f32], gradient: &[f32], sums: &mut [f32]) {
    with_width(
        bags.width,
        #[inline(always)]
        |width| {
            let are_rows = bags.are_rows();
            for (bag, ids) in bags.ranges().enumerate() {
                bags.prefetch_bag(gradient, bag, width);
                let given = &gradient[bag * bags.stride..][..width];
                let share = match bags.mode {
                    _ if are_rows => {
                        let number = bags.places[bag] as usize;
                        add_scaled(&mut sums[number * width..][..width], given, 1.0);
                        continue;
                    }
                    Mode::Max => {
                        add_to_largest(bags, ids, rows, given, sums);
                        continue;
                    }
                    Mode::Mean => 1.0 / bags.members(ids.clone()).count() as f32,
                    Mode::Sum => 1.0,
                };
                for (id, number) in bags.members(ids) {
                    bags.prefetch_row(sums, id, width);
                    add_scaled(
                        &mut sums[number * width..][..width],
                        given,
                        share * bags.weight(id),
                    );
                }
            }
        },
    );
}

/// Gives each value's gradient to the first row that has the largest value there.
fn add_to_largest(
    bags: &Bags<'_>,
    ids: Range<usize>,
    rows: &[f32],
    given: &[f32],
    sums: &mut [f32],
) {
    for (column, gradient) in given.iter().enumerate() {
        let places = bags.members(ids.clone()).map(|(_, number)| number * bags.width + column);
        let largest = places.reduce(|best, next| if rows[next] > rows[best] { next } else { best });
        largest.into_iter().for_each(|place| sums[place] += gradient);
    }
}

/// The gradient of each id's weight.
pub(crate) fn weight_gradients(bags: &Bags<'_>, rows: &[f32], gradient: &[f32]) -> Vec<f32> {
    let (width, mut all) = (bags.width, vec![0.0; bags.places.len()]);
    for (bag, ids) in bags.ranges().enumerate() {
        let given = &gradient[bag * bags.stride..][..width];
        for (id, number) in bags.members(ids) {
            all[id] = given.iter().zip(&rows[number * width..]).map(|(a, b)| a * b).sum();
        }
    }
    all
}
