//! A job's confidential data: its processes' tokens and certificates, and the user's secrets.

mod certificates;
mod secrets;
mod ticket;
mod token;

use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use certificates::Certificates;
pub use secrets::{Redactor, Secrets};
pub use ticket::Ticket;
pub use token::Token;

/// What a job's processes authenticate each other with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Credentials {
    pub token: Token,
    /// `None` in a job that stays on one machine, and so on its loopback interface.
    pub certificates: Option<Arc<Certificates>>,
}

#[cfg(test)]
mod properties;
