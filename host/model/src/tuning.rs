//! Values of an optimizer's parameters that a trainer sends with a step, such as a scheduled rate.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::ParameterId;

/// Overrides of a plugin's parameters, by name. A number is a list of one, and a flag is 0 or 1.
pub type Tuning = BTreeMap<String, Vec<f64>>;

/// The tuning of each table or tensor that has one. Most are equal, so each is stored once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tunings {
    distinct: Vec<Tuning>,
    places: BTreeMap<ParameterId, usize>,
}

impl Tunings {
    pub fn get(&self, parameter: ParameterId) -> Option<&Tuning> {
        self.distinct.get(*self.places.get(&parameter)?)
    }

    pub fn insert(&mut self, parameter: ParameterId, tuning: &Tuning) {
        let place = self.distinct.iter().rposition(|known| known == tuning).unwrap_or_else(|| {
            self.distinct.push(tuning.clone());
            self.distinct.len() - 1
        });
        self.places.insert(parameter, place);
    }
}
