//! Scenarios through the real binary, linked as one program so that they build once.
#![allow(clippy::unwrap_used, reason = "helpers of tests may panic as tests do")]

mod authoring;
mod changes;
mod checkpoints;
mod commands;
mod connections;
mod containers;
mod exactness;
mod failover;
mod handlers;
mod harness;
mod heartbeats;
mod increments;
mod kubernetes;
mod lifecycle;
mod loading;
mod memory;
mod messages;
mod optimizers;
mod parameters;
mod periodic;
mod pieces;
mod placement;
mod probation;
mod protocol;
mod recipes;
mod recovery;
mod released;
mod scaling;
mod store;
mod swap;
mod swap_policies;
mod tables;
mod train;
mod unsupervised;
mod zookeeper;
