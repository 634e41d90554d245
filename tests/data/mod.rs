//! Parameters on the servers, and in checkpoints.

pub(crate) mod checkpoints;
pub(crate) mod export;
pub(crate) mod increments;
pub(crate) mod keeping;
mod looking_ahead;
pub(crate) mod memory;
pub(crate) mod memory_counting;
pub(crate) mod parameters;
pub(crate) mod protocol;
pub(crate) mod resumes;
pub(crate) mod rows;
pub(crate) mod tables;
pub(crate) mod tuning;
