//! Where jobs keep their state, which commands, masters and containers all read.

mod home;
pub mod reserve;
mod versioned;

pub use home::{Home, JobDir, UnknownJob};
pub use versioned::{read_versioned, write_versioned};

#[cfg(test)]
mod properties;
