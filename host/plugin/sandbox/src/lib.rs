//! Runs plugins: WebAssembly components with no files, network, environment or clock, within
//! limits on time and memory, whose output is checked before the host sees it.
//!
//! No wasmtime type leaves this crate.

mod cache;
mod compiler;
mod engine;
mod fault;
mod guest;
pub mod handler;
mod linked;
mod loaded;
mod optimizer;
mod placement;
mod plugin;
mod signature;
mod wasi;

pub use compiler::{COMPILE_COMMAND, compile_as_child};
pub use engine::Sandbox;
pub use fault::Fault;
pub use handler::HandlerPlugin;
pub use loaded::Loaded;
pub use optimizer::{Optimizer, OptimizerPlugin};
pub use placement::{PlacementPlugin, Policy};
pub use plugin::{LoadError, Plugin};
pub use signature::{ConfigureError, Declared, Settings, Signature};
