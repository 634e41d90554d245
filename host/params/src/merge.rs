//! The mean gradient of a step.

use sateen_model::{Distinct, Parameter, Part};

/// Sums `parts` in their order, key by key, and divides by `trainers`.
///
/// Leaves the keys in `distinct`, and their values in `sums`.
pub(crate) fn mean<'a>(
    parameter: &Parameter,
    parts: impl Iterator<Item = &'a Part> + Clone,
    trainers: usize,
    distinct: &mut Distinct,
    sums: &mut Vec<f32>,
) {
    distinct.reset(parts.clone().map(|part| part.keys.len()).sum());
    sums.clear();
    let mut starts = Vec::new();
    for part in parts {
        let mut rest = part.values.as_slice();
        for &key in &part.keys {
            let gradient;
            (gradient, rest) = rest.split_at(parameter.values_of(&[key]));
            match distinct.insert(key) {
                (_, true) => {
                    starts.push(sums.len());
                    sums.extend_from_slice(gradient);
                }
                (number, false) => {
                    sums[starts[number]..].iter_mut().zip(gradient).for_each(|(sum, g)| *sum += g);
                }
            }
        }
    }
    if trainers > 1 {
        sums.iter_mut().for_each(|sum| *sum /= trainers as f32);
    }
}
