//! What a parameter's values stand for.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Content {
    /// Finite numbers, which an optimizer trains.
    #[default]
    Weights,
    /// A dense tensor that trainers assign. Its bytes are packed four to each `f32` value.
    Buffer(Element),
    /// The bytes that trainers keep for their own restarts. They are no part of the model.
    TrainerStates,
}

/// The type of a buffer's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[allow(missing_docs, reason = "the names are those of NumPy and PyTorch")]
pub enum Element {
    Bool,
    Uint8,
    Int8,
    Int16,
    Int32,
    Int64,
    Float32,
    Float64,
}

impl Element {
    /// Every type.
    pub const ALL: [Self; 8] = {
        use Element::*;
        [Bool, Uint8, Int8, Int16, Int32, Int64, Float32, Float64]
    };

    /// The size of one element.
    pub fn bytes(self) -> usize {
        match self {
            Self::Bool | Self::Uint8 | Self::Int8 => 1,
            Self::Int16 => 2,
            Self::Int32 | Self::Float32 => 4,
            Self::Int64 | Self::Float64 => 8,
        }
    }

    /// The type's name in NumPy and PyTorch.
    pub fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}
