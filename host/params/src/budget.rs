//! Counts a server's memory, so that a push that cannot fit is refused before it is accepted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use sateen_model::{Parameter, Refusal};

#[derive(Debug)]
pub struct Budget {
    limit: u64,
    used: AtomicU64,
}

/// Bytes that go back to the budget when this is dropped.
#[derive(Debug)]
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    bytes: u64,
}

impl Budget {
    /// The bytes that are used, and the limit.
    pub(crate) fn usage(&self) -> (u64, u64) {
        (self.used.load(Relaxed), self.limit)
    }

    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicU64::new(0) })
    }
}

impl Reservation {
    pub(crate) fn empty(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), bytes: 0 }
    }

    pub(crate) fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// As [`Self::another`], for what another copy has accepted, and so cannot be refused.
    pub(crate) fn regardless(&self, bytes: u64) -> Self {
        let mut other = Self::empty(&self.budget);
        other.add(bytes);
        other
    }

    /// Reserves more bytes of the same budget, on behalf of `parameter`.
    pub(crate) fn another(&self, bytes: u64, parameter: &Parameter) -> Result<Self, Refusal> {
        let Budget { limit, used } = &*self.budget;
        let fits = |used: u64| used.checked_add(bytes).filter(|total| total <= limit || bytes == 0);
        match used.fetch_update(Relaxed, Relaxed, fits) {
            Ok(_) => Ok(Self { budget: self.budget.clone(), bytes }),
            Err(_) => Err(Refusal::Failed(format!(
                "{parameter} does not fit in the server's {} MiB; add servers or raise `servers.memory`",
                limit >> 20
            ))),
        }
    }

    /// Counts bytes that another reservation, about to be dropped, made room for.
    pub(crate) fn add(&mut self, bytes: u64) {
        self.budget.used.fetch_add(bytes, Relaxed);
        self.bytes += bytes;
    }

    pub(crate) fn give_back(&mut self, bytes: u64) {
        self.budget.used.fetch_sub(bytes, Relaxed);
        self.bytes -= bytes;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}
