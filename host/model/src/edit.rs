//! Changes to parameters that no optimizer makes.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::{Parameter, PushId, Trainer, Tuning};

/// What the parts of a push are for.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Purpose {
    /// In sync mode the tuning is empty, since the step's end names it.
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

    /// Whether a part has values for its keys.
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
    /// Sets weights. A key that is stored keeps its slots.
    Assign,
    Delete,
    /// Sets the slot of this name. A slot with one value for a row takes the row's first.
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
    /// Counts this incarnation's requests, from 1.
    pub turn: u64,
    /// The sequence numbers of its edits. So a late copy of an earlier edit does not count again.
    pub pushes: Range<u64>,
    pub dropped: Option<Parameter>,
}

/// Edits that all shards apply between two steps. As a step does, it counts everywhere or nowhere.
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

    /// Whether this push is from one of its trainers, or from an earlier incarnation of one.
    pub fn supersedes(&self, id: PushId) -> bool {
        let is_of = |it: &Amend| it.trainer.id == id.trainer.id && id.trainer <= it.trainer;
        self.shares.iter().any(is_of)
    }

    pub fn dropped(&self) -> impl Iterator<Item = &Parameter> {
        self.shares.iter().filter_map(|share| share.dropped.as_ref())
    }
}

impl Action {
    /// The highest count that [`Self::SetUpdates`] can set, which leaves room to count on.
    pub const MAX_UPDATES: u64 = 1 << 53;
}
