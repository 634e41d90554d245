//! Adagrad, as `torch.optim.Adagrad`.

use sateen_sdk::{Batch, Lanes, Optimizer, Params, Slot};

struct Adagrad {
    lr: f64,
    lr_decay: f64,
    weight_decay: f64,
    initial: f64,
    eps: f64,
    maximize: bool,
}

impl Optimizer for Adagrad {
    fn new(params: &mut Params) -> Self {
        Self {
            lr: params.number("lr", 1e-2, 0.0.., "Learning rate"),
            lr_decay: params.number("lr_decay", 0.0, 0.0.., "Decay of the rate with each update"),
            weight_decay: params.number("weight_decay", 0.0, 0.0.., "L2 penalty"),
            initial: params.number("initial_accumulator_value", 0.0, 0.0.., "First sum of squares"),
            eps: params.number("eps", 1e-10, 0.0.., "Added to the denominator"),
            maximize: params.flag("maximize", false, "Climb the gradient"),
        }
    }

    fn slots(&self) -> Vec<Slot> {
        vec![Slot::per_element("sum", self.initial as f32)]
    }

    fn update(&self, batch: &mut Batch) {
        batch.prepare_gradients(self.maximize, self.weight_decay as f32);
        let lr = self.lr / (1.0 + (batch.updates - 1) as f64 * self.lr_decay);
        let [lr, eps] = [lr, self.eps].map(|value| Lanes::splat(value as f32));
        batch.each(|weight, gradient, [sum]| {
            *sum += gradient * gradient;
            *weight -= lr * gradient / (sum.sqrt() + eps);
        });
    }
}

sateen_sdk::export_optimizer!(Adagrad);
