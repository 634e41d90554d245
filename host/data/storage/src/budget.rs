//! Counts a server's memory, so that a push that cannot fit is refused before it is accepted.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};

use sateen_model::{Parameter, Refusal};

/// One part in this many of the limit is only ever lent, so a full server can still stage pushes.
const LENT_SHARE: u64 = 16;
/// A save can always set aside one part in this many of the limit. Reserved memory covers that.
const SAVE_SHARE: u64 = 32;
/// The journals for followers take at most one part in this many of the limit, and so can their
/// answers. Reserved memory covers both.
const FOLLOWERS_SHARE: u64 = 64;
/// The most by which a restore may exceed the limit: well within the default reserved memory.
const MAX_OVERDRAFT: u64 = 64 << 20;

#[derive(Debug, Default)]
pub struct Budget {
    limit: AtomicU64,
    used: AtomicU64,
    /// The part of `used` that is lent for a short time, and its peak.
    lent: AtomicU64,
    most_lent: AtomicU64,
    /// The part of `used` that is granted to pushes which are not applied yet.
    promised: AtomicU64,
    /// The part of `used` that no reservation covers, found by measuring resident memory.
    unseen: AtomicU64,
    /// The bytes of old values set aside for a save. They are not part of `used`, so that a save
    /// can delay a push but never gets one refused.
    aside: AtomicU64,
    /// The bytes kept for followers. They are not part of `used` either, and delay nothing.
    followed: AtomicU64,
    /// The bytes that all tables would take beyond their rows' average cost, if each grew one step.
    leaps: AtomicU64,
    /// The least [room](Self::room) of any server that has replicas of this server's shards.
    backup_room: AtomicU64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Charge {
    Kept,
    Promised,
    Lent,
    Aside,
    Followed,
}

/// Bytes that go back to the budget when this is dropped.
#[derive(Debug)]
pub(crate) struct Reservation {
    budget: Arc<Budget>,
    purpose: Charge,
    bytes: u64,
    leaps: u64,
}

/// The memory reserved for one section of a frame. Its parts share it until the last of them is applied.
#[derive(Clone, Debug, Default)]
pub struct Room {
    pub(crate) _held: Arc<[Reservation]>,
    pub(crate) _claims: Arc<[Claim]>,
}

impl From<Reservation> for Room {
    fn from(held: Reservation) -> Self {
        Self { _held: [held].into(), ..Self::default() }
    }
}

/// Rows of a table or bytes of a log that a message counts on, until this is dropped.
#[derive(Debug)]
pub(crate) struct Claim {
    pub(crate) amount: usize,
    all: Arc<AtomicUsize>,
}

impl Claim {
    /// Claims up to `amount` of `free`, less earlier claims in `all`. Hold the shard's lock.
    pub(crate) fn up_to(amount: usize, free: usize, all: &Arc<AtomicUsize>) -> Self {
        let amount = amount.min(free.saturating_sub(all.load(Relaxed)));
        all.fetch_add(amount, Relaxed);
        Self { amount, all: all.clone() }
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.all.fetch_sub(self.amount, Relaxed);
    }
}

impl Budget {
    pub fn new(limit: u64) -> Arc<Self> {
        Arc::new(Self { limit: limit.into(), backup_room: u64::MAX.into(), ..Self::default() })
    }

    pub fn limit(&self) -> u64 {
        self.limit.load(Relaxed)
    }

    /// Sets the limit. A server that is over it keeps its memory, and grants no more.
    pub fn set_limit(&self, limit: u64) {
        self.limit.store(limit, Relaxed);
    }

    /// The bytes that are lent to staged pushes, which tells how much work closing a step is.
    pub fn lent(&self) -> u64 {
        self.lent.load(Relaxed)
    }

    pub(crate) fn used(&self) -> u64 {
        self.used.load(Relaxed) + self.aside.load(Relaxed) + self.followed.load(Relaxed)
    }

    /// Charges and returns the part of `resident` that is not counted yet, such as a plugin's own
    /// memory and the allocator's fragmentation. Only one thread may call at a time.
    pub fn measured(&self, resident: u64) -> u64 {
        let before = self.unseen.load(Relaxed);
        // Promised bytes are not resident yet, and must not mask uncounted memory.
        let counted = self.used().saturating_sub(before + self.promised.load(Relaxed));
        let unseen = resident.saturating_sub(counted);
        self.unseen.store(unseen, Relaxed);
        self.used.fetch_add(unseen.wrapping_sub(before), Relaxed);
        unseen
    }

