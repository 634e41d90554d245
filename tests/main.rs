//! Scenarios through the real binary, linked as one program so that they build once.
#![allow(clippy::unwrap_used, reason = "helpers of tests may panic as tests do")]

mod client;
mod control;
mod data;
mod harness;
mod plugin;
mod tools;
mod whole;
