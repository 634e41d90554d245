//! A read-only copy of a model in this process: its weights without slots, from a checkpoint or from
//! a running job.
//!
//! One thread gathers changes in a [`Draft`], and publishes them as a [`Snapshot`], which any thread
//! can read. Nothing here opens a socket, reads a clock or starts a thread, so the simulator runs
//! the same [`Follower`] as a user's process.

mod draft;
mod follower;
mod loader;
mod rows;
mod snapshot;
mod table;

pub use draft::{Choice, Draft};
pub use follower::{Caught, Follower};
pub use loader::Loader;
pub use snapshot::{Snapshot, Tensor};
pub use table::TableView;
