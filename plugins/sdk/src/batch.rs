//! The values that an optimizer works on.

use std::array;

/// Four values that are computed at once, with the usual operators, `sqrt`, `max` and so on.
pub type Lanes = wide::f32x4;

const LANES: usize = 4;

/// The host checks the time limit once in each turn of a loop. Doing this many [`Lanes`] in a
/// turn hides that check's cost.
const UNROLL: usize = 4;

type Block = [[f32; LANES]; UNROLL];

/// State that the host stores beside the weights.
#[derive(Clone, Debug, PartialEq)]
pub struct Slot {
    pub(crate) name: &'static str,
    pub(crate) per_row: bool,
    pub(crate) initial: f32,
}

impl Slot {
    /// One value for each weight.
    pub fn per_element(name: &'static str, initial: f32) -> Self {
        Self { name, per_row: false, initial }
    }

    /// One value for each row.
    pub fn per_row(name: &'static str, initial: f32) -> Self {
        Self { name, per_row: true, initial }
    }
}

/// Whole rows of one table or dense tensor.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Batch {
    /// The weights, row after row.
    pub weights: Vec<f32>,
    /// One for each weight.
    pub gradients: Vec<f32>,
    /// In the order of [`Optimizer::slots`](crate::Optimizer::slots).
    pub slots: Vec<Vec<f32>>,
    /// Weights in a row. In a dense tensor each weight is a row of its own.
    pub width: usize,
    /// True for a table, false for a dense tensor.
    pub sparse: bool,
    /// The step that the gradients belong to, from 0.
    pub step: u64,
    /// How often this table or tensor has been updated, this time included.
    pub updates: u64,
}

impl Batch {
    /// Applies torch.optim's `maximize` and `weight_decay` to the gradients. Free when both are off.
    pub fn prepare_gradients(&mut self, maximize: bool, weight_decay: f32) {
        if maximize || weight_decay != 0.0 {
            let sign = if maximize { -1.0 } else { 1.0 };
            for (gradient, weight) in self.gradients.iter_mut().zip(&self.weights) {
                *gradient = sign * *gradient + weight_decay * weight;
            }
        }
    }

    /// Calls `rule` on all weights, with their gradients and their `N` slots.
    ///
    /// The last values are padded and go through the same instructions as the rest, so results do
    /// not depend on where a batch ends.
    ///
    /// # Panics
    ///
    /// Unless the batch has exactly `N` slots, all per element.
    #[inline(always)]
    pub fn each<const N: usize>(&mut self, rule: impl Fn(&mut Lanes, Lanes, &mut [Lanes; N])) {
        let len = self.weights.len();
        let slots: &mut [Vec<f32>; N] =
            self.slots.as_mut_slice().try_into().expect("`each` must take every slot");
        assert!(slots.iter().all(|slot| slot.len() == len), "`each` needs per-element slots");

        let whole = len - len % (LANES * UNROLL);
        let weights: &mut [Block] = bytemuck::cast_slice_mut(&mut self.weights[..whole]);
        let blocks = weights.len();
        let gradients = &bytemuck::cast_slice::<_, Block>(&self.gradients[..whole])[..blocks];
        let mut columns = slots
            .each_mut()
            .map(|slot| &mut bytemuck::cast_slice_mut::<_, Block>(&mut slot[..whole])[..blocks]);
        for block in 0..blocks {
            // A whole block is read before any of it is written, so that no load waits on a store.
            let mut new = weights[block].map(Lanes::from);
            let gradient = gradients[block].map(Lanes::from);
            let mut states: [[Lanes; N]; UNROLL] =
                array::from_fn(|lane| array::from_fn(|slot| columns[slot][block][lane].into()));
            for lane in 0..UNROLL {
                rule(&mut new[lane], gradient[lane], &mut states[lane]);
            }
            for (slot, column) in columns.iter_mut().enumerate() {
                column[block] = states.map(|state| state[slot].to_array());
            }
            weights[block] = new.map(Lanes::to_array);
        }

        for start in (whole..len).step_by(LANES) {
            let end = len.min(start + LANES);
            let mut weight = padded(&self.weights[start..end]);
            let mut state = array::from_fn(|slot| padded(&slots[slot][start..end]));
            rule(&mut weight, padded(&self.gradients[start..end]), &mut state);
            self.weights[start..end].copy_from_slice(&weight.to_array()[..end - start]);
            for (slot, value) in slots.iter_mut().zip(state) {
                slot[start..end].copy_from_slice(&value.to_array()[..end - start]);
            }
        }
    }

