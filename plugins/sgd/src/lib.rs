//! Stochastic gradient descent, as `torch.optim.SGD`.

use sateen_sdk::{Batch, Lanes, Optimizer, Params, Slot};

struct Sgd {
    lr: f64,
    momentum: f64,
    dampening: f64,
    weight_decay: f64,
    nesterov: bool,
    maximize: bool,
}

impl Optimizer for Sgd {
    fn new(params: &mut Params) -> Self {
        let sgd = Self {
            lr: params.number("lr", 1e-3, 0.0.., "Learning rate"),
            momentum: params.number("momentum", 0.0, 0.0.., "Share of the last update to keep"),
            dampening: params.number(
                "dampening",
                0.0,
                ..,
                "Share of a gradient that momentum drops",
            ),
            weight_decay: params.number("weight_decay", 0.0, 0.0.., "L2 penalty"),
            nesterov: params.flag("nesterov", false, "Use Nesterov momentum"),
            maximize: params.flag("maximize", false, "Climb the gradient"),
        };
        if sgd.nesterov && (sgd.momentum == 0.0 || sgd.dampening != 0.0) {
            params.refuse("nesterov", "needs `momentum` above 0 and no `dampening`");
        }
        sgd
    }

    fn slots(&self) -> Vec<Slot> {
        (self.momentum != 0.0)
            .then(|| Slot::per_element("momentum_buffer", 0.0))
            .into_iter()
            .collect()
    }

    fn update(&self, batch: &mut Batch) {
        batch.prepare_gradients(self.maximize, self.weight_decay as f32);
        let lr = Lanes::splat(self.lr as f32);
        if self.momentum == 0.0 {
            return batch.each(|weight, gradient, []| *weight -= lr * gradient);
        }
        let momentum = Lanes::splat(self.momentum as f32);
        // PyTorch starts the buffer from the whole first gradient.
        let kept = Lanes::splat(if batch.updates == 1 { 1.0 } else { 1.0 - self.dampening } as f32);
        let nesterov = self.nesterov;
        batch.each(|weight, gradient, [buffer]| {
            *buffer = momentum * *buffer + kept * gradient;
            *weight -= lr * if nesterov { gradient + momentum * *buffer } else { *buffer };
        });
    }
}

sateen_sdk::export_optimizer!(Sgd);
