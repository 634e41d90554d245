//! Write a Sateen plugin: implement one trait, and call its macro.
//!
//! | Trait | Macro |
//! |---|---|
//! | [`Optimizer`] | [`export_optimizer!`] |
//! | [`Placement`] | [`export_placement!`] |
//! | `Handler`, with the feature `handler` | `export_handler!` |
#![warn(missing_docs)]

mod batch;
#[doc(hidden)]
pub mod export;
#[cfg(feature = "handler")]
mod handler;
mod optimizer;
mod params;
mod placement;
mod running;
mod schedule;
mod trial;

pub use batch::{Batch, Lanes, Row, Slot};
#[cfg(feature = "handler")]
pub use handler::{Container, Event, Follower, Handler, Job, Server, Shortage, Table, Trainer};
pub use optimizer::Optimizer;
pub use params::{Params, Value};
pub use placement::{Capacity, Placement, Request, Verdict};
pub use trial::Trial;

/// Writes a line to the job's log, or to standard error outside WebAssembly.
pub fn log(message: &str) {
    export::LOG.get()(message);
}
