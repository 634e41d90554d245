//! What is asked of the roster, which knows the trainers, their step and their pieces.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{
    Amend, Amendment, Hand, NoteChange, Parameter, ParameterId, Pieces, Progress, PushId, Trainer,
    TrainerId, Tunings, VersionId,
};

/// An idempotent request. The answer is [`Reply::Step`] with the job's step, unless stated below.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Ends a trainer's step, and waits until the mode lets it begin the next. The answer is
    /// [`Reply::Ended`], or [`Reply::Dismissed`] if that was the trainer's last step.
    End(Trainer, Progress),
    /// Waits until an amendment with this share is applied. In sync mode, the amendment closes once
    /// every other trainer has ended the step or amends too, so none reads a half-changed model.
    Amend(Box<Amend>),
    /// Waits until no step or amendment is half applied. The answer is a number that changes
    /// whenever the model does.
    Revision,
    /// The answer is the generation that a parameter of this name has, or would get.
    Generation(String),
    /// The answer is the next generation if the parameter so named was dropped in this step, or 0.
    JustDropped(String),
    /// The answer is [`Reply::Parameters`].
    Parameters,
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
    /// The caller is about to declare this parameter. It is refused if the job has too many, which
    /// no server could tell, since each knows only those that it holds.
    Claim(Parameter),
    /// The caller trains or fills this parameter, which its shards have by now.
    Open(Parameter),
    /// Looks a parameter up for a reader. The answer is [`Reply::Found`]. With `waits`, an unknown
    /// name is answered only once no trainer is left that could open it.
    Find {
        name: String,
        waits: bool,
    },
    /// The answer is the step at which training on the present data began.
    FirstStep,
    /// This request and the next are answered by [`Reply::Note`], with the note's resulting text.
    ReadNote(String),
    ChangeNote(NoteChange),
    /// Drops the set of pieces with this name.
    ForgetPieces(String),

    /// From the master: the answer is [`Reply::Review`].
    Review,
    /// From the master: this incarnation supersedes the trainer's earlier ones, and takes part from
    /// the step in the answer on.
    Admit(Trainer),
    /// From the master: asks a trainer to leave after its step or piece, and waits until it has.
    Dismiss(Trainer),
    /// From the master: the trainer's container has ended. Unless it `leaves`, it will be back.
    Exit {
        trainer: Trainer,
        leaves: bool,
        /// Whether its end of a step that has not closed is taken back. Ranks that restart together
        /// would otherwise go on from different steps, and wait for each other.
        retracts: bool,
    },
    /// From the master: the answer is the new stack's first step, once no earlier step is open.
    Switch(Switch),
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Reply {
    Step(u64),
    Ended {
        step: u64,
        /// The number of the job's last switch of an optimizer.
        switch: u64,
    },
    Parameters(Vec<Parameter>),
    /// Whether the caller should send initial values.
    Turn(bool),
    /// A piece, or `None` if there is no more for the trainer, and the step in which it goes on.
    Piece {
        number: Option<u64>,
        step: u64,
    },
    /// The trainer would have to wait for a piece, while the step could close without its pushes.
    EndStepFirst,
    /// The trainer was scaled away after ending this many steps, and takes no more steps or pieces.
    Dismissed(u64),
    /// The parameter, or else a message that lists the others.
    Found(Result<Box<Parameter>, String>),
    Note(Option<String>),
    Review(Box<Review>),
}

/// How the trainers of a resumed job fit the checkpoint that it began with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Review {
    /// The job's step.
    pub step: u64,
    /// The number of steps that each trainer has ended. It is empty in sync mode.
    pub trainers: Vec<u64>,
    /// The number of amendments that any shard may have, counting one that is under way.
    pub amendments: u64,
    /// The parameters that the checkpoint lacked, and the checkpoint's that nobody has opened.
    pub new: Vec<String>,
    pub unused: Vec<String>,
    /// Why steps are refused: a new and an unused parameter seem to be one under two names.
    pub refusal: Option<String>,
    /// A set of pieces that was asked for, if this run has handed out no piece and had no push.
    /// `None` if a note has changed since: that trainer tracks its own data and needs no check.
    pub finished_pieces: Option<String>,
}

impl Request {
    pub fn is_for_masters(&self) -> bool {
        use Request::{Admit, Dismiss, Exit, Review, Switch};
        matches!(self, Review | Admit(_) | Dismiss(_) | Exit { .. } | Switch(_))
    }
}

impl Reply {
    /// The step that the reply names, or 0.
    pub fn step(&self) -> u64 {
        match self {
            Self::Step(step)
            | Self::Ended { step, .. }
            | Self::Piece { step, .. }
            | Self::Dismissed(step) => *step,
            Self::Review(review) => review.step,
            Self::Turn(_)
            | Self::EndStepFirst
            | Self::Found(_)
            | Self::Note(_)
            | Self::Parameters(_) => 0,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Take {
    pub trainer: Trainer,
    /// Counts this incarnation's requests for pieces.
    pub turn: u64,
    pub pieces: Pieces,
    pub hand: Hand,
    /// Whether the trainer has staged pushes in a step that it has not ended.
    pub has_pushed: bool,
}

/// A change of one optimizer's version: the last of `stack` runs, and the others are fallbacks.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Switch {
    /// The switch's number, which is higher for each later switch.
    pub number: u64,
    pub optimizer: String,
    pub stack: Vec<VersionId>,
}

/// A step that every member has ended, or an amendment before it, for the shards to apply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Closing {
    /// The step's number, from 0.
    pub step: u64,
    /// The trainers whose pushes count, in order.
    pub trainers: Vec<Trainer>,
    /// Those of their pushes that do not.
    pub withdrawn: BTreeSet<PushId>,
    pub pushed: BTreeSet<ParameterId>,
    /// The latest optimizer switch, which a server makes first if it has not yet.
    pub switch: Option<Switch>,
    /// For each parameter, the tuning of the first trainer that pushed to it.
    pub tunings: Tunings,
    /// If there is an amendment, it alone is applied, and the step stays open.
    pub amendment: Option<Amendment>,
}

impl Closing {
    /// Tells this closing from all others of a run.
    pub fn key(&self) -> (u64, Option<u64>) {
        (self.step, self.amendment.as_ref().map(|amendment| amendment.number))
    }
}
