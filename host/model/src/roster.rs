//! What is asked of the roster, which knows the trainers, their step and their pieces.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::{
    Amend, Amendment, NoteChange, Parameter, ParameterId, Pieces, Progress, Trainer, TrainerId,
    Tunings, VersionId,
};

/// Each can be repeated. Its answer is [`Reply::Step`] with the job's step, unless it names another.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Request {
    /// Ends a trainer's step, and waits until the mode lets it begin the next. The answer is
    /// [`Reply::Ended`], or [`Reply::Dismissed`] if that was its last.
    End(Trainer, Progress),
    /// Waits until an amendment with this share is applied. In sync mode, it is closed once every
    /// other trainer has ended the step or amends too, so that none reads a half-changed model.
    Amend(Box<Amend>),
    /// Waits until no step or amendment is half applied. The answer is a number that changes
    /// whenever the model does.
    Revision,
    /// The answer is the generation that a parameter of this name has, or would get.
    Generation(String),
    /// The answer is the generation after the one of this name that was dropped in this step, or 0.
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
    /// The caller trains or fills this parameter, which every shard has by now.
    Open(Parameter),
    /// Looks a parameter up for a reader. The answer is [`Reply::Found`]. If it `waits`, an unknown
    /// name is answered only once no trainer is left that could open it.
    Find {
        name: String,
        waits: bool,
    },
    /// The answer is the step at which the present data began.
    FirstStep,
    /// The answer to each of these two is [`Reply::Note`], with the text that stands afterwards.
    ReadNote(String),
    ChangeNote(NoteChange),
    /// Drops the set of pieces with this name.
    ForgetPieces(String),

    /// From the master: the answer is [`Reply::Review`].
    Review,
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
    /// With the step in which the trainer goes on. `None` if there is no more for it.
    Piece {
        number: Option<u64>,
        step: u64,
    },
    /// It would have to wait, and the step could close without its pushes meanwhile.
    EndStepFirst,
    /// It was scaled away, and takes no more steps or pieces. With the steps that it has ended.
    Dismissed(u64),
    /// The parameter, or else a message that lists the others.
    Found(Result<Box<Parameter>, String>),
    Note(Option<String>),
    Review(Box<Review>),
}

/// How the trainers of a resumed job fit the checkpoint that it began with.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Review {
    /// The job's.
    pub step: u64,
    /// The steps that each trainer has ended. It is empty in sync mode.
    pub trainers: Vec<u64>,
    /// The amendments that any shard may have.
    pub amendments: u64,
    /// The parameters that the checkpoint lacked, and those of its own that nobody has opened.
    pub new: Vec<String>,
    pub unused: Vec<String>,
    /// Why no step can count: some of those seem to be one parameter under two names.
    pub refusal: Option<String>,
    /// A set of pieces that was asked for, if this run has had no piece and no push. A trainer that
    /// has changed a note since then keeps its own record of its data, and needs no such check.
    pub finished_pieces: Option<String>,
}

impl Reply {
    /// The one that it names.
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

/// A step that every member has ended, or an amendment before it, for the shards to apply.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Closing {
    /// From 0.
    pub step: u64,
    /// Those whose pushes count, in order.
    pub trainers: Vec<Trainer>,
    pub pushed: BTreeSet<ParameterId>,
    /// The latest, which a server makes first if it has not yet.
    pub switch: Option<Switch>,
    /// Each parameter has that of the first trainer that pushed to it.
    pub tunings: Tunings,
    /// If there is one, it alone is applied, and the step stays open.
    pub amendment: Option<Amendment>,
}

impl Closing {
    /// Tells it from all other closings of a run.
    pub fn key(&self) -> (u64, Option<u64>) {
        (self.step, self.amendment.as_ref().map(|amendment| amendment.number))
    }
}
