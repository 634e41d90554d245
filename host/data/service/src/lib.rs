//! What a server does with each call, and between calls: when it waits, whom it wakes, and what it
//! sends to its peers. `sateen_storage` holds the state.
//!
//! Nothing here opens a socket, reads a clock or starts a thread. A [`Host`] supplies those, so the
//! process and the simulator run the same code.
//!
//! Each thread has a [`Server`] of its own, which serves whole connections from the first byte to
//! the optimizer. All of them work on one [`Shared`] state.

mod followers;
mod frames;
mod host;
mod peers;
mod pulls;
mod saves;
mod server;
mod shared;
mod steps;

pub use host::{Host, Milestone};
pub use saves::{Frozen, Hold};
pub use server::Server;
pub use shared::Shared;
