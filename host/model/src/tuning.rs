//! Values of an optimizer's parameters that a trainer sends with a step, such as a scheduled rate.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{ActivePlugin, ParameterId, Setting};

/// Values of a plugin's parameters, by name. A number is a list of one, and a flag is 0 or 1.
pub type Overrides = BTreeMap<String, Vec<f64>>;

/// What a trainer changes of an optimizer's values.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tuning {
    /// They hold for any plugin that has such parameters.
    pub values: Overrides,
    /// They hold only for what they were derived from.
    pub derived: Option<Box<Derived>>,
}

/// Values that a trainer has derived from those of the running plugin.
///
/// A trainer learns of a swap only after the swap's first step, and a rate that suits one plugin
/// can wreck a model under another. So the servers check what each value was derived from.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Derived {
    /// The plugin's name or path.
    pub plugin: String,
    /// By name: the value that the plugin must have, and the one that then replaces it.
    pub replacements: BTreeMap<String, [Vec<f64>; 2]>,
    /// It multiplies an `lr` that is not replaced.
    pub rate_factor: f64,
}

impl From<Overrides> for Tuning {
    fn from(values: Overrides) -> Self {
        Self { values, derived: None }
    }
}

impl Tuning {
    /// Whether it changes nothing.
    pub fn is_empty(&self) -> bool {
        self.values.is_empty() && self.derived.is_none()
    }

    /// About how many bytes it takes in a message.
    pub fn bytes(&self) -> usize {
        let replacements = self.derived.iter().flat_map(|it| &it.replacements);
        let pairs = replacements.flat_map(|(name, pair)| pair.iter().map(move |it| (name, it)));
        let all = self.values.iter().chain(pairs);
        let plugin = self.derived.as_ref().map_or(0, |it| it.plugin.len());
        plugin + all.map(|(name, it)| name.len() + size_of_val(&it[..])).sum::<usize>()
    }

    /// What it comes to under the `running` plugin.
    pub fn overrides(&self, running: &ActivePlugin) -> Overrides {
        let mut all = Overrides::new();
        if let Some(Derived { plugin, replacements, rate_factor }) = self.derived.as_deref() {
            if let Some(Setting::Number(rate)) = running.params.get("lr") {
                all.insert("lr".into(), vec![rate * rate_factor]);
            }
            for (name, [old, new]) in replacements.iter().filter(|_| *plugin == running.plugin) {
                if running.params.get(name).is_some_and(|it| it.tuned(old).as_ref() == Some(it)) {
                    all.insert(name.clone(), new.clone());
                }
            }
        }
        all.extend(self.values.clone());
        all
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
