//! What passes between the host and an optimizer plugin.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The value of a plugin's parameter.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(untagged)]
pub enum Setting {
    Boolean(bool),
    Integer(i64),
    Number(f64),
    Text(String),
    Numbers(Vec<f64>),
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
        }
    }

    /// Stored formats have no way to hold other numbers.
    pub fn is_finite(&self) -> bool {
        match self {
            Self::Number(number) => number.is_finite(),
            Self::Numbers(numbers) => numbers.iter().all(|number| number.is_finite()),
            _ => true,
        }
    }

    /// This value as the type of `default`, if it has that type.
    pub fn like(&self, default: &Self) -> Option<Self> {
        match (self, default) {
            (Self::Integer(whole), Self::Number(_)) => Some(Self::Number(*whole as f64)),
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
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum SlotShape {
    Element,
    Row,
}

/// State that an optimizer has the host store beside the weights.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Slot {
    pub name: String,
    pub shape: SlotShape,
    pub initial: f32,
}

impl Slot {
    /// This slot's values for a row of `width` weights.
    pub fn width(&self, width: usize) -> usize {
        match self.shape {
            SlotShape::Element => width,
            SlotShape::Row => 1,
        }
    }
}

/// Whole rows of one parameter, for one call of its optimizer.
#[derive(Clone, Copy, Debug, Default)]
pub struct Batch<'a> {
    /// The weights, then each slot.
    pub columns: &'a [Vec<f32>],
    pub gradients: &'a [f32],
    pub width: usize,
    pub sparse: bool,
    pub step: u64,
    /// The parameter's update count, this update included.
    pub updates: u64,
}
