//! A job's application master, and the operations that start, watch and stop one from outside.
//!
//! The planner decides, from what was observed and the time. The executor carries its actions out
//! and decides nothing.

mod control;
mod executor;
mod launch;
mod master;
mod planner;
mod prepare;
mod save;
mod servers;
mod service;
mod status;

pub use control::Control;
pub use executor::run;
pub use prepare::Prepared;
pub use status::{GroupStatus, InstanceState, InstanceStatus, JobState, MasterStatus, Status};

/// The subcommand under which the binary must call [`run`], with the job's name.
pub const MASTER_COMMAND: &str = "master";
/// The subcommand under which the binary must run a server, with the job's name and the instance.
pub const SERVER_COMMAND: &str = "server";

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// Nothing was changed.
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
