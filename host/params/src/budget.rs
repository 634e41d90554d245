//! Counts a server's memory, so that a push that cannot fit is refused before it is accepted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use sateen_model::{Parameter, Refusal};

/// This share of the limit is never granted for good, so that a full server can still stage pushes.
const LENT_SHARE: u64 = 16;
/// Well within the memory that a server reserves by default.
const MAX_OVERDRAFT: u64 = 64 << 20;

#[derive(Debug)]
pub struct Budget {
    limit: u64,
    used: AtomicU64,
    /// The part of that which soon comes back.
    lent: AtomicU64,
}

/// Bytes that go back to the budget when this is dropped.
#[derive(Debug)]
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    bytes: u64,
    is_lent: bool,
}

/// The memory that the parts of one message may need. They share it until the last is applied.
#[derive(Clone, Debug, Default)]
pub struct Room {
    pub(crate) _held: Arc<[Reservation]>,
    pub(crate) _claims: Arc<[Claim]>,
}

/// Evicted rows whose memory a message counts on, until this is dropped.
#[derive(Debug)]
pub(crate) struct Claim {
    pub(crate) rows: usize,
    all: Arc<AtomicUsize>,
}

impl Claim {
    /// Of a table's `free` rows, `all` are claimed. The caller holds its shard's lock.
    pub(crate) fn up_to(rows: usize, free: usize, all: &Arc<AtomicUsize>) -> Self {
        let rows = rows.min(free.saturating_sub(all.load(Relaxed)));
        all.fetch_add(rows, Relaxed);
        Self { rows, all: all.clone() }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.all.fetch_sub(self.rows, Relaxed);
    }
}

impl Budget {
    /// The bytes that are used, and the limit.
    pub(crate) fn usage(&self) -> (u64, u64) {
        (self.used.load(Relaxed), self.limit)
    }

    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit, used: AtomicU64::new(0), lent: AtomicU64::new(0) })
    }

    /// What is left beyond a margin of a quarter. While there is some, estimates of need will do.
    pub(crate) fn spare(&self) -> u64 {
        (self.limit - self.limit / 4).saturating_sub(self.used.load(Relaxed))
    }

    /// Reserves bytes that `parameter` is going to keep.
    pub(crate) fn grant(
        self: &Arc<Self>,
        bytes: u64,
        parameter: &Parameter,
    ) -> Result<Reservation, Refusal> {
        self.take(bytes, self.limit - self.limit / LENT_SHARE, parameter)
    }

    /// Reserves bytes that soon come back.
    pub(crate) fn lend(
        self: &Arc<Self>,
        bytes: u64,
        parameter: &Parameter,
    ) -> Result<Reservation, Refusal> {
        // Chunks can take more than was granted, which must not come out of the share that is lent.
        let kept = self.used.load(Relaxed).saturating_sub(self.lent.load(Relaxed));
        let mut loan =
            self.take(bytes, self.limit.max(kept + self.limit / LENT_SHARE), parameter)?;
        self.lent.fetch_add(bytes, Relaxed);
        loan.is_lent = true;
        Ok(loan)
    }

    /// Reserves bytes for a checkpoint's rows, which may have been over the limit when it was saved.
    pub(crate) fn overdraw(
        self: &Arc<Self>,
        bytes: u64,
        parameter: &Parameter,
    ) -> Result<Reservation, Refusal> {
        self.take(bytes, self.limit.saturating_add(MAX_OVERDRAFT.min(self.limit / 2)), parameter)
    }

    fn take(
        self: &Arc<Self>,
        bytes: u64,
        most: u64,
        parameter: &Parameter,
    ) -> Result<Reservation, Refusal> {
        let fits = |used: u64| used.checked_add(bytes).filter(|&total| total <= most || bytes == 0);
        match self.used.fetch_update(Relaxed, Relaxed, fits) {
            Ok(_) => Ok(Reservation { budget: self.clone(), bytes, is_lent: false }),
            Err(_) => Err(Refusal::Full(format!(
                "{parameter} does not fit in the server's {} MiB; add servers or raise `servers.memory`",
                self.limit >> 20
            ))),
        }
    }
}

impl Reservation {
    pub(crate) fn empty(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), bytes: 0, is_lent: false }
    }

    pub(crate) fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Bytes of the same budget for what another copy has accepted, and so cannot be refused.
    pub(crate) fn regardless(&self, bytes: u64) -> Self {
        let mut other = Self::empty(&self.budget);
        other.add(bytes);
        other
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
        if self.is_lent {
            self.budget.lent.fetch_sub(self.bytes, Relaxed);
        }
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}
