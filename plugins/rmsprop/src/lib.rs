//! RMSprop, as `torch.optim.RMSprop`.

use sateen_sdk::{Batch, Lanes, Optimizer, Params, Slot};

struct RmsProp {
    lr: f32,
    alpha: f64,
    eps: f32,
    weight_decay: f32,
    momentum: f32,
    centered: bool,
    maximize: bool,
}

impl Optimizer for RmsProp {
    fn new(params: &mut Params) -> Self {
        Self {
            lr: params.float("lr", 1e-2, 0.0.., "Learning rate"),
            alpha: params.number("alpha", 0.99, 0.0..=1.0, "Decay of the mean square"),
            eps: params.float("eps", 1e-8, 0.0.., "Added to the denominator"),
            weight_decay: params.float("weight_decay", 0.0, 0.0.., "L2 penalty"),
            momentum: params.float("momentum", 0.0, 0.0.., "Share of the last update to keep"),
            centered: params.flag("centered", false, "Divide by the deviation from the mean"),
            maximize: params.flag("maximize", false, "Climb the gradient"),
        }
    }

    fn slots(&self) -> Vec<Slot> {
        let mean = self.centered.then_some("grad_avg");
        // It sums scaled gradients, so SGD must not take it for its `momentum_buffer`.
        let buffer = (self.momentum > 0.0).then_some("step_buffer");
        let names = ["square_avg"].into_iter().chain(mean).chain(buffer);
        names.map(|name| Slot::per_element(name, 0.0)).collect()
    }

    fn update(&self, batch: &mut Batch) {
        batch.prepare_gradients(self.maximize, self.weight_decay);
        let gain = (1.0 - self.alpha) as f32;
        let plain = |gradient: Lanes, square: &mut Lanes| {
            *square += gain * (gradient * gradient - *square);
            gradient / (square.sqrt() + self.eps)
        };
        let centered = |gradient: Lanes, square: &mut Lanes, mean: &mut Lanes| {
            *square += gain * (gradient * gradient - *square);
            *mean += gain * (gradient - *mean);
            // Rounding can take the variance of a steady gradient below zero.
            gradient / ((*square - *mean * *mean).fast_max(Lanes::ZERO).sqrt() + self.eps)
        };
        let with_momentum = |step: Lanes, buffer: &mut Lanes| {
            *buffer = self.momentum * *buffer + step;
            *buffer
        };
        match (self.centered, self.momentum > 0.0) {
            (false, false) => batch.each(|weight, gradient, [square]| {
                *weight -= self.lr * plain(gradient, square);
            }),
            (false, true) => batch.each(|weight, gradient, [square, buffer]| {
                *weight -= self.lr * with_momentum(plain(gradient, square), buffer);
            }),
            (true, false) => batch.each(|weight, gradient, [square, mean]| {
                *weight -= self.lr * centered(gradient, square, mean);
            }),
            (true, true) => batch.each(|weight, gradient, [square, mean, buffer]| {
                *weight -= self.lr * with_momentum(centered(gradient, square, mean), buffer);
            }),
        }
    }
}

sateen_sdk::export_optimizer!(RmsProp);
