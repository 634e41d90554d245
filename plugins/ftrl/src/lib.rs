//! FTRL-Proximal, from McMahan et al., "Ad Click Prediction: a View from the Trenches", 2013.
//!
//! The paper computes each weight from its slots alone, and so from zero. Two things differ here,
//! neither of which changes such a run. The paper's z is kept multiplied by the rate, so that a new
//! rate does not rescale the weights. And a fresh z is the one that gives the current weight, so
//! that a swap to FTRL keeps the model.

use sateen_sdk::{Batch, Lanes, Optimizer, Params, Slot};

struct Ftrl {
    lr: f32,
    beta: f32,
    l1: f32,
    l2: f32,
}

impl Optimizer for Ftrl {
    fn new(params: &mut Params) -> Self {
        Self {
            lr: params.float("lr", 0.1, 0.0.., "Learning rate, the paper's alpha"),
            beta: params.float("beta", 1.0, 0.0.., "Added to the root of the sum of squares"),
            l1: params.float("l1", 0.0, 0.0.., "L1 penalty, which keeps weights at exactly 0"),
            l2: params.float("l2", 0.0, 0.0.., "L2 penalty"),
        }
    }

    fn slots(&self) -> Vec<Slot> {
        vec![Slot::per_element("z", 0.0), Slot::per_element("n", 0.0)]
    }

    fn update(&self, batch: &mut Batch) {
        let (l1, least) = (Lanes::splat(self.lr * self.l1), self.beta + self.lr * self.l2);
        batch.each(|weight, gradient, [z, n]| {
            let fresh = -(*weight * least + (l1.copysign(*weight) & weight.simd_ne(Lanes::ZERO)));
            let (before, root) = (n.simd_eq(Lanes::ZERO).select(fresh, *z), n.sqrt());
            *n += gradient * gradient;
            *z = before + self.lr * gradient - (n.sqrt() - root) * *weight;
            let shrunk = (l1.copysign(*z) - *z) & z.abs().simd_gt(l1);
            *weight = n.simd_eq(Lanes::ZERO).select(*weight, shrunk / (least + n.sqrt()));
        });
    }
}

sateen_sdk::export_optimizer!(Ftrl);

#[cfg(test)]
mod tests {
    use sateen_sdk::Trial;

    #[test]
    fn trained_weights_move_only_by_their_gradient() {
        let params = [("l1", 3.into()), ("l2", 10.into())];
        let mut trial = Trial::<super::Ftrl>::dense(&params, &[5.0, -5.0, 0.0, 7.0]);
        let weights = trial.step(&[2.0, 2.0, 2.0, 0.0]);
        for (weight, expected) in weights.iter().zip([4.95, -5.05, 0.0, 7.0]) {
            assert!((weight - expected).abs() < 1e-6, "{weights:?}");
        }
    }
}
