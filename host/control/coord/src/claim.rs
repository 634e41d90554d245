//! A place in the queue of an election or a lock, and the proof of holding one.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use sateen_model::store::{Op, StoreError};
use tokio::sync::watch;
use tokio::time::timeout;

use crate::Result;
use crate::lease::Deadline;

/// The interval for polling a session that is in doubt, since nothing tells a holder of a renewal.
const DOUBT_POLL: Duration = Duration::from_millis(50);

/// Proof of one tenure of a lock or a leadership.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fence {
    pub(crate) number: u64,
    pub(crate) path: String,
}

impl Fence {
    /// The fencing token, which is higher than every earlier holder's. Pass it to whatever the
    /// holder writes to, which should refuse a number below the highest that it has seen.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// An operation that makes a commit to the store fail once this tenure is over.
    pub fn check(&self) -> Op {
        Op::check(&self.path, None)
    }
}

#[derive(Debug)]
pub(crate) enum Rank {
    Entering,
    Behind,
    First(Fence, Deadline),
    /// The lock was lost, or the client has failed.
    Over(StoreError),
}

/// A place in a queue, which is given up when this is dropped. Any thread can hold it.
#[derive(Debug)]
pub struct Claim {
    pub(crate) rank: watch::Receiver<Rank>,
    pub(crate) wanted: watch::Sender<()>,
    /// Whether this claim has given out a fence. Used only under the lock of `rank`.
    pub(crate) has_held: Arc<AtomicBool>,
}

impl Claim {
    /// The fence, if it is certain that nobody else holds the lock or the leadership.
    pub fn fence(&self) -> Option<Fence> {
        match &*self.rank.borrow() {
            Rank::First(fence, deadline) if deadline.is_running() => Some(self.hold(fence)),
            _ => None,
        }
    }

    fn hold(&self, fence: &Fence) -> Fence {
        self.has_held.store(true, Ordering::Relaxed);
        fence.clone()
    }

    /// Returns once this claim's position in the queue is known.
    pub async fn entered(&self) -> Result<()> {
        let mut rank = self.rank.clone();
        match rank.wait_for(|it| !matches!(it, Rank::Entering)).await.as_deref() {
            Ok(Rank::Over(error)) => Err(error.clone()),
            Ok(_) => Ok(()),
            Err(_) => Err(StoreError::Expired),
        }
    }

    /// Returns once this claim holds the lock or the leadership.
    pub async fn won(&self) -> Result<Fence> {
        let mut rank = self.rank.clone();
        loop {
            let patience = match &*rank.borrow_and_update() {
                Rank::First(fence, deadline) if deadline.is_running() => {
                    return Ok(self.hold(fence));
                }
                Rank::First(..) => DOUBT_POLL,
                Rank::Over(error) => return Err(error.clone()),
                Rank::Entering | Rank::Behind => Duration::MAX,
            };
            if let Ok(Err(_)) = timeout(patience, rank.changed()).await {
                return Err(StoreError::Expired);
            }
        }
    }

    /// Returns once this tenure is over for certain.
    pub async fn lost(&self, tenure: &Fence) {
        let is_over = |it: &Rank| !matches!(it, Rank::First(fence, _) if fence == tenure);
        drop(self.rank.clone().wait_for(is_over).await);
    }

    /// Leaves the queue, and returns once the next claim in it can go on.
    pub async fn leave(self) {
        let Self { mut rank, wanted, .. } = self;
        drop(wanted);
        while rank.changed().await.is_ok() {}
    }
}
