//! Counts what the seeds have exercised, since a check proves nothing about what never happened.

use std::fmt;
use std::ops::{AddAssign, Index};

macro_rules! events {
    ($($name:ident $words:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq)]
        pub enum Event {
            $(#[doc = $words] $name,)*
        }

        impl Event {
            pub const ALL: [Self; [$($words),*].len()] = [$(Self::$name),*];

            fn words(self) -> &'static str {
                [$($words),*][self as usize]
            }
        }
    };
}

events! {
    SyncJob "sync jobs",
    AsyncJob "async jobs",
    BoundedJob "bounded jobs",
    Push "parts of pushes acknowledged",
    Step "sync steps closed",
    Piece "pieces covered",
    Confirmed "offers confirmed",
    Withdrawn "offers withdrawn",
    PieceAhead "pieces taken ahead",
    Refresh "rows read ahead and refreshed",
    PieceAgain "pieces handed out again",
    Call "calls",
    Dropped "calls dropped",
    Duplicated "calls duplicated",
    Partition "partitions",
    Pause "pauses",
    ServerCrash "server crashes",
    TrainerCrash "trainer crashes",
    MasterRestart "master restarts",
    MasterRestartInMove "master restarts during a move",
    MasterRestartInSwap "master restarts during a swap",
    Failover "failovers from a dead server",
    SilentFailover "failovers from a silent server",
    StaleWrite "pushes that reached a superseded owner",
    Loss "losses of a last copy",
    Copy "copies made",
    Handover "handovers",
    ServerScaling "scalings of servers",
    RollingRestart "servers replaced by a rolling restart",
    TrainerScaling "scalings of trainers",
    Dismissal "trainers dismissed",
    Swap "swaps",
    RefusedSwap "swaps refused",
    Rollback "rollbacks",
    Probation "probations passed",
    Save "saves",
    Shown "states that a follower has shown",
    Appointed "of them at a revision that it had to name",
    Recopied "of them after a new copy of a shard",
}

#[derive(Clone, Debug, PartialEq)]
pub struct Tally {
    counts: [u64; Event::ALL.len()],
    /// Of which task ran when, so that two runs that differ at all are unequal.
    pub(crate) fingerprint: u64,
}

impl Default for Tally {
    fn default() -> Self {
        Self { counts: [0; _], fingerprint: 0 }
    }
}

impl Tally {
    pub(crate) fn count(&mut self, event: Event) {
        self.counts[event as usize] += 1;
    }
}

impl Index<Event> for Tally {
    type Output = u64;

    fn index(&self, event: Event) -> &u64 {
        &self.counts[event as usize]
    }
}

impl AddAssign for Tally {
    fn add_assign(&mut self, other: Self) {
        self.counts.iter_mut().zip(other.counts).for_each(|(own, other)| *own += other);
        self.fingerprint = self.fingerprint.wrapping_add(other.fingerprint);
    }
}

impl fmt::Display for Tally {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Event::ALL.iter().try_for_each(|&it| writeln!(f, "{:>11} {}", self[it], it.words()))?;
        writeln!(f, "fingerprint {:016x}", self.fingerprint)
    }
}
