//! The learning rate, as a function of the job's step.

use std::f64::consts::PI;

use crate::Params;

pub(crate) const NAMES: [&str; 5] =
    ["schedule", "schedule_start", "warmup_steps", "decay_steps", "decay_factor"];

pub(crate) struct Schedule {
    decay: Decay,
    start: u64,
    warmup_steps: u64,
    decay_steps: u64,
    decay_factor: f64,
}

#[derive(PartialEq)]
enum Decay {
    None,
    Step,
    Cosine,
}

impl Schedule {
    /// `None` if the rate is constant.
    pub(crate) fn read(params: &mut Params) -> Option<Self> {
        let kind =
            params.text("schedule", "constant", r#"Of `lr`: "constant", "step" or "cosine""#);
        let mut steps = |name, help| params.integer(name, 0, 0.., help) as u64;
        let start = steps("schedule_start", "The job's step at which warm-up and decay begin");
        let warmup_steps = steps("warmup_steps", "Steps in which the rate rises evenly to `lr`");
        let decay_steps = steps("decay_steps", "After warm-up, between two drops or of the cosine");
        let factor = params.number(
            "decay_factor",
            0.1,
            0.0..=1.0,
            "Share of the rate that each drop, or the whole cosine, leaves",
        );
        let decay = match kind.as_str() {
            "step" => Decay::Step,
            "cosine" => Decay::Cosine,
            "constant" => Decay::None,
            _ => {
                params.refuse("schedule", r#"must be "constant", "step" or "cosine""#);
                Decay::None
            }
        };
        if decay != Decay::None && decay_steps == 0 {
            params.refuse("decay_steps", &format!("must be above 0 for the schedule \"{kind}\""));
        }
        let is_constant = decay == Decay::None && warmup_steps == 0;
        (!is_constant).then_some(Self {
            decay,
            start,
            warmup_steps,
            decay_steps,
            decay_factor: factor,
        })
    }

    /// What `lr` is multiplied by in `step`.
    pub(crate) fn factor(&self, step: u64) -> f64 {
        let step = step.saturating_sub(self.start);
        let Some(step) = step.checked_sub(self.warmup_steps) else {
            return (step + 1) as f64 / self.warmup_steps as f64;
        };
        match self.decay {
            Decay::None => 1.0,
            Decay::Step => self.decay_factor.powf((step / self.decay_steps) as f64),
            Decay::Cosine => {
                let angle = PI * step.min(self.decay_steps) as f64 / self.decay_steps as f64;
                self.decay_factor + (1.0 - self.decay_factor) * (1.0 + angle.cos()) / 2.0
            }
        }
    }
}
