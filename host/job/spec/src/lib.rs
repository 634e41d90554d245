//! What a job is, without I/O: its file's keys with their defaults, and a run's initial state.

mod checkpoints;
mod job;
mod kubernetes;
mod names;
mod run;
mod slurm;
pub mod var;

pub use checkpoints::{Checkpoints, Period};
pub use job::{
    Condition, Coordination, Ensemble, EnsembleTls, Group, Job, LONGEST_TIME, MASTER,
    MASTER_COMMAND, MAX_CONTAINERS, MAX_INSTANCES, Needs, PluginUse, Readiness, Rotation,
    SERVER_COMMAND, SERVERS, SecretSource, Servers,
};
pub use kubernetes::{Kubernetes, VOLUME};
pub use names::{NAME_RULE, is_name};
pub use run::{StoredJob, Terms};
pub use slurm::{Slurm, SlurmRequest};
