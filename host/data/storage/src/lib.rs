//! What a parameter server stores and decides: shards and their copies, the roster of trainers, and
//! what it saves.
//!
//! Nothing here opens a socket, reads a clock, starts a thread or knows an optimizer's arithmetic.

mod applied_pushes;
mod block;
mod budget;
mod change_buffer;
mod chunk;
mod column;
mod dense;
mod eviction;
mod index;
mod log;
mod merge;
mod replica;
mod roster;
mod sample;
mod saving;
mod schema;
mod shard;
mod shard_store;
mod table;
mod versions;
mod worker;

pub use budget::{Budget, Room};
pub use log::Receipt;
pub use roster::HoldId;
pub use sample::{Sample, Sampler, Samples};
pub use saving::series::Series;
pub use schema::Schema;
pub use shard::Shard;
pub use shard_store::{Loaded, Origin, Safeguards, ShardStore};
pub use versions::LoadedVersions;
pub use worker::{ApplyError, Worker};

#[cfg(test)]
mod properties;
