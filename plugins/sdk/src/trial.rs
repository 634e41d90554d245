//! Runs an optimizer in a unit test, without WebAssembly or a job.

use crate::params::Value;
use crate::running::Running;
use crate::{Batch, Optimizer, Params};

/// An optimizer with weights and slots of its own.
///
/// ```
/// # use sateen_sdk::{Batch, Optimizer, Params, Trial};
/// # struct Descent(f32);
/// # impl Optimizer for Descent {
/// #     fn new(params: &mut Params) -> Self { Self(params.float("lr", 0.01, 0.0.., "")) }
/// #     fn update(&self, batch: &mut Batch) { batch.each(|w, g, []| *w -= self.0 * g) }
/// # }
/// let mut trial = Trial::<Descent>::dense(&[("lr", 0.5.into())], &[1.0, 2.0]);
/// assert_eq!(trial.step(&[2.0, -2.0]), [0.0, 3.0]);
/// ```
pub struct Trial<T> {
    running: Running<T>,
    batch: Batch,
}

impl<T: Optimizer> Trial<T> {
    /// On a dense tensor. Parameters that are not given take their defaults.
    ///
    /// # Panics
    ///
    /// If the optimizer lacks or refuses one of `params`.
    #[track_caller]
    pub fn dense(params: &[(&str, Value)], weights: &[f32]) -> Self {
        let mut trial = Self::table(params, weights, 1);
        trial.batch.sparse = false;
        trial
    }

    /// As [`Self::dense`], on rows of `width` weights.
    #[track_caller]
    pub fn table(params: &[(&str, Value)], weights: &[f32], width: usize) -> Self {
        assert!(width > 0 && weights.len().is_multiple_of(width), "the weights are no whole rows");
        let mut defaults = Params::default();
        Running::<T>::new(&mut defaults);
        let mut values = defaults.values();
        for (name, value) in params {
            let place = defaults.place_of(name).unwrap_or_else(|| panic!("no parameter `{name}`"));
            values[place] = match (value, &values[place]) {
                (&Value::Integer(whole), Value::Number(_)) => Value::Number(whole as f64),
                (_, default) => {
                    let kind = std::mem::discriminant;
                    assert!(kind(value) == kind(default), "`{name}` must be like {default:?}");
                    value.clone()
                }
            };
        }
        let mut given = Params::given(values);
        let running = Running::new(&mut given);
        if let Some(invalid) = given.invalid {
            panic!("`{}` {}", invalid.parameter, invalid.reason);
        }
        let slots = running.slots().into_iter().map(|slot| {
            vec![slot.initial; if slot.per_row { weights.len() / width } else { weights.len() }]
        });
        let (weights, slots) = (weights.to_vec(), slots.collect());
        Self { running, batch: Batch { weights, slots, width, sparse: true, ..Batch::default() } }
    }

    /// Applies a gradient for each weight, and returns the new weights.
    #[track_caller]
    pub fn step(&mut self, gradients: &[f32]) -> &[f32] {
        let batch = &mut self.batch;
        assert_eq!(gradients.len(), batch.weights.len(), "each weight needs a gradient");
        (batch.gradients, batch.step) = (gradients.to_vec(), batch.updates);
        batch.updates += 1;
        self.running.update(batch);
        &batch.weights
    }

    /// In the order of [`Optimizer::slots`].
    pub fn slots(&self) -> &[Vec<f32>] {
        &self.batch.slots
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    struct Descent(f32);

    impl Optimizer for Descent {
        fn new(params: &mut Params) -> Self {
            Self(params.float("lr", 8.0, 0.0.., ""))
        }

        fn update(&self, batch: &mut Batch) {
            batch.each(|weight, gradient, []| *weight = self.0 * gradient);
        }
    }

    fn rates(params: &[(&str, Value)]) -> [f32; 6] {
        let mut trial = Trial::<Descent>::dense(params, &[0.0]);
        [(); 6].map(|()| trial.step(&[1.0])[0])
    }

    #[test]
    fn any_optimizer_with_a_rate_has_schedules() {
        let decay = |kind: &str| {
            [("schedule", kind.into()), ("decay_steps", 2.into()), ("decay_factor", 0.5.into())]
        };
        assert_eq!(rates(&[]), [8.0; 6]);
        assert_eq!(rates(&[("warmup_steps", 4.into())]), [2.0, 4.0, 6.0, 8.0, 8.0, 8.0]);
        assert_eq!(rates(&decay("step")), [8.0, 8.0, 4.0, 4.0, 2.0, 2.0]);
        assert_eq!(rates(&decay("cosine")), [8.0, 6.0, 4.0, 4.0, 4.0, 4.0]);
        let late = [("schedule_start", 1.into()), ("warmup_steps", 2.into())];
        assert_eq!(rates(&[&late[..], &decay("cosine")].concat()), [4.0, 4.0, 8.0, 8.0, 6.0, 4.0]);
    }

    #[test]
    fn any_optimizer_can_clip() {
        let mut trial = Trial::<Descent>::dense(&[("clip_value", 2.into())], &[0.0; 3]);
        assert_eq!(trial.step(&[-5.0, 1.0, 5.0]), [-16.0, 8.0, 16.0]);
    }

    #[test]
    #[should_panic = "`decay_steps` must be above 0"]
    fn a_decay_needs_its_steps() {
        rates(&[("schedule", "cosine".into())]);
    }
}
