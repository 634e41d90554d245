//! Runs whole jobs on the shipped protocol code, in virtual time and under faults that a seed picks.
//!
//! The client, the router, the server, the follower and the master's [`Fleet`](sateen_fleet::Fleet) are the
//! product's own. This crate is their world: time, tasks, a network and a user's program.
//! docs/simulator.md is the manual.

mod cluster;
mod driver;
mod faults;
mod follower;
mod history;
mod job;
mod master;
mod network;
mod optimizer;
mod runtime;
mod server;
mod tally;
mod trainer;
mod verdict;
mod waiting;
mod world;

use std::num::NonZero;
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{fmt, thread};

pub use sateen_storage::Safeguard;
pub use tally::{Event, Tally};
use world::World;

#[derive(Clone, Debug, PartialEq)]
pub struct Violation {
    pub seed: u64,
    pub what: String,
}

impl fmt::Display for Violation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "seed {}: {}", self.seed, self.what)
    }
}

/// One job, with the safeguard `off` switched off. With `is_traced`, it prints what happens.
pub fn run(seed: u64, off: Option<Safeguard>, is_traced: bool) -> Result<Tally, Violation> {
    runtime::begin(seed, is_traced);
    Safeguard::turn_off(off);
    let world = World::new();
    let outcome = catch_unwind(AssertUnwindSafe(|| runtime::run(faults::direct(world.clone()))));
    world.clear();
    let tally = runtime::end();
    let outcome = outcome.unwrap_or_else(|panic| {
        let text = panic.downcast_ref::<String>().map(String::as_str);
        Err(format!("a panic: {}", text.or(panic.downcast_ref().copied()).unwrap_or("no message")))
    });
    outcome.map(|()| tally).map_err(|what| Violation { seed, what })
}

/// Runs `seeds` on all cores, up to the lowest that fails.
pub fn run_all(seeds: Range<u64>, off: Option<Safeguard>) -> Result<Tally, Violation> {
    let (next, end) = (AtomicU64::new(seeds.start), AtomicU64::new(seeds.end));
    let take = |seed| (seed < end.load(Relaxed)).then(|| seed + 1);
    let work = || {
        let mut tally = Tally::default();
        while let Ok(seed) = next.fetch_update(Relaxed, Relaxed, take) {
            tally += run(seed, off, false).inspect_err(|_| _ = end.fetch_min(seed, Relaxed))?;
        }
        Ok(tally)
    };
    let cores = thread::available_parallelism().map_or(1, NonZero::get);
    let mut outcomes: Vec<Result<Tally, Violation>> = thread::scope(|scope| {
        let threads = Vec::from_iter((0..cores).map(|_| scope.spawn(work)));
        threads.into_iter().map(|it| it.join().expect("a run catches its panics")).collect()
    });
    outcomes.sort_by_key(|outcome| outcome.as_ref().err().map(|violation| violation.seed));
    outcomes.into_iter().try_fold(Tally::default(), |mut sum, tally| {
        sum += tally?;
        Ok(sum)
    })
}
