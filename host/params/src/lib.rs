//! What a parameter server stores and decides: shards, the step barrier and checkpoints.
//!
//! Nothing here opens a socket, reads a clock, starts a thread or knows an optimizer's arithmetic.

mod barrier;
mod block;
mod budget;
pub mod checkpoint;
mod column;
mod dense;
mod index;
mod ledger;
mod lineup;
mod merge;
mod sample;
mod schema;
mod shard;
mod table;
mod worker;

pub use barrier::{Admission, Barrier, Closing, HoldId};
pub use budget::Budget;
pub use lineup::{Layout, Lineup};
pub use sample::{Sample, Sampler, Samples};
pub use schema::Schema;
pub use shard::Shard;
pub use worker::{ApplyError, Worker};
