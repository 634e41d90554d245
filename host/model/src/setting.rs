//! What a job file gives a plugin.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

/// The values of a plugin's parameters, by name.
pub type Settings = BTreeMap<String, Setting>;

/// The value of a plugin's parameter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Setting {
    Boolean(bool),
    Integer(i64),
    Number(f64),
    Text(String),
    Numbers(Vec<f64>),
    Texts(Vec<String>),
    Table(BTreeMap<String, String>),
}

impl Setting {
    /// The type, in words.
    pub fn kind(&self) -> &'static str {
        match self {
            Self::Boolean(_) => "true or false",
            Self::Integer(_) => "a whole number",
            Self::Number(_) => "a number",
            Self::Text(_) => "a string",
            Self::Numbers(_) => "a list of numbers",
            Self::Texts(_) => "a list of strings",
            Self::Table(_) => "a table of strings",
        }
    }

    /// Whether all its numbers are finite. The stored formats cannot hold NaN or infinity.
    pub fn is_finite(&self) -> bool {
        match self {
            Self::Number(number) => number.is_finite(),
            Self::Numbers(numbers) => numbers.iter().all(|number| number.is_finite()),
            _ => true,
        }
    }

    /// This value as a [`crate::Tuning`] has it, if it is a flag or numbers.
    pub(crate) fn numbers(&self) -> Option<Vec<f64>> {
        match self {
            Self::Numbers(numbers) => Some(numbers.clone()),
            &Self::Number(number) => Some(vec![number]),
            &Self::Integer(whole) => Some(vec![whole as f64]),
            &Self::Boolean(flag) => Some(vec![flag.into()]),
            _ => None,
        }
    }

    /// Converts the `numbers` of a [`crate::Tuning`] to this setting's type, if they fit it.
    pub fn tuned(&self, numbers: &[f64]) -> Option<Self> {
        let tuned = match (self, numbers) {
            (Self::Numbers(_), _) => Self::Numbers(numbers.to_vec()),
            (Self::Number(_), &[number]) => Self::Number(number),
            (Self::Integer(_), &[number]) if number.fract() == 0.0 => Self::Integer(number as i64),
            (Self::Boolean(_), &[number]) => Self::Boolean(number != 0.0),
            _ => return None,
        };
        tuned.is_finite().then_some(tuned)
    }

    /// Converts this value to the type of `default`, if it fits that type.
    pub fn like(&self, default: &Self) -> Option<Self> {
        match (self, default) {
            (Self::Integer(whole), Self::Number(_)) => Some(Self::Number(*whole as f64)),
            (Self::Numbers(none), Self::Texts(_)) if none.is_empty() => Some(Self::Texts(vec![])),
            _ => (self.kind() == default.kind()).then(|| self.clone()),
        }
    }
}

impl fmt::Display for Setting {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Boolean(value) => value.fmt(f),
            Self::Integer(value) => value.fmt(f),
            Self::Number(value) => write!(f, "{value:?}"),
            Self::Text(value) => write!(f, "{value:?}"),
            Self::Numbers(values) => write!(f, "{values:?}"),
            Self::Texts(values) => write!(f, "{values:?}"),
            Self::Table(entries) => write!(f, "{entries:?}"),
        }
    }
}
