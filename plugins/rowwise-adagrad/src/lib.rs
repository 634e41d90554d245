//! Adagrad with one sum for each row, to which each update adds the mean of its squared gradients.

use sateen_sdk::{Batch, Optimizer, Params, Slot};

struct RowwiseAdagrad {
    lr: f32,
    weight_decay: f32,
    initial: f32,
    eps: f32,
    maximize: bool,
}

impl Optimizer for RowwiseAdagrad {
    fn new(params: &mut Params) -> Self {
        Self {
            lr: params.float("lr", 1e-2, 0.0.., "Learning rate"),
            weight_decay: params.float("weight_decay", 0.0, 0.0.., "L2 penalty"),
            initial: params.float("initial_accumulator_value", 0.0, 0.0.., "First sum of squares"),
            eps: params.float("eps", 1e-10, 0.0.., "Added to the denominator"),
            maximize: params.flag("maximize", false, "Climb the gradient"),
        }
    }

    fn slots(&self) -> Vec<Slot> {
        vec![Slot::per_row("sum", self.initial)]
    }

    fn update(&self, batch: &mut Batch) {
        batch.prepare_gradients(self.maximize, self.weight_decay);
        if batch.width == 1 {
            // Rows of one value fill the lanes only side by side.
            return batch.each(|weight, gradient, [sum]| {
                *sum += gradient * gradient;
                *weight -= self.lr * gradient / (sum.sqrt() + self.eps);
            });
        }
        batch.each_row(|mut row, [sum]| {
            sum[0] += row.mean(|_, gradient| gradient * gradient);
            let rate = self.lr / (sum[0].sqrt() + self.eps);
            row.each(|weight, gradient| *weight -= rate * gradient);
        });
    }
}

sateen_sdk::export_optimizer!(RowwiseAdagrad);
