//! What a plugin's author needs: a new project, its component, and checks that need no job.

mod checks;
mod component;
mod project;

pub use checks::{Check, check};
pub use component::build;
pub use project::create;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing was changed.
    #[error("{0}")]
    BadInput(String),
    #[error("{0}")]
    Failed(String),
}

impl From<std::io::Error> for Error {
    fn from(error: std::io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}
