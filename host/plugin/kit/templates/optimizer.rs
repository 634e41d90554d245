//! Stochastic gradient descent. `cargo doc -p sateen-sdk --open` shows what else the SDK has.

use sateen_sdk::{Batch, Optimizer, Params, Slot};

struct Plugin {
    lr: f32,
}

impl Optimizer for Plugin {
    /// Reading a parameter declares it, with its default, range and help.
    fn new(params: &mut Params) -> Self {
        Self { lr: params.float("lr", 0.01, 0.0.., "Learning rate") }
    }

    /// State beside the weights, such as `Slot::per_element("momentum", 0.0)`.
    fn slots(&self) -> Vec<Slot> {
        vec![]
    }

    /// Each call of the rule gets four weights, their gradients, and the slots in the brackets.
    fn update(&self, batch: &mut Batch) {
        batch.each(|weight, gradient, []| *weight -= self.lr * gradient);
    }
}

sateen_sdk::export_optimizer!(Plugin);

#[cfg(test)]
mod tests {
    use sateen_sdk::Trial;

    #[test]
    fn a_step_goes_against_the_gradient() {
        let mut trial = Trial::<super::Plugin>::dense(&[("lr", 0.5.into())], &[1.0, 2.0]);
        assert_eq!(trial.step(&[2.0, -2.0]), [0.0, 3.0]);
    }
}
