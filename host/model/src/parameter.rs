//! What a table or a dense tensor is.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Content, Element, ParameterId, Refusal, Storage, mix};

/// Values in a slice of a dense tensor. The last slice also takes the remainder, so that none is
/// too small to be worth a message, unless the whole tensor is.
pub const SLICE_VALUES: usize = 8192;

/// The most tables and dense tensors in a job, so that a checkpoint's description fits a message.
pub const MAX_PARAMETERS: usize = 4096;

const MAX_NAME_BYTES: usize = 256;
/// The widest row, since a row must fit one part of a push.
const MAX_DIM: u32 = 65_536;
const MAX_DENSE_VALUES: u64 = 1 << 32;
const MAX_RANK: usize = 16;

/// The values of a row that was never pushed to. They depend only on the job's seed, the table's
/// name and the row's id.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Init {
    /// All zero.
    Zeros,
    /// Normally distributed around zero.
    Normal {
        /// The standard deviation.
        std: f32,
    },
    /// Evenly distributed around zero.
    Uniform {
        /// The largest magnitude.
        bound: f32,
    },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Table { dim: u32, init: Init },
    Dense { shape: Vec<u64> },
}

/// A table or a dense tensor, within the limits above. Its keys are row ids or slice numbers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "Unchecked")]
pub struct Parameter {
    name: String,
    optimizer: String,
    kind: Kind,
    storage: Storage,
    content: Content,
    /// Rises when a new parameter takes the name of one that was dropped.
    generation: u64,
    #[serde(skip)]
    id: ParameterId,
}

#[derive(Deserialize)]
struct Unchecked {
    name: String,
    optimizer: String,
    kind: Kind,
    storage: Storage,
    #[serde(default)]
    content: Content,
    #[serde(default)]
    generation: u64,
}

impl TryFrom<Unchecked> for Parameter {
    type Error = Refusal;

    fn try_from(unchecked: Unchecked) -> Result<Self, Refusal> {
        let Unchecked { name, optimizer, kind, storage, content, generation } = unchecked;
        let parameter = Self::new(&name, &optimizer, kind)?.stored_as(storage)?;
        Ok(parameter.holding(content)?.of_generation(generation))
    }
}

/// How a message names a parameter, and tells it from earlier or later ones of the same name.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ParameterRef {
    pub id: ParameterId,
    pub generation: u64,
}

impl Parameter {
    pub fn check_name(name: &str) -> Result<(), Refusal> {
        // safetensors keeps `__metadata__` for itself, so a tensor of that name has no export.
        if name.is_empty() || name.len() > MAX_NAME_BYTES || name == "__metadata__" {
            return Err(Refusal::Invalid(format!(
                "a parameter's name takes 1 to {MAX_NAME_BYTES} bytes, and cannot be `__metadata__`"
            )));
        }
        Ok(())
    }

    pub fn new(name: &str, optimizer: &str, kind: Kind) -> Result<Self, Refusal> {
        Self::check_name(name)?;
        // An oversized message ends its connection, and would be resent until the time-out.
        if optimizer.len() > MAX_NAME_BYTES {
            return Err(Refusal::Invalid(format!(
                "parameter `{name}`: an optimizer's name takes at most {MAX_NAME_BYTES} bytes"
            )));
        }
        let parameter = Self {
            name: name.into(),
            optimizer: optimizer.into(),
            kind,
            storage: Storage::default(),
            content: Content::Weights,
            generation: 0,
            id: ParameterId::of(name),
        };
        match parameter.kind.flaw() {
            Some(flaw) => Err(parameter.invalid(flaw)),
            None => Ok(parameter),
        }
    }

    pub fn stored_as(self, storage: Storage) -> Result<Self, Refusal> {
        match storage.flaw() {
            Some(flaw) => Err(self.invalid(flaw)),
            None if !self.is_table() && storage != Storage::default() => {
                Err(self.invalid("only a table can choose how it is stored"))
            }
            None => Ok(Self { storage, ..self }),
        }
    }

