//! Containers, masters, the store, and moving shards.

pub(crate) mod attached;
pub(crate) mod changes;
pub(crate) mod containers;
pub(crate) mod failover;
pub(crate) mod heartbeats;
pub(crate) mod kubernetes;
pub(crate) mod last_save;
pub(crate) mod lifecycle;
pub(crate) mod memory_sharing;
pub(crate) mod periodic;
pub(crate) mod placement;
pub(crate) mod ranks;
pub(crate) mod recovery;
pub(crate) mod scaling;
pub(crate) mod slurm;
pub(crate) mod store;
pub(crate) mod tickets;
pub(crate) mod unsupervised;
pub(crate) mod zookeeper;
