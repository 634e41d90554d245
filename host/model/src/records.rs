//! The form in which a master's state is stored.

use std::collections::BTreeMap;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Result;
use serde_json::value::{RawValue, to_raw_value};

/// JSON values by name.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Records(BTreeMap<String, Box<RawValue>>);

impl Records {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn put(&mut self, name: impl Into<String>, value: &impl Serialize) -> Result<()> {
        self.0.insert(name.into(), to_raw_value(value)?);
        Ok(())
    }

    /// A missing record is read as `null`.
    pub fn get<T: DeserializeOwned>(&self, name: &str) -> Result<T> {
        serde_json::from_str(self.0.get(name).map_or("null", |value| value.get()))
            .map_err(|error| serde::de::Error::custom(format!("record `{name}`: {error}")))
    }

    /// The records whose names begin with `prefix`, keyed by the rest of their names.
    pub fn all<K: std::str::FromStr + Ord, T: DeserializeOwned>(
        &self,
        prefix: &str,
    ) -> Result<BTreeMap<K, T>> {
        let named =
            self.0.keys().filter_map(|name| Some((name.strip_prefix(prefix)?.parse().ok()?, name)));
        named.map(|(key, name)| Ok((key, self.get(name)?))).collect()
    }

    /// The changes that turn `old` into these records. A removed record has no value.
    pub fn since<'a>(&'a self, old: &'a Self) -> BTreeMap<&'a String, Option<&'a RawValue>> {
        let gone = old.0.keys().filter(|name| !self.0.contains_key(*name));
        let all = self.0.iter().map(|(name, value)| (name, Some(&**value)));
        let new =
            all.filter(|(name, new)| old.0.get(*name).map(|it| it.get()) != new.map(RawValue::get));
        gone.map(|name| (name, None)).chain(new).collect()
    }

    /// Applies the JSON of a result of [`Self::since`].
    pub fn change(&mut self, json: &[u8]) -> Result<()> {
        let change: BTreeMap<String, Option<Box<RawValue>>> = serde_json::from_slice(json)?;
        for (name, value) in change {
            match value {
                Some(value) => self.0.insert(name, value),
                None => self.0.remove(&name),
            };
        }
        Ok(())
    }
}
