//! The commands, the dashboard and the built-in trainer.

pub(crate) mod commands;
pub(crate) mod dashboard;
pub(crate) mod days;
pub(crate) mod features;
pub(crate) mod figures;
pub(crate) mod files;
mod predict;
pub(crate) mod routes;
pub(crate) mod terminal;
pub(crate) mod train;
