//! A job's application master.
//!
//! `sateen_planner` decides, and this crate carries out what it has decided. `Core` has what all
//! parts share: the planner, and the state that is stored for the next master. Saves, swaps,
//! rewinds and the other parts each own the rest of their state, and `Master` puts them together.

mod commands;
mod core;
mod executor;
mod figures;
mod filling;
mod fleet;
mod handlers;
mod heap;
mod history;
mod holds;
mod links;
mod loader;
mod master;
mod memory;
mod policies;
mod process;
mod registry;
mod review;
mod rewinds;
mod saves;
mod secrets;
mod servers;
mod service;
mod status;
mod swaps;
mod tenure;
mod tickets;
mod view;

pub use process::run;
pub use tenure::Departure;