    pub fn holding(self, content: Content) -> Result<Self, Refusal> {
        let parameter = Self { content, ..self };
        let fits = match content {
            Content::Weights => true,
            Content::Buffer(_) => (1..=MAX_DENSE_VALUES).contains(&(parameter.dense_len() as u64)),
            Content::TrainerStates => {
                parameter.is_table() && parameter.storage == Storage::default()
            }
        };
        if fits { Ok(parameter) } else { Err(parameter.invalid("needs another size or kind")) }
    }

    #[must_use]
    pub fn of_generation(self, generation: u64) -> Self {
        Self { generation, ..self }
    }

    /// The same parameter under another name, and so with another id.
    pub fn renamed(&self, name: &str) -> Result<Self, Refusal> {
        Self::new(name, &self.optimizer, self.kind.clone())?
            .stored_as(self.storage)?
            .holding(self.content)
    }

    /// Whether this is a table, and then a table's row width or a dense tensor's dimensions.
    pub fn shape(&self) -> (bool, Vec<u64>) {
        match &self.kind {
            Kind::Table { dim, .. } => (true, vec![u64::from(*dim)]),
            Kind::Dense { shape } => (false, shape.clone()),
        }
    }

    pub fn storage(&self) -> &Storage {
        &self.storage
    }

    pub fn content(&self) -> Content {
        self.content
    }

    /// Whether the parameter has an optimizer, and only finite values.
    pub fn is_trained(&self) -> bool {
        self.content == Content::Weights
    }

    /// Whether users see the parameter, in an export or a list of parameters.
    pub fn is_of_model(&self) -> bool {
        self.content != Content::TrainerStates
    }

    pub fn element(&self) -> Element {
        match self.content {
            Content::Buffer(element) => element,
            Content::Weights | Content::TrainerStates => Element::Float32,
        }
    }

    pub fn generation(&self) -> u64 {
        self.generation
    }

    #[doc(hidden)]
    pub fn reference(&self) -> ParameterRef {
        ParameterRef { id: self.id(), generation: self.generation }
    }

    /// Describes in words all that the trainers which create this parameter must agree on.
    pub fn describe(&self) -> String {
        match (self.content, &self.kind) {
            (Content::Buffer(element), Kind::Dense { shape }) => {
                format!("a buffer or local parameter of {} and shape {shape:?}", element.name())
            }
            (_, kind) => format!("{kind}{} under optimizer `{}`", self.storage, self.optimizer),
        }
    }

    /// The hidden table in which this table counts the sightings of ids that it has not admitted.
    pub fn candidates(&self) -> Option<Self> {
        let Storage { max_candidates, evict_after, .. } = self.storage;
        let storage = Storage { max_rows: Some(max_candidates), evict_after, ..Storage::default() };
        let kind = Kind::Table { dim: 1, init: Init::Zeros };
        self.candidates_id().map(|id| Self { id, kind, storage, ..self.clone() })
    }

    pub fn candidates_id(&self) -> Option<ParameterId> {
        (self.storage.admit_after > 1).then(|| ParameterId(mix(!self.id.0)))
    }

    /// Whether this is the table of another's [candidates](Self::candidates).
    pub fn is_candidates(&self) -> bool {
        self.id != ParameterId::of(&self.name)
    }

