//! The memory that this process can have, and what it has now.
//!
//! Shards count what they take, which lets a push be refused before it is applied. Nothing can
//! count a plugin's own memory or the allocator's fragmentation, so the process is measured too.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sateen_machine::memory as machine;
use sateen_model::Host;
use sateen_spec::{Needs, Servers};
use sateen_storage::Budget;
use tokio::task::spawn_blocking;

/// The least time between two measurements, each of which takes some microseconds.
const MEASURE_EVERY: Duration = Duration::from_millis(10);
/// The least time between two trims, since the kernel must zero returned pages before their reuse.
const TRIM_EVERY: Duration = Duration::from_millis(500);
/// An idle server's memory, which never counts against the limit, however little is reserved.
const LEAST_OVERHEAD: u64 = 16 << 20;

pub(crate) struct Memory {
    pub(crate) host: Host,
    /// The job's `servers.reserved_memory`, if it gives `servers.memory`.
    reserved: Option<u64>,
    /// The times of the last measurement and the last trim. One thread measures at a time.
    times: Mutex<(Instant, Instant)>,
}

impl Memory {
    pub(crate) fn new(needs: &Needs) -> Self {
        let (available, usable) = (machine::available_memory(), needs.usable_memory());
        let reserved = usable.map(|_| needs.reserved_memory);
        let overhead = reserved.unwrap_or(u64::MAX).min(Servers::overhead(available));
        let host = Host {
            machine: machine::boot_id(),
            machine_bytes: machine::physical_memory(),
            most_bytes: usable.unwrap_or(u64::MAX).min(available - overhead),
        };
        Self { host, reserved, times: (Instant::now(), Instant::now()).into() }
    }

    /// Charges uncounted resident memory to the budget. Overhead is free up to half of the reserved
    /// memory; the other half is for growth between two measurements.
    pub(crate) fn measure(&self, budget: &Budget) {
        let Some(mut times) = self.times.try_lock() else { return };
        let ((measured, trimmed), reserved) = (&mut *times, self.reserved);
        if measured.elapsed() >= MEASURE_EVERY
            && let Some(resident) = machine::resident_memory()
        {
            // Without `servers.memory`, the master has left more than this beside the limit.
            let overhead = reserved.map_or(LEAST_OVERHEAD + budget.limit() / 32, |it| it / 2);
            let unseen = budget.measured(resident.saturating_sub(overhead.max(LEAST_OVERHEAD)));
            *measured = Instant::now();
            if unseen > 0 && trimmed.elapsed() >= TRIM_EVERY {
                *trimmed = Instant::now();
                spawn_blocking(sateen_machine::memory::trim);
            }
        }
    }
}
