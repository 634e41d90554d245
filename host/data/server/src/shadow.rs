//! Runs a candidate beside the current optimizer, on copies of real batches.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use rustix::time::{ClockId, clock_gettime};
use sateen_model::{Batch, Optimizer, Refusal};
use sateen_storage::{Sample, Samples};
use sateen_wire::{Comparison, Updates};

use crate::tuning::Tunable;

/// The time limit of a comparison. Batches that a slow candidate has not reached are left out.
const TIME_LIMIT: Duration = Duration::from_secs(10);

/// Both optimizers start each batch from the real weights, and get the values that its trainer
/// sent. The candidate keeps its own slots.
pub(crate) fn compare(
    [mut current, mut candidate]: [Tunable; 2],
    all: Vec<Samples>,
) -> Result<Comparison, Refusal> {
    let (mut comparison, began, slots) =
        (Comparison::default(), Instant::now(), candidate.slots().to_vec());
    for Samples { parameter, batches, layout, .. } in all {
        if layout.slots != current.slots() {
            return Err(Refusal::Failed("the optimizer has changed meanwhile".into()));
        }
        let carried = Vec::from_iter(
            slots.iter().map(|it| layout.slots.iter().position(|old| old.is_like(it))),
        );
        let (width, sparse) = (parameter.width(), parameter.is_table());
        let mut own: HashMap<(u64, usize), Vec<f32>> = HashMap::new();
        let batches = batches.iter().zip(1..).take_while(|_| began.elapsed() < TIME_LIMIT);
        for (Sample { keys, columns, gradients, step, updates, tuning }, count) in batches {
            let real = Batch {
                columns,
                gradients,
                width,
                sparse,
                step: *step,
                updates: *updates,
                tuning: tuning.as_ref(),
            };
            let rows = gradients.len() / width / keys.len();
            let mut tried = vec![columns[0].clone()];
            for (place, (slot, carried)) in slots.iter().zip(&carried).enumerate() {
                let len = rows * slot.width(width);
                let fresh = || vec![slot.initial; len * keys.len()];
                let mut column = carried.map_or_else(fresh, |old| columns[1 + old].clone());
                for (&key, values) in keys.iter().zip(column.chunks_mut(len)) {
                    own.get(&(key, place)).inspect(|kept| values.copy_from_slice(kept));
                }
                tried.push(column);
            }
            let updates = if carried.contains(&None) { count } else { real.updates };

            let old = timed(&mut current, &real, &mut comparison.seconds[0]);
            let old = old.map_err(|fault| {
                Refusal::Failed(format!(
                    "nothing was compared, since the current optimizer faulted: {fault}"
                ))
            })?;
            let batch = Batch { columns: &tried, updates, ..real };
            let new = match timed(&mut candidate, &batch, &mut comparison.seconds[1]) {
                Ok(new) => new,
                Err(fault) => {
                    comparison.fault = Some(format!("on {parameter} in step {step}: {fault}"));
                    return Ok(comparison);
                }
            };
            for (place, column) in new[1..].iter().enumerate() {
                let values = column.chunks(column.len() / keys.len());
                own.extend(keys.iter().zip(values).map(|(&key, it)| ((key, place), it.to_vec())));
            }
            comparison.batches += 1;
            let sums = comparison.parameters.entry(parameter.name().into()).or_default();
            add(sums, &columns[0], &old[0], &new[0]);
        }
    }
    Ok(comparison)
}

/// Runs a batch and adds its time to `seconds`. That is CPU time, since training has priority.
fn timed<'a>(
    optimizer: &'a mut Tunable,
    batch: &Batch<'_>,
    seconds: &mut f64,
) -> Result<&'a mut [Vec<f32>], String> {
    let now = || Duration::try_from(clock_gettime(ClockId::ThreadCPUTime)).unwrap_or_default();
    let began = now();
    let updated = optimizer.update(batch)?;
    *seconds += (now() - began).as_secs_f64();
    Ok(updated.columns)
}

fn add(sums: &mut Updates, weights: &[f32], old: &[f32], new: &[f32]) {
    for ((&weight, &old), &new) in weights.iter().zip(old).zip(new) {
        let [old, new] = [old, new].map(|it| f64::from(it) - f64::from(weight));
        sums.squares = [sums.squares[0] + old * old, sums.squares[1] + new * new];
        sums.products += old * new;
    }
    sums.values += weights.len() as u64;
}
