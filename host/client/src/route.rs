//! Cuts the keys and values of a pull or a push into parts.

use std::cell::RefCell;
use std::sync::Arc;

use sateen_model::{
    Distinct, MAX_PART_VALUES, Parameter, ShardId, Sharding, add_rows, all_finite, copy_rows,
};
use sateen_protocol::{Keys, Parts, Span};

use crate::{Error, Result};

/// A thread keeps its table of distinct ids for batches up to this size.
const KEPT_IDS: usize = 1 << 20;

thread_local! {
    /// One for all tables, so that it stays in the cache.
    static DISTINCT: RefCell<Distinct> = RefCell::default();
}

/// Where each id of a batch goes, with duplicates removed.
pub(crate) struct Route {
    pub(crate) ids: Vec<u64>,
    /// The distinct ids, by shard and otherwise in the order in which they first appear.
    pub(crate) keys: Arc<Keys>,
    /// For each id, its place among those.
    pub(crate) places: Vec<u32>,
    dim: usize,
}

impl Route {
    pub(crate) fn new(table: &Parameter, sharding: Sharding, ids: &[u64]) -> Self {
        let (mut places, dim) = (Vec::with_capacity(ids.len()), table.width());
        let keys = DISTINCT.with_borrow_mut(|distinct| {
            distinct.reset(ids.len());
            distinct.extend(ids, |number| places.push(number));
            let (keys, moved) = by_shard(distinct.keys(), sharding, dim);
            places.iter_mut().for_each(|place| *place = moved[*place as usize]);
            if ids.len() > KEPT_IDS {
                *distinct = Distinct::default();
            }
            keys
        });
        Self { ids: ids.to_vec(), keys: keys.into(), places, dim }
    }

    /// Copies each id's row from `rows`, which are in the order of the keys.
    pub(crate) fn spread(&self, rows: &[f32], to: &mut [f32]) {
        copy_rows(rows, &self.places, to, self.dim);
    }

    /// The parts of an assignment, with the rows copied bit for bit. The ids must be distinct.
    pub(crate) fn place(&self, rows: &[f32]) -> Parts {
        let mut values = vec![0.0; self.keys.values()];
        for (&place, row) in self.places.iter().zip(rows.chunks_exact(self.dim)) {
            values[place as usize * self.dim..][..self.dim].copy_from_slice(row);
        }
        Parts { keys: self.keys.clone(), values }
    }

    /// The parts of a push, with the gradients of equal ids summed in order.
    pub(crate) fn sum(&self, gradients: &[f32]) -> Parts {
        // Adding to -0.0 changes no bit, so a first gradient needs no branch of its own.
        let mut values = vec![-0.0; self.keys.values()];
        add_rows(&mut values, &self.places, gradients, self.dim);
        Parts { keys: self.keys.clone(), values }
    }
}

/// Sorts distinct ids by shard, by counting. Also returns the new place of each.
fn by_shard(ids: &[u64], sharding: Sharding, dim: usize) -> (Keys, Vec<u32>) {
    let (mut moved, mut starts) = (sharding.of_rows(ids), vec![0; sharding.count()]);
    moved.iter().for_each(|&shard| starts[shard as usize] += 1);
    let (mut spans, mut end, most) =
        (Vec::with_capacity(ids.len().min(starts.len())), 0, MAX_PART_VALUES / dim);
    for (start, shard) in starts.iter_mut().zip(sharding.shards()) {
        let (mut next, mut index) = (end, 0);
        end += std::mem::replace(start, end as u32) as usize;
        while next < end {
            let keys = next..end.min(next + most);
            spans.push(Span { shard, index, values: keys.start * dim..keys.end * dim, keys });
            (next, index) = (next + most, index + 1);
        }
    }
    let mut all = vec![0; ids.len()];
    for (&id, place) in ids.iter().zip(&mut moved) {
        let next = &mut starts[*place as usize];
        (*place, *next) = (*next, *next + 1);
        all[*place as usize] = id;
    }
    (Keys { all, spans }, moved)
}

/// Parts without keys, for `shards`.
pub(crate) fn add_empty(keys: &mut Keys, shards: impl Iterator<Item = ShardId>) {
    shards.for_each(|shard| keys.add(shard, 0, &[], 0));
}

/// The keys of a dense tensor.
pub(crate) fn slices(tensor: &Parameter, sharding: Sharding) -> Arc<Keys> {
    let (mut keys, most) = (Keys::default(), MAX_PART_VALUES / tensor.most_values_of_a_key());
    for (shard, first) in sharding.shards_of(tensor).zip(0..) {
        let own = Vec::from_iter((first..tensor.slices()).step_by(sharding.count()));
        for (part, index) in own.chunks(most).zip(0..) {
            keys.add(shard, index, part, tensor.values_of(part));
        }
    }
    keys.into()
}

/// Gives the `keys` of a dense tensor their values, which are checked if the tensor is trained.
pub(crate) fn cut_slices(
    tensor: &Parameter,
    keys: &Arc<Keys>,
    values: &[f32],
    what: &str,
) -> Result<Parts> {
    let mut parts = Parts { keys: keys.clone(), values: Vec::with_capacity(values.len()) };
    // Slice by slice, so that the check finds its values in the cache.
    for slice in keys.all.iter().map(|&key| &values[tensor.slice(key)]) {
        parts.values.extend_from_slice(slice);
        if tensor.is_trained() {
            check_finite(tensor, &[], slice, what)?;
        }
    }
    Ok(parts)
}

/// Refuses NaN and infinity among the values of a table's `ids`, or of a dense tensor. `what` names
/// the values in the error message.
pub(crate) fn check_finite(
    parameter: &Parameter,
    ids: &[u64],
    values: &[f32],
    what: &str,
) -> Result<()> {
    if all_finite(values) {
        return Ok(());
    }
    let first = values.iter().position(|value| !value.is_finite()).unwrap_or(0);
    let place =
        ids.get(first / parameter.width()).map(|id| format!(" for id {id}")).unwrap_or_default();
    Err(Error::Invalid(format!("{parameter}: {} in the {what}{place}", values[first])))
}
