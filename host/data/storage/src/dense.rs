//! One shard's slices of one dense tensor.

use std::collections::BTreeMap;
use std::mem;

use sateen_model::{SLICE_VALUES, Slot};

use crate::block::ALLOCATION_BYTES;

/// The size of the first node of the B-tree of slices, which holds eleven.
const NODE_BYTES: usize = 384;

/// Each slice's columns, by slice number.
#[derive(Default)]
pub(crate) struct Dense(pub(crate) BTreeMap<u64, Vec<Vec<f32>>>);

impl Dense {
    pub(crate) fn slices(&self) -> impl ExactSizeIterator<Item = (u64, &[Vec<f32>])> {
        self.0.iter().map(|(key, columns)| (*key, columns.as_slice()))
    }

    /// Sets the first `columns` of a slice. A new slice's other `slots` get initial values.
    pub(crate) fn put(&mut self, key: u64, columns: Vec<Vec<f32>>, slots: &[Slot]) {
        let (len, used) = (columns[0].len(), columns.len());
        let stored = self.0.entry(key).or_insert_with(|| {
            let idle = slots[used - 1..].iter().map(|slot| vec![slot.initial; len]);
            vec![Vec::new(); used].into_iter().chain(idle).collect()
        });
        stored.splice(..used, columns);
    }

    /// Copies the weights of `keys`, which must all be stored.
    pub(crate) fn pull(&self, keys: &[u64], mut to: &mut [f32]) {
        for weights in keys.iter().map(|key| &self.0[key][0]) {
            let slice;
            (slice, to) = to.split_at_mut(weights.len());
            slice.copy_from_slice(weights);
        }
    }

    /// The number of values in each column. Only the last slice can have another length than the rest.
    pub(crate) fn len(&self) -> usize {
        let last = self.0.last_key_value();
        last.map_or(0, |(_, columns)| (self.0.len() - 1) * SLICE_VALUES + columns[0].len())
    }

    /// The bytes that the slices take with `columns` columns, including bookkeeping.
    pub(crate) fn bytes(&self, columns: usize) -> usize {
        let lists = self.0.len() * (1 + columns) * (size_of::<Vec<f32>>() + ALLOCATION_BYTES);
        self.len() * columns * size_of::<f32>() + lists + self.0.len().min(1) * NODE_BYTES
    }

    /// Sets the first columns of a stored slice.
    pub(crate) fn set<'a>(&mut self, key: u64, columns: impl Iterator<Item = &'a [f32]>) {
        let stored = self.0.get_mut(&key).into_iter().flatten();
        stored.zip(columns).for_each(|(stored, new)| stored.copy_from_slice(new));
    }

    /// As [`Self::set`], without a copy. The buffers given away are still in the cache, and take
    /// the next slice's result.
    pub(crate) fn swap(&mut self, key: u64, columns: &mut [Vec<f32>]) {
        for (stored, new) in self.0.get_mut(&key).into_iter().flatten().zip(columns) {
            new.shrink_to_fit();
            mem::swap(stored, new);
        }
    }
}
