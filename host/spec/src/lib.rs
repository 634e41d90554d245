//! The job file and its validation, and the folder where a job keeps its state.

mod checkpoints;
mod credentials;
mod document;
mod durable;
mod file;
mod home;
mod job;
mod journal;
mod kubernetes;
mod plugins;
mod problem;
mod secrets;
mod section;
mod stored;
mod text;
mod token;
mod versions;

pub use checkpoints::{Checkpoints, Period};
pub use credentials::{Certificates, Credentials};
pub use document::parse_setting;
pub use durable::{folder_of, replace_with};
pub use file::JobFile;
pub use home::{Home, JobDir, UnknownJob, var};
pub use job::{
    Condition, Coordination, DEFAULT, Ensemble, Group, Job, MASTER, MAX_CONTAINERS, MAX_INSTANCES,
    Needs, PluginUse, Readiness, SERVER_COMMAND, SERVERS, SecretSource, Servers,
};
pub use journal::{JournalReader, JournalWriter, Rotation, timestamp};
pub use kubernetes::{Kubernetes, VOLUME};
pub use plugins::{ActivePlugin, Plugins, Role};
pub use problem::{Problem, Problems, choices, suggest};
pub use secrets::{Hidden, Secrets};
pub use section::{LONGEST_TIME, NAME_RULE, is_name};
pub use stored::{StoredJob, at_path, read_versioned, write_atomically, write_versioned};
pub use text::{Encoding, MAX_LINE_BYTES, Text, read_document};
pub use token::Token;
pub use versions::{Line, Plan, Version};

#[cfg(test)]
mod properties;
