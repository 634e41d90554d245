//! What a parameter server stores and decides: shards and their copies, the roster of trainers, and
//! checkpoints.
//!
//! Nothing here opens a socket, reads a clock, starts a thread or knows an optimizer's arithmetic.

mod block;
mod budget;
pub mod checkpoint;
mod chunk;
mod column;
mod dense;
mod holdings;
mod index;
mod journal;
mod ledger;
mod lineup;
mod log;
mod merge;
mod replica;
mod roster;
mod sample;
mod schema;
mod shard;
mod table;
mod usage;
mod worker;

pub use budget::{Budget, Room};
pub use holdings::{Holdings, Loaded, Origin, Safeguards};
pub use lineup::Lineup;
pub use log::Receipt;
pub use roster::HoldId;
pub use sample::{Sample, Sampler, Samples};
pub use schema::Schema;
pub use shard::Shard;
pub use worker::{ApplyError, Worker};

#[cfg(test)]
mod properties;
