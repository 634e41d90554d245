//! The arithmetic of Adam, which `adamw` shares.

use sateen_sdk::{Batch, Lanes, Optimizer, Params, Slot};

/// With `DECOUPLED` it is AdamW, whose decay shrinks the weights and leaves the gradients alone.
pub(crate) struct Adam<const DECOUPLED: bool> {
    lr: f64,
    betas: [f64; 2],
    eps: f64,
    weight_decay: f64,
    amsgrad: bool,
    maximize: bool,
}

impl<const DECOUPLED: bool> Optimizer for Adam<DECOUPLED> {
    fn new(params: &mut Params) -> Self {
        Self {
            lr: params.number("lr", 1e-3, 0.0.., "Learning rate"),
            betas: params.numbers("betas", [0.9, 0.999], 0.0..1.0, "Decay of the two moments"),
            eps: params.number("eps", 1e-8, 0.0.., "Added to the denominator"),
            weight_decay: match DECOUPLED {
                true => params.number("weight_decay", 1e-2, 0.0.., "Shrinkage, times `lr`"),
                false => params.number("weight_decay", 0.0, 0.0.., "L2 penalty"),
            },
            amsgrad: params.flag("amsgrad", false, "Divide by the largest second moment so far"),
            maximize: params.flag("maximize", false, "Climb the gradient"),
        }
    }

    fn slots(&self) -> Vec<Slot> {
        let names = ["exp_avg", "exp_avg_sq"].into_iter();
        let names = names.chain(self.amsgrad.then_some("max_exp_avg_sq"));
        names.map(|name| Slot::per_element(name, 0.0)).collect()
    }

    fn update(&self, batch: &mut Batch) {
        batch.prepare_gradients(
            self.maximize,
            if DECOUPLED { 0.0 } else { self.weight_decay as f32 },
        );
        let kept = Lanes::splat((1.0 - self.lr * self.weight_decay) as f32);
        let decayed = |weight: Lanes| if DECOUPLED { weight * kept } else { weight };
        let [beta1, beta2] = self.betas;
        let correction1 = 1.0 - beta1.powf(batch.updates as f64);
        let correction2 = (1.0 - beta2.powf(batch.updates as f64)).sqrt();
        // Adam adds epsilon after the bias correction, and SparseAdam before it. Scaling epsilon
        // lets one loop, with one division, do both.
        let eps = if batch.sparse && !DECOUPLED { self.eps } else { self.eps * correction2 };
        let [rate, eps, gain1, gain2] =
            [self.lr * correction2 / correction1, eps, 1.0 - beta1, 1.0 - beta2]
                .map(|value| Lanes::splat(value as f32));
        let track = |gradient: Lanes, first: &mut Lanes, second: &mut Lanes| {
            *first += gain1 * (gradient - *first);
            *second += gain2 * (gradient * gradient - *second);
        };
        if self.amsgrad {
            batch.each(|weight, gradient, [first, second, largest]| {
                track(gradient, first, second);
                *largest = largest.fast_max(*second);
                *weight = decayed(*weight) - rate * *first / (largest.sqrt() + eps);
            });
        } else {
            batch.each(|weight, gradient, [first, second]| {
                track(gradient, first, second);
                *weight = decayed(*weight) - rate * *first / (second.sqrt() + eps);
            });
        }
    }
}
