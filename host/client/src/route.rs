//! Cuts the keys and values of a pull or a push into parts.

use std::sync::Arc;

use sateen_model::{
    Distinct, MAX_PART_VALUES, Parameter, Part, ShardId, Sharding, add_row, all_finite, prefetch,
    with_width,
};

use crate::{Error, Result};

/// How many ids ahead a row is prefetched into the CPU cache.
const LOOKAHEAD: usize = 32;

/// Groups keys into parts by shard, and starts another part whenever one is full.
struct Packer {
    parts: Vec<Part>,
    /// For each shard, the index of its latest part.
    open: Vec<Option<u32>>,
    most_keys: usize,
    expected_keys: usize,
}

impl Packer {
    fn new(parameter: &Parameter, sharding: Sharding, keys: usize) -> Self {
        let most_keys = MAX_PART_VALUES / parameter.most_values_of_a_key();
        let expected_keys = (keys / sharding.count() * 3 / 2 + 1).min(most_keys);
        Self { parts: Vec::new(), open: vec![None; sharding.count()], most_keys, expected_keys }
    }

    #[inline(always)]
    fn add(&mut self, shard: ShardId, key: u64) -> Place {
        let open = &mut self.open[shard.0 as usize];
        let part = match *open {
            Some(part) if self.parts[part as usize].keys.len() < self.most_keys => part,
            full => {
                let index = full.map_or(0, |part| self.parts[part as usize].index + 1);
                self.parts.push(Part {
                    shard,
                    index,
                    keys: Vec::with_capacity(self.expected_keys),
                    values: vec![],
                });
                *open.insert(self.parts.len() as u32 - 1)
            }
        };
        let keys = &mut self.parts[part as usize].keys;
        keys.push(key);
        Place { part, row: keys.len() as u32 - 1 }
    }
}

#[derive(Clone, Copy)]
struct Place {
    part: u32,
    row: u32,
}

/// Where each id of a batch goes, with duplicates removed.
pub(crate) struct Route {
    pub(crate) ids: Vec<u64>,
    /// The distinct ids, grouped by shard: keys without values.
    pub(crate) parts: Arc<[Part]>,
    /// For each id, its index among the distinct ids, and for each of those its place in the parts.
    numbers: Vec<u32>,
    places: Vec<Place>,
}

impl Route {
    pub(crate) fn new(
        table: &Parameter,
        sharding: Sharding,
        ids: &[u64],
        distinct: &mut Distinct,
    ) -> Self {
        let mut numbers = Vec::with_capacity(ids.len());
        distinct.reset(ids.len());
        distinct.extend(ids, |number| numbers.push(number));
        let mut packer = Packer::new(table, sharding, distinct.keys().len());
        let places =
            distinct.keys().iter().map(|&id| packer.add(sharding.of_row(id), id)).collect();
        Self { ids: ids.to_vec(), parts: packer.parts.into(), numbers, places }
    }

    /// Each id's place in the parts, in the order of the batch.
    fn places(&self) -> impl Iterator<Item = Place> {
        self.numbers.iter().map(|&number| self.places[number as usize])
    }

    /// Copies each id's row from the parts' values.
    pub(crate) fn spread(&self, values: &[&[f32]], dim: usize, rows: &mut [f32]) {
        with_width(
            dim,
            #[inline(always)]
            |dim| {
                let of = |Place { part, row }| &values[part as usize][row as usize * dim..][..dim];
                let mut ahead = self.places().skip(LOOKAHEAD);
                for (place, row) in self.places().zip(rows.chunks_exact_mut(dim)) {
                    // The rows were written on another core, so they are not in this one's cache.
                    ahead.next().into_iter().for_each(|place| prefetch(&of(place)[dim - 1]));
                    row.copy_from_slice(of(place));
                }
            },
        );
    }

    /// The parts of an assignment, with the rows copied bit for bit. The ids must be distinct.
    pub(crate) fn place(&self, rows: &[f32], dim: usize) -> Vec<Part> {
        let empty = |part: &Part| Part {
            values: Vec::with_capacity(part.keys.len() * dim),
            ..part.clone()
        };
        let mut parts = Vec::from_iter(self.parts.iter().map(empty));
        for (place, row) in self.places().zip(rows.chunks_exact(dim)) {
            parts[place.part as usize].values.extend_from_slice(row);
        }
        parts
    }

    /// The parts of a push, with the gradients of equal ids summed in order.
    pub(crate) fn sum(&self, gradients: &[f32], dim: usize) -> Vec<Part> {
        // Adding to -0.0 changes no bit, so a first gradient needs no branch of its own.
        let with_sums =
            |part: &Part| Part { values: vec![-0.0; part.keys.len() * dim], ..part.clone() };
        let mut parts: Vec<Part> = self.parts.iter().map(with_sums).collect();
        with_width(
            dim,
            #[inline(always)]
            |dim| {
                for (place, gradient) in self.places().zip(gradients.chunks_exact(dim)) {
                    let sums =
                        &mut parts[place.part as usize].values[place.row as usize * dim..][..dim];
                    add_row(sums, gradient);
                }
            },
        );
        parts
    }
}

/// The parts of a dense tensor, keys only.
pub(crate) fn slices(tensor: &Parameter, sharding: Sharding) -> Arc<[Part]> {
    let mut packer = Packer::new(tensor, sharding, tensor.slices() as usize);
    for key in 0..tensor.slices() {
        packer.add(sharding.of_key(tensor, key), key);
    }
    packer.parts.into()
}

/// Gives the `parts` of a dense tensor their values, which are checked if the tensor is trained.
pub(crate) fn cut_slices(
    tensor: &Parameter,
    parts: &[Part],
    values: &[f32],
    what: &str,
) -> Result<Vec<Part>> {
    let fill = |part: &Part| {
        let mut part =
            Part { values: Vec::with_capacity(tensor.values_of(&part.keys)), ..part.clone() };
        let mut is_finite = true;
        // Slice by slice, so that the check finds its values in the cache.
        for slice in part.keys.iter().map(|&key| &values[tensor.slice(key)]) {
            part.values.extend_from_slice(slice);
            is_finite &= !tensor.is_trained() || all_finite(slice);
        }
        if is_finite { Ok(part) } else { check_finite(tensor, &part, what).map(|()| part) }
    };
    parts.iter().map(fill).collect()
}

/// Refuses NaN and infinity. `what` names the values in the error message.
pub(crate) fn check_finite(parameter: &Parameter, part: &Part, what: &str) -> Result<()> {
    if all_finite(&part.values) {
        return Ok(());
    }
    let first = part.values.iter().position(|value| !value.is_finite()).unwrap_or(0);
    let place = if parameter.is_table() {
        format!(" for id {}", part.keys[first / parameter.width()])
    } else {
        String::new()
    };
    Err(Error::Invalid(format!("{parameter}: {} in the {what}{place}", part.values[first])))
}
