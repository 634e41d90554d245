//! The RPC between a job's processes. Generated Cap'n Proto types never leave this crate.
//!
//! Each interface has a trait for the side that serves it, and a stub for the side that calls it.
//! Both belong to one thread, and need a [`tokio::task::LocalSet`] such as [`block_on`] gives.

mod awake;
mod codec;
mod handshake;
mod listener;
mod master;
mod messages;
mod network;
mod orders;
mod outcome;
mod pod;
mod rights;
mod runtime;
mod server;
mod shared_memory;
mod store;
mod tls;
mod transport;
mod way;

#[allow(clippy::all, clippy::unwrap_used, unreachable_pub, unused)]
mod sateen_capnp {
    include!(concat!(env!("OUT_DIR"), "/sateen_capnp.rs"));
}

pub use awake::{own_polled_time, polled_time, stay_awake};
pub use handshake::{GREETING, Tunnel};
pub use listener::{Handed, Listener, ServingThread};
pub use master::{MasterService, MasterStub, check_metrics, serve_master};
pub use messages::{Increments, Notice, Welcome};
pub use network::{Network, Router};
pub use orders::{Comparison, Order, Updates};
pub use pod::{PodService, PodStub, serve_pod};
pub use rights::{Right, Tickets};
pub use runtime::{StopSignals, block_on, new_runtime, off_thread};
pub use sateen_protocol::{Attempts, CallError, Link, Maps};
pub use server::{
    FrozenService, FrozenStub, HoldService, HoldStub, ServerService, ServerStub, serve_handed,
    serve_server,
};
pub use store::{StoreService, StoreStub};
pub use transport::MAX_MESSAGE_BYTES;
pub use way::Way;