    /// Calls `rule` on each row, with its share of the `N` slots: a value for each weight, or a
    /// single one if the slot is per row.
    ///
    /// ```
    /// /// Adagrad with the one slot `Slot::per_row("sum", 0.0)`.
    /// fn update(batch: &mut sateen_sdk::Batch, lr: f32) {
    ///     batch.each_row(|mut row, [sum]| {
    ///         sum[0] += row.mean(|_weight, gradient| gradient * gradient);
    ///         let rate = lr / (sum[0].sqrt() + 1e-10);
    ///         row.each(|weight, gradient| *weight -= rate * gradient);
    ///     });
    /// }
    /// ```
    ///
    /// # Panics
    ///
    /// Unless the batch has exactly `N` slots.
    #[inline(always)]
    pub fn each_row<const N: usize>(&mut self, rule: impl Fn(Row<'_>, [&mut [f32]; N])) {
        let slots: &mut [Vec<f32>; N] =
            self.slots.as_mut_slice().try_into().expect("`each_row` must take every slot");
        let rows = (self.weights.len() / self.width).max(1);
        let mut slots = slots.each_mut().map(|slot| {
            let width = (slot.len() / rows).max(1);
            slot.chunks_exact_mut(width)
        });
        let gradients = self.gradients.chunks_exact(self.width);
        for (weights, gradients) in self.weights.chunks_exact_mut(self.width).zip(gradients) {
            let slots = slots.each_mut().map(|slot| slot.next().unwrap_or_default());
            rule(Row { weights, gradients }, slots);
        }
    }
}

/// One row of a [`Batch`].
#[non_exhaustive]
pub struct Row<'a> {
    /// To be updated in place.
    pub weights: &'a mut [f32],
    /// One for each weight.
    pub gradients: &'a [f32],
}

impl Row<'_> {
    /// The mean of `term` over the row's weights and gradients.
    #[inline(always)]
    pub fn mean(&self, term: impl Fn(Lanes, Lanes) -> Lanes) -> f32 {
        let ((weights, last_weights), (gradients, last_gradients)) =
            (self.weights.as_chunks::<LANES>(), self.gradients.as_chunks::<LANES>());
        let terms = weights.iter().zip(gradients).map(|(&it, &of)| term(it.into(), of.into()));
        let mut sum: f32 = terms.fold(Lanes::ZERO, |sum, term| sum + term).to_array().iter().sum();
        if !last_weights.is_empty() {
            let last = term(padded(last_weights), padded(last_gradients)).to_array();
            sum += last[..last_weights.len()].iter().sum::<f32>();
        }
        sum / self.weights.len() as f32
    }

    /// Calls `rule` on the row's weights, with their gradients.
    #[inline(always)]
    pub fn each(&mut self, rule: impl Fn(&mut Lanes, Lanes)) {
        let ((weights, last_weights), (gradients, last_gradients)) =
            (self.weights.as_chunks_mut::<LANES>(), self.gradients.as_chunks::<LANES>());
        for (stored, &gradient) in weights.iter_mut().zip(gradients) {
            let mut weight = Lanes::from(*stored);
            rule(&mut weight, gradient.into());
            *stored = weight.to_array();
        }
        if !last_weights.is_empty() {
            let mut weight = padded(last_weights);
            rule(&mut weight, padded(last_gradients));
            last_weights.copy_from_slice(&weight.to_array()[..last_gradients.len()]);
        }
    }
}

fn padded(values: &[f32]) -> Lanes {
    Lanes::from(array::from_fn(|lane| values.get(lane).copied().unwrap_or(0.0)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_row_sees_whole_rows_of_any_width() {
        for width in 1..12 {
            let gradients = [vec![2.0; width], vec![4.0; width]].concat();
            let (weights, slots) = (vec![0.0; 2 * width], vec![vec![10.0, 20.0]]);
            let mut batch = Batch { weights, gradients, slots, width, ..Batch::default() };
            batch.each_row(|mut row, [slot]| {
                slot[0] += row.mean(|_, gradient| gradient + 1.0);
                row.each(|weight, gradient| *weight += gradient * slot[0]);
            });
            assert_eq!(batch.weights, [vec![26.0; width], vec![100.0; width]].concat());
        }
    }

    #[test]
    fn each_visits_every_value_once_at_any_length() {
        for len in 0..50 {
            let ramp = |scale: f32| (0..len).map(|i| i as f32 * scale).collect::<Vec<_>>();
            let mut batch = Batch {
                weights: ramp(1.0),
                gradients: ramp(2.0),
                slots: vec![ramp(3.0)],
                ..Batch::default()
            };
            batch.each(|weight, gradient, [slot]| {
                *slot += gradient;
                *weight += *slot;
            });
            assert_eq!((batch.weights, &batch.slots[0]), (ramp(6.0), &ramp(5.0)));
        }
    }
}
