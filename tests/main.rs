//! Scenarios through the real binary, linked as one program so that they build once.
#![allow(clippy::unwrap_used, reason = "helpers of tests may panic as tests do")]

mod checkpoints;
mod commands;
mod connections;
mod harness;
mod optimizers;
mod parameters;
mod protocol;
mod released;
mod train;
