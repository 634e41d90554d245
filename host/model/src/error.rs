//! Why a user's command has failed, which decides its exit status.

use crate::Refusal;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The input was wrong, and nothing was changed.
    #[error("{0}")]
    BadInput(String),
    #[error("{0}")]
    Failed(String),
}

impl Error {
    pub fn bad_input(error: impl ToString) -> Self {
        Self::BadInput(error.to_string())
    }

    pub fn failed(error: impl ToString) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::failed(error)
    }
}

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        match refusal {
            Refusal::Invalid(reason) => Self::BadInput(reason),
            other => Self::failed(other),
        }
    }
}
