//! The environment variables that every container is given.

pub const HOME: &str = "SATEEN_HOME";
pub const JOB: &str = "SATEEN_JOB";
pub const GROUP: &str = "SATEEN_GROUP";
pub const INSTANCE: &str = "SATEEN_INSTANCE";
pub const INSTANCES: &str = "SATEEN_INSTANCES";
pub const NODE: &str = "SATEEN_NODE";
pub const FILES: &str = "SATEEN_FILES";
pub const SECRETS: &str = "SATEEN_SECRETS";
pub const LOG: &str = "SATEEN_LOG";
/// Random for each launch. By it, the processes of a container that has lost its shim are found.
pub const LAUNCH: &str = "SATEEN_LAUNCH";
/// These two only where the group asks for some.
pub const CPUS: &str = "SATEEN_CPUS";
pub const MEMORY: &str = "SATEEN_MEMORY";
/// Only on Kubernetes: the IP address at which others reach the container.
pub const ADDRESS: &str = "SATEEN_ADDRESS";