    /// Whether long-lived memory exceeds the whole limit, including the share meant for loans.
    pub(crate) fn is_exceeded(&self) -> bool {
        self.used.load(Relaxed).saturating_sub(self.lent.load(Relaxed)) > self.limit()
    }

    fn most_kept(&self) -> u64 {
        self.limit() - self.limit() / LENT_SHARE
    }

    /// The bytes by which shards can still grow here, whichever server owns them.
    pub fn room(&self) -> u64 {
        let passing = self.lent.load(Relaxed) + self.promised.load(Relaxed);
        self.most_kept().saturating_sub(self.used.load(Relaxed).saturating_sub(passing))
    }

    pub(crate) fn set_backup_room(&self, room: u64) {
        self.backup_room.store(room, Relaxed);
    }

    /// The bytes that are free here and on the backups, less a margin of a quarter of the limit.
    /// While some are left, an estimate of what a push needs is good enough.
    pub(crate) fn spare(&self) -> u64 {
        let (limit, used) = (self.limit(), self.used.load(Relaxed));
        let of_backups = self.backup_room.load(Relaxed).saturating_add(limit / LENT_SHARE);
        let of_backups = of_backups.saturating_sub(self.promised.load(Relaxed));
        let free = limit.saturating_sub(used).min(of_backups);
        free.saturating_sub(limit / 4 + self.leaps.load(Relaxed))
    }

    /// Reserves bytes that `parameter` is going to keep.
    pub(crate) fn grant(
        self: &Arc<Self>,
        bytes: u64,
        parameter: &Parameter,
    ) -> Result<Reservation, Refusal> {
        let granted = self.take(bytes, self.most_kept(), Charge::Promised, parameter)?;
        if bytes > 0 && self.promised.load(Relaxed) > self.backup_room.load(Relaxed) {
            return Err(full(parameter, "the memory of a server that has backups of its shards"));
        }
        Ok(granted)
    }

    /// Refuses bytes that do not fit beside all that is used now, and reserves none.
    pub(crate) fn would_grant(&self, bytes: u64, parameter: &Parameter) -> Result<(), Refusal> {
        let free = self.most_kept().saturating_sub(self.used.load(Relaxed));
        if bytes > free { Err(self.refusal(parameter)) } else { Ok(()) }
    }

    fn refusal(&self, parameter: &Parameter) -> Refusal {
        full(parameter, &format!("the server's {} MiB", self.limit() >> 20))
    }

    /// Reserves bytes for a short time, as for a staged push.
    pub(crate) fn lend(
        self: &Arc<Self>,
        bytes: u64,
        parameter: &Parameter,
    ) -> Result<Reservation, Refusal> {
        // Memory freed by earlier loans counts as `unseen`, but the allocator reuses it here.
        let reusable = self.unseen.load(Relaxed).min(self.most_lent.load(Relaxed));
        // Even a server that is over its limit can lend the share that is meant for loans.
        let kept = self.used.load(Relaxed).saturating_sub(self.lent.load(Relaxed));
        let most = self.limit().saturating_add(reusable).max(kept + self.limit() / LENT_SHARE);
        let loan = self.take(bytes, most, Charge::Lent, parameter)?;
        self.most_lent.fetch_max(self.lent.load(Relaxed), Relaxed);
        Ok(loan)
    }

    /// Reserves bytes for restored rows, which may have been over the limit when they were saved.
    pub(crate) fn overdraw(
        self: &Arc<Self>,
        bytes: u64,
        parameter: &Parameter,
    ) -> Result<Reservation, Refusal> {
        // During a restore, `unseen` is mostly the reader's memory, which is freed afterwards.
        let overdraft = MAX_OVERDRAFT.min(self.limit() / 2) + self.unseen.load(Relaxed);
        let most = self.limit().saturating_add(overdraft);
        self.take(bytes, most, Charge::Kept, parameter)
    }

    /// Counts old values that a save still needs.
    pub(crate) fn set_aside(self: &Arc<Self>, bytes: u64) -> Reservation {
        self.aside.fetch_add(bytes, Relaxed);
        Reservation { budget: self.clone(), purpose: Charge::Aside, bytes, leaps: 0 }
    }

