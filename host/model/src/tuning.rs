//! Values of an optimizer's parameters that a trainer sends with a step, such as a scheduled rate.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{ActivePlugin, ParameterId};

/// Values of a plugin's parameters, by name. A number is a list of one, and a flag is 0 or 1.
pub type Overrides = BTreeMap<String, Vec<f64>>;

/// What a trainer changes of an optimizer's values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    /// They hold for any plugin that has such parameters.
    pub values: Overrides,
    /// What the gradients' parameter group has in the trainer's own optimizer.
    pub local: Option<Box<LocalGroup>>,
}

/// A parameter group of a trainer's own optimizer, whose values a table's rows follow.
///
/// The servers decide which values the rows take. A trainer learns of a swap only after the swap's
/// first step, and one step at another plugin's rate can wreck a model.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LocalGroup {
    /// The name of the plugin with that optimizer's algorithm.
    pub plugin: String,
    /// The group's present values.
    pub now: Overrides,
    /// Those with which it began, where they differ.
    pub first: Overrides,
    /// Those with which its optimizer was made, where they differ from the present ones.
    pub defaults: Overrides,
}

impl LocalGroup {
    /// The values that mean the same for rows as for dense tensors, and need no further slot.
    const PORTABLE: [&str; 5] = ["lr", "lr_decay", "eps", "betas", "alpha"];

    /// What the rows take in place of the `running` plugin's value of `name`.
    fn replacement(&self, running: &ActivePlugin, name: &str) -> Option<Vec<f64>> {
        let (own, now) = (running.params[name].numbers()?, self.now.get(name)?);
        let [first, default] = [&self.first, &self.defaults].map(|it| it.get(name).unwrap_or(now));
        let is_alike = self.plugin == running.plugin;
        // A default that nobody wrote can equal the job's value by chance: 0, or a rate of 0.001.
        let default_counts = own != [0.0] && (is_alike || name != "lr");
        let is_shared = is_close(first, &own) || (default_counts && is_close(default, &own));
        let is_left_out = is_alike && running.defaulted.contains(name);
        // Where a plugin decays the rows by default, the trainer says by how much.
        let is_portable =
            Self::PORTABLE.contains(&name) || (name == "weight_decay" && own != [0.0]);
        let new = if is_shared || (is_left_out && is_portable) {
            now.clone()
        } else if let ("lr", &[own], &[now], &[first]) = (name, &own[..], &now[..], &first[..]) {
            vec![match first {
                0.0 if is_alike || now == 0.0 => now,
                0.0 => own,
                _ => own * now / first,
            }]
        } else {
            return None;
        };
        (!is_close(&new, &own)).then_some(new)
    }
}

/// A value that has been through `f32` is still the same.
fn is_close(ours: &[f64], theirs: &[f64]) -> bool {
    ours.len() == theirs.len()
        && ours.iter().zip(theirs).all(|(a, b)| (a - b).abs() <= 1e-6 * b.abs())
}

impl From<Overrides> for Tuning {
    fn from(values: Overrides) -> Self {
        Self { values, local: None }
    }
}

impl Tuning {
    /// Whether it changes nothing.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty() && self.local.is_none()
    }

    /// About how many bytes it takes in a message.
    pub fn bytes(&self) -> usize {
        let groups = self.local.iter().flat_map(|it| [&it.now, &it.first, &it.defaults]);
        let all = groups.chain([&self.values]).flatten();
        let plugin = self.local.as_ref().map_or(0, |it| it.plugin.len());
        plugin + all.map(|(name, it)| name.len() + size_of_val(&it[..])).sum::<usize>()
    }

    /// What it comes to under the `running` plugin.
    pub fn overrides(&self, running: &ActivePlugin) -> Overrides {
        let taken = running.params.keys().filter_map(|name| {
            Some((name.clone(), self.local.as_ref()?.replacement(running, name)?))
        });
        taken.chain(self.values.clone()).collect()
    }
}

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
