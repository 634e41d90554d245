//! The mean gradient of a step.

use sateen_model::{Distinct, Parameter, Part, add_row};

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
    let (mut starts, mut numbers) = (Vec::new(), Vec::new());
    for part in parts {
        numbers.clear();
        distinct.extend(&part.keys, |number| numbers.push(number as usize));
        let mut rest = part.values.as_slice();
        for (&key, &number) in part.keys.iter().zip(&numbers) {
            let gradient;
            (gradient, rest) = rest.split_at(parameter.values_of(&[key]));
            if let Some(&start) = starts.get(number) {
                add_row(&mut sums[start..][..gradient.len()], gradient);
            } else {
                starts.push(sums.len());
                sums.extend_from_slice(gradient);
            }
        }
    }
    if trainers > 1 {
        sums.iter_mut().for_each(|sum| *sum /= trainers as f32);
    }
}
