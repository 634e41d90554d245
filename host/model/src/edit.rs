//! Edits: changes to parameters that bypass the optimizer.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Parameter, PushId, Trainer, Tuning};

/// What the parts of a push are for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    /// Gradients. In sync mode the tuning is empty, since it is sent with the end of the step.
    Gradient(Tuning),
    Edit(Edit),
}

impl Default for Purpose {
    fn default() -> Self {
        Self::Gradient(Tuning::default())
    }
}

impl Purpose {
    pub fn edit(&self) -> Option<&Edit> {
        match self {
            Self::Gradient(_) => None,
            Self::Edit(edit) => Some(edit),
        }
    }

    /// Whether the push's parts carry values for their keys.
    pub fn has_values(&self) -> bool {
        self.edit().is_none_or(|edit| matches!(edit.action, Action::Assign | Action::SetSlot(_)))
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Edit {
    pub action: Action,
    pub moment: Moment,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Action {
    /// Sets weights. A key that is already stored keeps its optimizer slots.
    Assign,
    Delete,
    /// Sets the optimizer slot of this name. A per-row slot takes the first value of each row.
    SetSlot(String),
    /// Sets the parameter's update count. The part has no keys.
    SetUpdates(u64),
}

/// When an edit is applied in sync mode. In the other modes, every edit is applied on arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Moment {
    /// With its trainer's next [`Amendment`], or not at all.
    Amendment,
    BeforeGradients,
    AfterGradients,
}

/// One trainer's share of an [`Amendment`].
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Amend {
    pub trainer: Trainer,
    /// The request's number among this incarnation's amendment requests, from 1.
    pub turn: u64,
    /// The sequence numbers of the share's edits, so a late duplicate of an earlier one is ignored.
    pub pushes: Range<u64>,
    pub dropped: Option<Parameter>,
}

/// Edits that are applied between two steps. Like a step, they count on every shard or on none.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Amendment {
    /// Counts the model's amendments, from 1.
    pub number: u64,
    pub shares: Vec<Amend>,
}

impl Amendment {
    pub fn includes(&self, id: PushId) -> bool {
        self.shares.iter().any(|it| it.trainer == id.trainer && it.pushes.contains(&id.sequence))
    }

    /// Whether this push is from a trainer with a share, or from an earlier incarnation of one.
    pub fn supersedes(&self, id: PushId) -> bool {
        let is_of = |it: &Amend| it.trainer.id == id.trainer.id && id.trainer <= it.trainer;
        self.shares.iter().any(is_of)
    }

    pub fn dropped(&self) -> impl Iterator<Item = &Parameter> {
        self.shares.iter().filter_map(|share| share.dropped.as_ref())
    }
}

impl Action {
    /// The highest count that [`Self::SetUpdates`] can set, which leaves room for more updates.
    pub const MAX_UPDATES: u64 = 1 << 53;
}
