//! Scenarios through the real binary, linked as one program so that they build once.
#![allow(clippy::unwrap_used, reason = "helpers of tests may panic as tests do")]

mod changes;
mod checkpoints;
mod commands;
mod connections;
mod containers;
mod handlers;
mod harness;
mod heartbeats;
mod lifecycle;
mod messages;
mod optimizers;
mod parameters;
mod placement;
mod protocol;
mod recipes;
mod recovery;
mod released;
mod store;
mod train;
mod unsupervised;
mod zookeeper;
