//! Reads a job file, and says what is wrong with it and where. docs/job-file.md explains each key.

mod document;
mod keys;
mod script;
mod section;

pub use keys::JobFile;
pub use script::{ScriptJob, Source};
pub use section::parse_setting;

#[cfg(test)]
mod properties;
