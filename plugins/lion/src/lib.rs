//! Lion, from Chen et al., "Symbolic Discovery of Optimization Algorithms", 2023.

use sateen_sdk::{Batch, Lanes, Optimizer, Params, Slot};

struct Lion {
    lr: f32,
    betas: [f64; 2],
    weight_decay: f32,
}

impl Optimizer for Lion {
    fn new(params: &mut Params) -> Self {
        Self {
            lr: params.float("lr", 1e-4, 0.0.., "Learning rate"),
            betas: params.numbers("betas", [0.9, 0.99], 0.0..1.0, "Of the step, and the momentum"),
            weight_decay: params.float("weight_decay", 0.0, 0.0.., "Shrinkage, times `lr`"),
        }
    }

    /// Not `exp_avg`, which Adam would keep, and divide by a second moment that starts from zero.
    fn slots(&self) -> Vec<Slot> {
        vec![Slot::per_element("sign_momentum", 0.0)]
    }

    fn update(&self, batch: &mut Batch) {
        let [gain1, gain2] = self.betas.map(|beta| (1.0 - beta) as f32);
        batch.each(|weight, gradient, [momentum]| {
            let direction = *momentum + gain1 * (gradient - *momentum);
            let sign = Lanes::ONE.copysign(direction) & direction.simd_ne(Lanes::ZERO);
            *weight -= self.lr * (sign + self.weight_decay * *weight);
            *momentum += gain2 * (gradient - *momentum);
        });
    }
}

sateen_sdk::export_optimizer!(Lion);
