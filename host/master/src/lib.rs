//! A job's application master, and the operations that start, watch and stop one from outside.
//!
//! The planner decides, from what was observed and the time. The executor carries its actions out
//! and decides nothing. Both keep their state in the coordination store, for the next master.

mod book;
mod commands;
mod control;
mod events;
mod executor;
mod fault;
mod filling;
mod fleet;
mod handlers;
mod heartbeats;
mod history;
mod last_save;
mod launch;
mod levels;
mod links;
mod master;
mod masterless;
mod measure;
mod memory;
mod pairs;
mod periodic;
mod planner;
mod policies;
mod prepare;
mod process;
mod registry;
mod remote;
mod reserve;
mod resume;
mod review;
mod rewind;
mod save;
mod service;
mod shadow;
mod staging;
mod status;
mod stopping;
mod stores;
mod swap;
mod switch;

pub use control::Control;
pub use events::{Event, Recorded, Shortage};
pub use history::Sample;
pub use launch::master_launch;
pub use prepare::Prepared;
pub use process::{Parting, Role, run};
pub use resume::Resume;
pub use status::{
    Activity, EndpointStatus, GroupStatus, Holding, InstanceState, InstanceStatus, JobState,
    MasterStatus, NodeStatus, PendingStatus, PluginUsage, ShardStatus, ShardsStatus, Status,
};

/// The subcommand under which the binary must call [`run`], with the job's name, the slot, and
/// perhaps `--rescue`.
pub const MASTER_COMMAND: &str = "master";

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

impl From<sateen_model::Refusal> for Error {
    fn from(refusal: sateen_model::Refusal) -> Self {
        match refusal {
            sateen_model::Refusal::Invalid(reason) => Self::BadInput(reason),
            other => Self::failed(other),
        }
    }
}
