//! Runs plugins: WebAssembly components with no files, network, environment or clock, within
//! limits on time and memory, whose output is checked before the host sees it.
//!
//! No wasmtime type leaves this crate.

mod compiler;
mod engine;
mod fault;
mod guest;
mod optimizer;
mod plugin;

pub use compiler::{COMPILE_COMMAND, compile_as_child};
pub use engine::Sandbox;
pub use fault::Fault;
pub use optimizer::{ConfigureError, Declared, Optimizer, OptimizerPlugin};
pub use plugin::{LoadError, Plugin};