    /// Reserves bytes for the old values that an update may set aside. `None` means that the save
    /// must first write more.
    pub(crate) fn try_set_aside(self: &Arc<Self>, bytes: u64) -> Option<Reservation> {
        let free = self.most_kept().saturating_sub(self.used.load(Relaxed));
        let reserved = self.set_aside(bytes);
        (self.aside.load(Relaxed) <= self.limit() / SAVE_SHARE + free / 2).then_some(reserved)
    }

    /// The most bytes for the journals of all shards together.
    pub(crate) fn most_for_journals(&self) -> u64 {
        self.limit() / FOLLOWERS_SHARE
    }

    /// Reserves as many of `bytes` as followers may still take.
    pub(crate) fn for_followers(self: &Arc<Self>, bytes: u64) -> Reservation {
        let free = self.most_kept().saturating_sub(self.used.load(Relaxed));
        let most = 2 * self.most_for_journals() + free / 4;
        let bytes = bytes.min(most.saturating_sub(self.followed.load(Relaxed)));
        self.followed.fetch_add(bytes, Relaxed);
        Reservation { budget: self.clone(), purpose: Charge::Followed, bytes, leaps: 0 }
    }

    fn take(
        self: &Arc<Self>,
        bytes: u64,
        most: u64,
        purpose: Charge,
        parameter: &Parameter,
    ) -> Result<Reservation, Refusal> {
        let fits = |used: u64| used.checked_add(bytes).filter(|&total| total <= most || bytes == 0);
        if self.used.fetch_update(Relaxed, Relaxed, fits).is_err() {
            return Err(self.refusal(parameter));
        }
        self.part(purpose).into_iter().for_each(|part| _ = part.fetch_add(bytes, Relaxed));
        Ok(Reservation { budget: self.clone(), purpose, bytes, leaps: 0 })
    }

    /// The counters that bytes for `purpose` are in.
    fn counters(&self, purpose: Charge) -> impl Iterator<Item = &AtomicU64> {
        let is_used = !matches!(purpose, Charge::Aside | Charge::Followed);
        self.part(purpose).into_iter().chain(is_used.then_some(&self.used))
    }

    fn part(&self, purpose: Charge) -> Option<&AtomicU64> {
        match purpose {
            Charge::Kept => None,
            Charge::Promised => Some(&self.promised),
            Charge::Lent => Some(&self.lent),
            Charge::Aside => Some(&self.aside),
            Charge::Followed => Some(&self.followed),
        }
    }
}

fn full(parameter: &Parameter, memory: &str) -> Refusal {
    Refusal::Full(format!(
        "{parameter} does not fit in {memory}; add servers or raise `servers.memory`, which helps \
         only where their nodes and machines have memory to spare"
    ))
}

impl Reservation {
    pub(crate) fn empty(budget: &Arc<Budget>) -> Self {
        Self { budget: budget.clone(), purpose: Charge::Kept, bytes: 0, leaps: 0 }
    }

    pub(crate) fn budget(&self) -> &Arc<Budget> {
        &self.budget
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.bytes
    }

    /// Reserves `bytes` past any limit, for data that another replica has already accepted.
    pub(crate) fn regardless(&self, bytes: u64) -> Self {
        let mut other = Self::empty(&self.budget);
        other.resize(0, bytes);
        other
    }

    /// Records that something in this reservation went from `old` to `new` bytes. Another
    /// reservation, about to be dropped, has usually made room for the difference.
    pub(crate) fn resize(&mut self, old: u64, new: u64) {
        for counter in self.budget.counters(self.purpose) {
            counter.fetch_add(new.wrapping_sub(old), Relaxed);
        }
        self.bytes = self.bytes + new - old;
    }

    /// As [`Self::resize`], for the bytes that a table's next step of growth would take.
    pub(crate) fn resize_leap(&mut self, old: u64, new: u64) {
        self.budget.leaps.fetch_add(new.wrapping_sub(old), Relaxed);
        self.leaps = self.leaps + new - old;
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        if self.bytes == 0 {
            return;
        }
        for counter in self.budget.counters(self.purpose) {
            counter.fetch_sub(self.bytes, Relaxed);
        }
        self.budget.leaps.fetch_sub(self.leaps, Relaxed);
    }
}
