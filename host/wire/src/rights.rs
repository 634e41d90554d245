//! What a caller's token lets it do.

use std::collections::BTreeSet;

use constant_time_eq::constant_time_eq_32;
use sateen_credentials::Token;
use sateen_model::{Refusal, TicketDigest};
use tokio::sync::watch;

/// The tickets that a listener admits. A connection ends when its ticket leaves the set.
pub type Tickets = watch::Sender<BTreeSet<TicketDigest>>;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Right {
    /// The holder of this ticket can train and read.
    Guest(TicketDigest),
    /// One of the job's own processes can also do what masters and servers ask of each other.
    #[default]
    Member,
    /// The holder of the master's token can also give commands.
    Commander,
}

impl Right {
    pub fn is_guest(self) -> bool {
        matches!(self, Self::Guest(_))
    }

    /// Refuses a guest to do `what`.
    pub fn check_member(self, what: &str) -> Result<(), Refusal> {
        match self {
            Self::Guest(_) => Err(Refusal::Invalid(format!("a ticket gives no right to {what}"))),
            _ => Ok(()),
        }
    }
}

/// The tokens that one listener accepts.
pub(crate) struct Keys {
    pub(crate) member: Token,
    pub(crate) commander: Option<Token>,
    pub(crate) tickets: Tickets,
}

impl Keys {
    pub(crate) fn right_of(&self, presented: &[u8; Token::BYTES]) -> Option<Right> {
        let is = |token: &Token| constant_time_eq_32(presented, token.bytes());
        let digest = Token::digest(presented);
        match () {
            () if is(&self.member) => Some(Right::Member),
            () if self.commander.as_ref().is_some_and(is) => Some(Right::Commander),
            () => self.tickets.borrow().contains(&digest).then_some(Right::Guest(digest)),
        }
    }
}

/// Returns when `right` is that of a ticket which is no longer among `tickets`.
pub(crate) async fn revoked(right: Right, tickets: Tickets) {
    match right {
        Right::Guest(own) => drop(tickets.subscribe().wait_for(|all| !all.contains(&own)).await),
        _ => std::future::pending().await,
    }
}
