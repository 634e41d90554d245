//! What a parameter server stores and decides: shards and their copies, the roster of trainers, and
//! what it saves.
//!
//! Nothing here opens a socket, reads a clock, starts a thread or knows an optimizer's arithmetic.

mod applied_pushes;
mod block;
mod blocks;
mod budget;
mod change_buffer;
mod dense;
mod eviction;
mod journal;
mod log;
mod merge;
mod push;
mod replica;
mod roster;
mod safeguards;
mod sample;
mod saving;
mod schema;
mod shard;
mod shard_store;
mod table;
mod touched;
mod update;
mod versions;
mod worker;

pub use budget::{Budget, Room};
pub use log::Receipt;
pub use push::{ByShard, Group, Pull, Push};
pub use roster::HoldId;
#[cfg(feature = "switches")]
pub use safeguards::Safeguard;
pub use sample::{Sample, Sampler, Samples};
pub use saving::series::Series;
pub use schema::Schema;
pub use shard::{Delivery, Shard};
pub use shard_store::{Loaded, Origin, ShardStore};
pub use touched::Touched;
pub use versions::LoadedVersions;
pub use worker::{ApplyError, Worker};

#[cfg(test)]
mod properties;
