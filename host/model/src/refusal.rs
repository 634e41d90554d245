//! Why a request was not carried out.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Refusal {
    /// The sender should fetch the shard map again and resend.
    #[error("the shard map has changed")]
    StaleMap,
    /// The request is wrong, and changed nothing.
    #[error("{0}")]
    Invalid(String),
    /// The sender, a trainer or a master, has left or was superseded.
    #[error("{0}")]
    Fenced(String),
    /// The server lacks the memory.
    #[error("{0}")]
    Full(String),
    /// The request was valid, but could not be carried out.
    #[error("{0}")]
    Failed(String),
}
