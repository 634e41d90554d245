//! What is asked of the roster, which knows the trainers, their step and their pieces.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{ParameterId, Pieces, Progress, Trainer, TrainerId, VersionId};

/// Each can be repeated. Its answer is [`Reply::Step`] with the job's step, unless it names another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Ends a trainer's step, and waits until the mode lets it begin the next. If that was
    /// its last, the answer is [`Reply::Dismissed`].
    End(Trainer, Progress),
    /// No later step waits for this trainer.
    Finish(Trainer),
    /// Waits for a piece. The answer is [`Reply::Piece`], [`Reply::EndStepFirst`] or
    /// [`Reply::Dismissed`].
    Take(Take),
    /// Waits until a dense tensor has its initial values, or the caller should send them.
    /// The answer is [`Reply::Turn`].
    AwaitTurn(ParameterId, Option<TrainerId>),
    Initialized(ParameterId),
    /// Waits until the job has reached this step, or no trainer is left.
    AwaitStep(u64),

    /// From the master: this incarnation supersedes the others, and is a member from the step in
    /// the answer on.
    Admit(Trainer),
    /// From the master: asks a trainer to leave at the end of its step or piece, and waits for that.
    Dismiss(Trainer),
    /// From the master: its container has ended. Unless it `leaves`, it will be back.
    Exit {
        trainer: Trainer,
        leaves: bool,
    },
    /// From the master: the answer is the first step of the new stack. No earlier one is under way.
    Switch(Switch),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Reply {
    Step(u64),
    /// Whether the caller should send initial values.
    Turn(bool),
    /// With the step in which the trainer goes on. `None` if there is no more for it.
    Piece {
        number: Option<u64>,
        step: u64,
    },
    /// It would have to wait, and the step could close without its pushes meanwhile.
    EndStepFirst,
    /// It was scaled away, and takes no more steps or pieces. With the steps that it has ended.
    Dismissed(u64),
}

impl Reply {
    /// The one that it names.
    pub fn step(self) -> u64 {
        match self {
            Self::Step(step) | Self::Piece { step, .. } | Self::Dismissed(step) => step,
            Self::Turn(_) | Self::EndStepFirst => 0,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Take {
    pub trainer: Trainer,
    /// Counts this incarnation's requests for pieces.
    pub turn: u64,
    pub pieces: Pieces,
    /// The one that it moves on from.
    pub done: Option<u64>,
    /// It has staged pushes in a step that it has not ended.
    pub has_pushed: bool,
}

/// One optimizer goes on with the last of `stack`, and the others can take over.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Switch {
    /// A later switch has a higher one.
    pub number: u64,
    pub optimizer: String,
    pub stack: Vec<VersionId>,
}

/// A step that every member has ended, for the shards to apply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Closing {
    /// From 0.
    pub step: u64,
    /// Those whose pushes count, in order.
    pub trainers: Vec<Trainer>,
    pub pushed: BTreeSet<ParameterId>,
    /// The latest, which a server makes first if it has not yet.
    pub switch: Option<Switch>,
}
