//! An author's optimizer, with what the SDK adds to every one: a schedule and clipping.

use std::cell::RefCell;

use crate::params::Value;
use crate::schedule::{self, Schedule};
use crate::{Batch, Optimizer, Params, Slot};

const CLIP_VALUE: &str = "clip_value";

pub(crate) struct Running<T> {
    /// With the factor of the rate that it was made for.
    plugin: RefCell<(T, f64)>,
    /// With the place of `lr` in `values`.
    schedule: Option<(Schedule, usize)>,
    /// Of the plugin's own parameters.
    values: Vec<Value>,
    clip: f32,
}

impl<T: Optimizer> Running<T> {
    /// A plugin that has declared one of the added names keeps it, and goes without that feature.
    pub(crate) fn new(params: &mut Params) -> Self {
        let plugin = T::new(params);
        let values = params.values();
        let rate = params.place_of("lr").filter(|&place| {
            matches!(values[place], Value::Number(_))
                && schedule::NAMES.iter().all(|name| params.place_of(name).is_none())
        });
        let schedule = rate.and_then(|place| Some((Schedule::read(params)?, place)));
        let clip = match params.place_of(CLIP_VALUE) {
            Some(_) => 0.0,
            None => params.float(CLIP_VALUE, 0.0, 0.0.., "Largest size of a gradient; 0 for any"),
        };
        Self { plugin: RefCell::new((plugin, 1.0)), schedule, values, clip }
    }

    pub(crate) fn slots(&self) -> Vec<Slot> {
        self.plugin.borrow().0.slots()
    }

    pub(crate) fn update(&self, batch: &mut Batch) {
        let (plugin, made_for) = &mut *self.plugin.borrow_mut();
        if let Some((schedule, place)) = &self.schedule {
            let factor = schedule.factor(batch.step);
            if factor != *made_for {
                let mut values = self.values.clone();
                if let Value::Number(rate) = &mut values[*place] {
                    *rate *= factor;
                }
                (*plugin, *made_for) = (T::new(&mut Params::given(values)), factor);
            }
        }
        if self.clip > 0.0 {
            let (least, most) = (-self.clip, self.clip);
            batch.gradients.iter_mut().for_each(|it| *it = it.clamp(least, most));
        }
        plugin.update(batch);
    }
}
