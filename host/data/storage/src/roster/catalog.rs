//! The job's parameters by name, and how they differ from those of the checkpoint that it resumed.

use std::collections::{BTreeMap, BTreeSet};

use sateen_model::{Dropped, MAX_PARAMETERS, Parameter, Refusal};
use serde::{Deserialize, Serialize};

/// A message names this many parameters, or pairs of them, and counts the rest.
const LISTED: usize = 12;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Catalog {
    all: BTreeMap<String, Parameter>,
    /// The names that shards may have, but that nobody has opened yet.
    claimed: BTreeSet<String>,
    /// Whether the job resumed a checkpoint. Only then are `new` and `unused` kept.
    is_resumed: bool,
    pub(super) new: BTreeSet<String>,
    pub(super) unused: BTreeSet<String>,
    /// The last time that each name was dropped.
    pub(super) dropped: BTreeMap<String, Dropped>,
}

impl Catalog {
    /// Lists `stored`, which the shards already have. If `is_resumed`, an earlier run made them.
    pub(super) fn with_stored(self, stored: Vec<Parameter>, is_resumed: bool) -> Self {
        let all = BTreeMap::from_iter(stored.into_iter().map(|it| (it.name().to_owned(), it)));
        let unused = all.values().filter(|it| is_resumed && it.is_of_model());
        let unused = unused.map(|it| it.name().to_owned()).collect();
        Self { all, is_resumed, unused, ..self }
    }

    /// Counts `parameter` against the job's limit. Returns whether the catalog changed.
    pub(super) fn claim(&mut self, parameter: &Parameter) -> Result<bool, Refusal> {
        let name = parameter.name();
        if self.all.contains_key(name) || self.claimed.contains(name) {
            return Ok(false);
        }
        if self.all.len() + self.claimed.len() >= MAX_PARAMETERS {
            let limit = format!("a job can have at most {MAX_PARAMETERS} parameters");
            return Err(parameter.invalid(limit));
        }
        Ok(self.claimed.insert(name.into()))
    }

    /// Records that `parameter` was opened. Returns whether the catalog changed.
    pub(super) fn open(&mut self, parameter: &Parameter) -> bool {
        let name = parameter.name();
        if parameter.generation() < self.generation(name) {
            return false;
        }
        if self.all.contains_key(name) || self.all.len() >= MAX_PARAMETERS {
            return self.unused.remove(name);
        }
        self.claimed.remove(name);
        self.all.insert(name.into(), parameter.clone());
        self.new.extend((self.is_resumed && parameter.is_of_model()).then(|| name.into()));
        true
    }

    /// Records that `parameter` was dropped in `step`. Returns false if it is gone already.
    pub(super) fn remove(&mut self, parameter: &Parameter, step: u64) -> bool {
        let name = parameter.name();
        if self.get(name) != Some(parameter) {
            return false;
        }
        self.all.remove(name);
        self.new.remove(name);
        self.unused.remove(name);
        self.dropped.insert(name.into(), Dropped { generation: parameter.generation(), step });
        true
    }

    pub(super) fn generation(&self, name: &str) -> u64 {
        let next = self.dropped.get(name).map(|it| it.generation.saturating_add(1));
        self.get(name).map(Parameter::generation).or(next).unwrap_or(0)
    }

    /// The answer to [`sateen_model::Request::JustDropped`].
    pub(super) fn just_dropped(&self, name: &str, step: u64) -> u64 {
        let dropped = self.dropped.get(name).filter(|it| it.step == step);
        dropped.map_or(0, |it| it.generation.saturating_add(1))
    }

    pub(super) fn list(&self) -> Vec<Parameter> {
        self.all.values().filter(|it| it.is_of_model()).cloned().collect()
    }

    pub(super) fn get(&self, name: &str) -> Option<&Parameter> {
        self.all.get(name)
    }

    /// The error message for a reader that asks for an unknown parameter.
    pub(super) fn unknown(&self, name: &str) -> String {
        let mut others =
            Vec::from_iter(self.all.values().filter(|it| it.is_of_model()).map(Parameter::name));
        others.sort_by_cached_key(|other| strsim::damerau_levenshtein(name, other));
        let known = match others.len() {
            0 => "it has no parameter yet".into(),
            _ => format!("it has {}", list(others.iter().map(|it| format!("`{it}`")), ", ")),
        };
        format!("the job has no parameter `{name}`, and a reader creates none; {known}")
    }

    /// A message about the new parameters that have the shape of an unused one. Such a parameter
    /// has most likely been renamed, and would silently start from its initial values.
    pub(super) fn likely_renames(&self) -> Option<String> {
        if self.new.is_empty() || self.unused.is_empty() {
            return None;
        }
        let mut unused = BTreeMap::<_, Vec<&String>>::new();
        for name in &self.unused {
            unused.entry(self.get(name)?.shape()).or_default().push(name);
        }
        let pair = |new: &String| {
            let alike = unused.get_mut(&self.get(new)?.shape())?;
            // A wrapper changes the beginning of a name, so the end tells most.
            let shared_end = |old: &str| {
                old.bytes().rev().zip(new.bytes().rev()).take_while(|(a, b)| a == b).count()
            };
            let place = (0..alike.len()).rev().max_by_key(|&place| shared_end(alike[place]))?;
            Some((alike.remove(place).clone(), new.clone()))
        };
        let pairs = Vec::from_iter(self.new.iter().filter_map(pair));
        let (old, new) = pairs.first()?;
        let renames = list(pairs.iter().map(|(old, new)| format!("--rename {old}={new}")), " ");
        Some(format!(
            "{} is new, while the checkpoint's `{old}` has the same shape and is not used. If it was \
             renamed, run the job with `{renames}`, where a closing * stands for the rest of a name. \
             Otherwise leave the old one out with `--drop {old}`, or keep it by opening it before the \
             first step. These pairs are a guess from the shapes, so check each. Where numbered layers \
             have moved up, rename all of them",
            self.get(new)?
        ))
    }
}

fn list(items: impl ExactSizeIterator<Item = String>, between: &str) -> String {
    let more = items.len().saturating_sub(LISTED);
    let listed = Vec::from_iter(items.take(LISTED)).join(between);
    if more == 0 { listed } else { format!("{listed} and {more} more") }
}