    pub fn id(&self) -> ParameterId {
        self.id
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn optimizer(&self) -> &str {
        &self.optimizer
    }

    pub fn kind(&self) -> &Kind {
        &self.kind
    }

    pub fn is_table(&self) -> bool {
        matches!(self.kind, Kind::Table { .. })
    }

    /// The number of values in a row. Each value of a dense tensor is a row of its own.
    pub fn width(&self) -> usize {
        match self.kind {
            Kind::Table { dim, .. } => dim as usize,
            Kind::Dense { .. } => 1,
        }
    }

    /// The number of `f32` values in a dense tensor; 0 for a table.
    pub fn dense_len(&self) -> usize {
        match &self.kind {
            Kind::Table { .. } => 0,
            Kind::Dense { shape } => {
                let elements = shape.iter().product::<u64>() as usize;
                (elements * self.element().bytes()).div_ceil(size_of::<f32>())
            }
        }
    }

    /// The number of slices in a dense tensor; 0 for a table.
    pub fn slices(&self) -> u64 {
        if self.is_table() { 0 } else { (self.dense_len() / SLICE_VALUES).max(1) as u64 }
    }

    /// Where slice `key`, one of [`Self::slices`], lies in the flattened tensor.
    pub fn slice(&self, key: u64) -> Range<usize> {
        let start = key as usize * SLICE_VALUES;
        start..if key + 1 == self.slices() { self.dense_len() } else { start + SLICE_VALUES }
    }

    /// The number of values that `keys` have in all.
    pub fn values_of(&self, keys: &[u64]) -> usize {
        match self.kind {
            Kind::Table { dim, .. } => keys.len() * dim as usize,
            Kind::Dense { .. } => keys.iter().map(|&key| self.slice(key).len()).sum(),
        }
    }

    /// The number of values in a row, or in the last slice, which is the longest.
    pub fn most_values_of_a_key(&self) -> usize {
        self.values_of(&[self.slices().saturating_sub(1)])
    }

    /// A refusal that names this parameter.
    pub fn invalid(&self, reason: impl fmt::Display) -> Refusal {
        Refusal::Invalid(format!("{self}: {reason}"))
    }
}

impl Kind {
    fn flaw(&self) -> Option<String> {
        match *self {
            Self::Table { dim, .. } if !(1..=MAX_DIM).contains(&dim) => {
                Some(format!("dim must be from 1 to {MAX_DIM}, not {dim}"))
            }
            Self::Table {
                init: Init::Normal { std: scale } | Init::Uniform { bound: scale },
                ..
            } => {
                // The bound keeps the far tail of the normal distribution finite.
                (!(0.0..=1e30).contains(&scale))
                    .then(|| format!("the scale of `init` must be from 0 to 1e30, not {scale}"))
            }
            Self::Table { .. } => None,
            Self::Dense { ref shape } => {
                let len = shape.iter().try_fold(1u64, |len, &side| len.checked_mul(side));
                let fits = len.is_some_and(|len| (1..=MAX_DENSE_VALUES).contains(&len));
                (!fits || shape.len() > MAX_RANK).then(|| {
                    format!("needs 1 to {MAX_DENSE_VALUES} values in at most {MAX_RANK} dimensions")
                })
            }
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Table { dim, init } => write!(f, "a table of dim {dim} with init {init:?}"),
            Self::Dense { shape } => write!(f, "a dense tensor of shape {shape:?}"),
        }
    }
}

impl fmt::Display for Parameter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.content {
            Content::Weights if self.is_table() => write!(f, "table `{}`", self.name),
            Content::Weights => write!(f, "dense tensor `{}`", self.name),
            Content::Buffer(_) => write!(f, "buffer `{}`", self.name),
            Content::TrainerStates => write!(f, "the trainers' own state"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dense(shape: &[u64]) -> Result<Parameter, Refusal> {
        Parameter::new("w", "default", Kind::Dense { shape: shape.to_vec() })
    }

    #[test]
    fn slices_cover_a_tensor_and_hold_at_least_8192_values() {
        for len in [1, 8191, 8192, 16_383, 16_384, 100_000] {
            let tensor = dense(&[len]).unwrap();
            let mut end = 0;
            for slice in (0..tensor.slices()).map(|key| tensor.slice(key)) {
                assert_eq!(slice.start, end);
                assert!(slice.len() >= 8192.min(len as usize) && slice.len() < 16_384);
                end = slice.end;
            }
            assert_eq!(end as u64, len);
        }
    }

    #[test]
    fn impossible_shapes_are_refused() {
        assert_eq!(dense(&[]).unwrap().dense_len(), 1);
        for shape in [&[0][..], &[u64::MAX, 2], &[1; 17], &[1 << 20, 1 << 20]] {
            assert!(dense(shape).unwrap_err().to_string().contains("dense tensor `w`"));
        }
    }
}
