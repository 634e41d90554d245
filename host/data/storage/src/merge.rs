//! The mean gradients of a step.

use std::ops::Range;

use sateen_model::{Distinct, Parameter, SLICE_VALUES, add_row, add_rows};

const KEPT_VALUES: usize = 256 << 10;

/// The keys and the mean gradients of several blocks, one after another.
#[derive(Default)]
pub(crate) struct Means {
    pub(crate) keys: Vec<u64>,
    pub(crate) values: Vec<f32>,
    numbers: Vec<u32>,
}

impl Means {
    /// Empties the buffers, and frees those of a step too large for the cache.
    pub(crate) fn clear(&mut self) {
        if self.values.capacity() > KEPT_VALUES {
            *self = Self::default();
        }
        self.keys.clear();
        self.values.clear();
    }

    /// Sums `parts` in their order, key by key, and divides by `trainers`. Returns where the keys
    /// and their values lie.
    pub(crate) fn add<'a>(
        &mut self,
        parameter: &Parameter,
        parts: impl Iterator<Item = (&'a [u64], &'a [f32])> + Clone,
        trainers: usize,
        distinct: &mut Distinct,
    ) -> (Range<usize>, Range<usize>) {
        let Self { keys, values, numbers } = self;
        distinct.reset(parts.clone().map(|(keys, _)| keys.len()).sum());
        numbers.clear();
        parts.clone().for_each(|(keys, _)| distinct.extend(keys, |number| numbers.push(number)));
        let (first_key, first_value) = (keys.len(), values.len());
        keys.extend_from_slice(distinct.keys());
        // Adding to -0.0 changes no bit, so a first gradient needs no branch of its own.
        values.resize(first_value + parameter.values_of(distinct.keys()), -0.0);
        let (sums, mut numbers) = (&mut values[first_value..], &numbers[..]);
        for (keys, mut gradients) in parts {
            let own = numbers.split_off(..keys.len()).unwrap_or_default();
            if parameter.is_table() {
                add_rows(sums, own, gradients, parameter.width());
                continue;
            }
            // Only a tensor's last slice has another length than the rest.
            let last = distinct.keys().iter().position(|&key| key + 1 == parameter.slices());
            let excess = parameter.most_values_of_a_key().saturating_sub(SLICE_VALUES);
            for (&key, &number) in keys.iter().zip(own) {
                let is_after_last = last.is_some_and(|last| last < number as usize);
                let start = number as usize * SLICE_VALUES + if is_after_last { excess } else { 0 };
                let gradient =
                    gradients.split_off(..parameter.slice(key).len()).unwrap_or_default();
                add_row(&mut sums[start..][..gradient.len()], gradient);
            }
        }
        if trainers > 1 {
            sums.iter_mut().for_each(|sum| *sum /= trainers as f32);
        }
        (first_key..keys.len(), first_value..values.len())
    }
}
