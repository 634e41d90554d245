//! The job file and its validation, and the folder where a job keeps its state.

mod document;
mod file;
mod home;
mod job;
mod problem;
mod section;
mod stored;
mod token;

pub use file::JobFile;
pub use home::{Home, JobDir, UnknownJob, var};
pub use job::{Checkpoints, Group, Job, MASTER, PluginUse, SERVERS, Servers};
pub use problem::{Problem, Problems, suggest};
pub use stored::{
    ActivePlugin, StoredJob, at_path, read_versioned, write_atomically, write_versioned,
};
pub use token::Token;
