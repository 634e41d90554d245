//! A master's time as the leader, and the ways in which it ends.

use std::io;
use std::rc::Rc;

use sateen_coord::Claim;
use sateen_coord::trees::MasterSessions;
use sateen_model::store::StoreError;
use sateen_model::{ContainerId, Epoch};

pub(crate) const ELECTION: &str = "master";

/// A master's proof of leadership: its identity, epoch, election claim and store sessions.
pub(crate) struct Tenure {
    pub(crate) id: ContainerId,
    pub(crate) epoch: Epoch,
    pub(crate) claim: Claim,
    pub(crate) stores: Rc<MasterSessions>,
}

/// Why a master exits before its job has ended.
#[derive(Debug, thiserror::Error)]
pub enum Departure {
    /// The binary must exit with [`sateen_cluster::GIVES_WAY`].
    #[error("this master gives way, because {0}")]
    Superseded(&'static str),
    #[error(transparent)]
    Failed(#[from] io::Error),
}

impl From<StoreError> for Departure {
    fn from(error: StoreError) -> Self {
        match error {
            StoreError::Conflict(..) => Self::Superseded("another has taken over"),
            other => io::Error::other(other).into(),
        }
    }
}
