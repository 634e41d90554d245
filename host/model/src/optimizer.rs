//! What passes between the host and an optimizer plugin.

use serde::{Deserialize, Serialize};

use crate::{ActivePlugin, Tuning, VersionId};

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
    /// Whether this slot can carry over the values that another optimizer has left in `other`.
    pub fn is_like(&self, other: &Self) -> bool {
        self.name == other.name && self.shape == other.shape
    }

    /// The number of this slot's values for a row of `width` weights.
    pub fn width(&self, width: usize) -> usize {
        match self.shape {
            SlotShape::Element => width,
            SlotShape::Row => 1,
        }
    }
}

/// A slot's identity across swaps: the version that introduced it, and its index in that version.
pub type SlotId = (VersionId, usize);

/// The slots that one version of an optimizer stores.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Layout {
    pub version: VersionId,
    pub slots: Vec<Slot>,
    pub ids: Vec<SlotId>,
    /// The version with which the update count began: the last one that had a fresh slot.
    pub origin: VersionId,
}

impl Layout {
    /// The layout of `version`, which carries over each slot of `after` that is like its own.
    pub fn new(version: VersionId, slots: Vec<Slot>, after: Option<&Self>) -> Self {
        let carried = |slot: &Slot| {
            let after = after?;
            after.ids.get(after.slots.iter().position(|old| old.is_like(slot))?).copied()
        };
        let ids = slots.iter().enumerate();
        let ids = Vec::from_iter(ids.map(|(place, it)| carried(it).unwrap_or((version, place))));
        let origin = after.filter(|_| ids.iter().all(|id| id.0 != version)).map(|it| it.origin);
        Self { version, slots, ids, origin: origin.unwrap_or(version) }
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
    /// Values that override the optimizer's configured parameters for this batch.
    pub tuning: Option<&'a Tuning>,
}

/// One thread's instance of one version of an optimizer.
pub trait Optimizer: Send {
    /// Computes the batch's new weights and slots. An error says what the optimizer did wrong.
    fn update(&mut self, batch: &Batch<'_>) -> Result<Updated<'_>, String>;

    /// Returns the optimizer's plugin with its values under `tuning`, or else why it cannot run so.
    fn plugin(&mut self, _tuning: &Tuning) -> Result<ActivePlugin, String> {
        Ok(ActivePlugin::default())
    }
}

/// An optimizer's result for a batch.
#[derive(Debug)]
pub struct Updated<'a> {
    /// The new weights and slots: finite, and as long as the batch's. The caller may swap them out.
    pub columns: &'a mut [Vec<f32>],
    /// The number of rows left unchanged, because their values were too large to compute with.
    pub left_out: usize,
}
