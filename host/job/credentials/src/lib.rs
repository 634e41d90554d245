//! What a job keeps confidential: the tokens and certificates of its processes, and the user's secrets.

mod certificates;
mod secrets;
mod token;

use std::sync::Arc;

pub use certificates::Certificates;
pub use secrets::{Hidden, Secrets};
pub use token::Token;

/// What a job's processes know each other by.
#[derive(Clone, Debug)]
pub struct Credentials {
    pub token: Token,
    /// `None` in a job that stays on one machine, and so on its loopback interface.
    pub certificates: Option<Arc<Certificates>>,
}

#[cfg(test)]
mod properties;
