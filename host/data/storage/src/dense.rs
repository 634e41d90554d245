//! One shard's slices of one dense tensor.

use std::collections::BTreeMap;
use std::mem;

use sateen_model::{SLICE_VALUES, Slot};

use crate::block::ALLOCATION_BYTES;
use crate::worker::{Attempt, Halt, Kernel, Stored};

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

    /// The number of values in each column. Only the last slice can be shorter than the rest.
    pub(crate) fn len(&self) -> usize {
        let last = self.0.last_key_value();
        last.map_or(0, |(_, columns)| (self.0.len() - 1) * SLICE_VALUES + columns[0].len())
    }

    /// The bytes that the slices take with `columns` columns, including bookkeeping.
    pub(crate) fn bytes(&self, columns: usize) -> usize {
        let lists = self.0.len() * (1 + columns) * (size_of::<Vec<f32>>() + ALLOCATION_BYTES);
        self.len() * columns * size_of::<f32>() + lists + self.0.len().min(1) * NODE_BYTES
    }

    /// Runs the optimizer with each slice as one batch. All the slices must be stored.
    pub(crate) fn apply(
        &mut self,
        attempt: &Attempt<'_>,
        kernel: &mut Kernel,
        stored: &mut Stored<'_>,
    ) -> Result<(), Halt> {
        let mut rest = attempt.update.gradients;
        for (start, key) in attempt.update.keys.iter().enumerate() {
            let Some(columns) = self.0.get_mut(key) else {
                unreachable!("a part is checked first")
            };
            let gradients;
            (gradients, rest) = rest.split_at(columns[0].len());
            let columns = &mut columns[..=attempt.layout.slots.len()];
            let result =
                attempt.run(&mut kernel.optimizers, (start, &[*key]), columns, gradients)?;
            stored(&[*key], result, &[]);
            // Swapping saves a copy, and the buffer given away, still in the cache, takes the next
            // slice's result.
            for (stored, new) in columns.iter_mut().zip(result) {
                new.shrink_to_fit();
                mem::swap(stored, new);
            }
        }
        Ok(())
    }
}
