//! The calls that a server takes, and the side that makes them: routing, batching and retries.
//!
//! Nothing here opens a socket, reads a clock or starts a thread. A [`Driver`] supplies those, so
//! the processes and the simulator run the same code. `sateen_service` is the server's side.

mod client;
mod driver;
mod frame;
mod link;
mod maps;
mod parts;
mod router;
mod waiting;

pub use client::{Client, Courier, Error, Pull, Push, Pushes, ReadGuard, Taking};
pub use driver::Driver;
pub use frame::{Answered, Frame, Head, Intent, MAX_PARTS, Malformed, Section};
pub use link::{Call, CallError, Link, pack, unpack};
pub use maps::Maps;
pub use parts::{Keys, Parts, Span};
pub use router::{Attempts, Router};
pub use waiting::{unless, until, yield_once};
