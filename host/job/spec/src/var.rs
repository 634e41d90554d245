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
/// A random value for each launch, by which a container's processes are found if its shim dies.
pub const LAUNCH: &str = "SATEEN_LAUNCH";
/// This variable and the next are set only if the group requests CPUs or memory, respectively.
pub const CPUS: &str = "SATEEN_CPUS";
pub const MEMORY: &str = "SATEEN_MEMORY";
/// In a job that listens beyond loopback: the IP address at which others reach the container.
pub const ADDRESS: &str = "SATEEN_ADDRESS";
/// Set where Sateen's own listeners must bind that address alone.
pub const LISTEN: &str = "SATEEN_LISTEN";
/// Set for a server that must outlast SIGTERM, and is killed when the master has no more use for it.
pub const STAYS: &str = "SATEEN_STAYS";
