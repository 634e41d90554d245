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
mod merge;
mod schema;
mod shard;
mod table;
mod worker;

pub use barrier::{Admission, Barrier, Closing, HoldId};
pub use budget::Budget;
pub use schema::Schema;
pub use shard::Shard;
pub use worker::{ApplyError, Optimizers, Worker};

/// Starts loading `value` into the cache. Lookups in a large table are bound by memory latency,
/// and this lets those of a batch overlap.
#[inline(always)]
fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    safe_arch::prefetch_t0(value);
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}
