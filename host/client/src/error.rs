//! The client's one error type.

use std::{fmt, io};

use sateen_model::Refusal;
use sateen_model::store::{Conflict, StoreError};

/// Why a call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The call was wrong. It changed nothing, and the client can go on.
    #[error("{0}")]
    Invalid(String),
    /// The job has ended or failed, or no longer accepts this trainer.
    #[error("{0}")]
    Failed(String),
    /// A server lacks the memory for a push, so none of that push is applied anywhere. The trainer
    /// can go on, and rows that are stored can still be updated.
    #[error("{0}")]
    Full(String),
    /// There was no answer within the job's `training.timeout`.
    #[error("{0}")]
    TimedOut(String),
    /// A commit conflicted with the store's entry at `path`, and changed nothing.
    #[error("{path}: {conflict}")]
    Conflict {
        /// The path of the first operation that failed.
        path: String,
        /// Why that operation failed.
        conflict: Conflict,
    },
    /// A commit got no answer, so it may or may not have happened. A read tells which.
    #[error("{0}")]
    InDoubt(String),
    /// A wait was cut short; see [`interruptible`](crate::interruptible). An interrupted push was
    /// not sent. Any other call may still take effect, and all but a commit can be retried.
    #[error("the wait was interrupted")]
    Interrupted,
}

// These are functions, not `From` impls, to keep other crates' types out of the public interface.
impl Error {
    pub(crate) fn refused(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid(message) => Self::Invalid(message),
            Refusal::Full(message) => Self::Full(message),
            other => Self::Failed(other.to_string()),
        }
    }

    pub(crate) fn of_servers(error: sateen_protocol::Error) -> Self {
        match error {
            sateen_protocol::Error::Refused(refusal) => Self::refused(refusal),
            sateen_protocol::Error::TimedOut(message) => Self::TimedOut(message),
            sateen_protocol::Error::Closed => Self::closed(),
        }
    }

    pub(crate) fn store(error: StoreError) -> Self {
        match error {
            StoreError::Invalid(message) => Self::Invalid(message),
            StoreError::Lost(_) | StoreError::Expired => {
                Self::InDoubt(format!("{error}, so the commit may or may not have happened"))
            }
            StoreError::Conflict(..) | StoreError::Failed(_) => Self::Failed(error.to_string()),
        }
    }

    pub(crate) fn unexpected(reply: &impl fmt::Debug) -> Self {
        Self::Failed(format!("the servers gave an answer to another question: {reply:?}"))
    }

    pub(crate) fn io(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }

    pub(crate) fn no_servers() -> Self {
        Self::Invalid(
            "this job has no servers; set `trainer = true` in the group that trains".into(),
        )
    }

    pub(crate) fn closed() -> Self {
        Self::Failed("the connection to the job is closed".into())
    }
}
