//! AdaBelief (Zhuang et al., 2020): Adam, but dividing by how far gradients stray from their mean.

use sateen_sdk::{Batch, Optimizer, Params, Slot};

struct AdaBelief {
    lr: f64,
    betas: [f64; 2],
    eps: f32,
}

impl Optimizer for AdaBelief {
    fn new(params: &mut Params) -> Self {
        Self {
            lr: params.number("lr", 1e-3, 0.0.., "Learning rate"),
            betas: params.numbers("betas", [0.9, 0.999], 0.0..1.0, "Decay of the two moments"),
            eps: params.float("eps", 1e-16, 0.0.., "Added to the variance and the denominator"),
        }
    }

    /// A swap keeps slots by name, and neither of these is of use without the other.
    fn slots(&self) -> Vec<Slot> {
        vec![Slot::per_element("belief_mean", 0.0), Slot::per_element("belief_variance", 0.0)]
    }

    fn update(&self, batch: &mut Batch) {
        let [correction1, correction2] = self.betas.map(|it| 1.0 - it.powf(batch.updates as f64));
        let [rate, scale] = [self.lr / correction1, 1.0 / correction2].map(|it| it as f32);
        let [gain1, gain2] = self.betas.map(|beta| (1.0 - beta) as f32);
        batch.each(|weight, gradient, [mean, variance]| {
            *mean += gain1 * (gradient - *mean);
            let surprise = gradient - *mean;
            *variance += gain2 * (surprise * surprise - *variance) + self.eps;
            *weight -= rate * *mean / ((scale * *variance).sqrt() + self.eps);
        });
    }
}

sateen_sdk::export_optimizer!(AdaBelief);

#[cfg(test)]
mod tests {
    use sateen_sdk::Trial;

    #[test]
    fn the_first_step_is_the_rate_over_beta1() {
        let mut trial = Trial::<super::AdaBelief>::dense(&[("lr", 0.9.into())], &[0.0]);
        assert!((trial.step(&[5.0])[0] + 1.0).abs() < 1e-5);
    }
}
