//! The RPC between a job's processes. Generated Cap'n Proto types never leave this crate.
//!
//! Each interface has a trait for the side that serves it, and a stub for the side that calls it.
//! Both belong to one thread, and need a [`tokio::task::LocalSet`] such as [`block_on`] gives.

mod awake;
mod codec;
mod handshake;
mod master;
mod messages;
mod orders;
mod outcome;
mod pod;
mod router;
mod runtime;
mod server;
mod store;
mod tls;
mod transport;

#[allow(clippy::all, clippy::unwrap_used, unreachable_pub, unused)]
mod sateen_capnp {
    include!(concat!(env!("OUT_DIR"), "/sateen_capnp.rs"));
}

pub use awake::stay_awake;
pub use handshake::{GREETING, Tunnel};
pub use master::{MasterService, MasterStub, check_metrics, serve_master};
pub use messages::{Increments, Notice, Parcel, Welcome};
pub use orders::{Comparison, Order, Updates};
pub use outcome::CallError;
pub use pod::{PodService, PodStub, serve_pod};
pub use router::{Attempts, MESSAGE_BYTES, Router};
pub use runtime::{StopSignals, block_on, off_thread};
pub use server::{
    FrozenService, FrozenStub, HoldService, HoldStub, ServerService, ServerStub, serve_server,
};
pub use store::{StoreService, StoreStub};
pub use transport::{Listener, MAX_MESSAGE_BYTES};
