//! Optimizers, policies and handlers, and swapping them.

pub(crate) mod authoring;
pub(crate) mod faults;
pub(crate) mod handlers;
pub(crate) mod loading;
pub(crate) mod optimizers;
pub(crate) mod probation;
pub(crate) mod swap;
pub(crate) mod swap_policies;
