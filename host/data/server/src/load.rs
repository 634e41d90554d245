//! How busy the server is.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};

/// The load is a mean over about this time.
const MEAN_SECONDS: f64 = 2.0;

/// The process's processor time as a share of what its threads could have. So it counts the kernel's
/// work for the network, TLS, replication and saves, and leaves out only idle polling.
pub(crate) struct Load {
    cpus: f64,
    /// The time of the last measurement, the work up to then, and the load.
    last: Mutex<(Instant, Duration, f64)>,
}

fn work() -> Duration {
    let spent = Duration::try_from(clock_gettime(ClockId::ProcessCPUTime)).unwrap_or_default();
    spent.saturating_sub(sateen_wire::polled_time())
}

impl Load {
    pub(crate) fn new(cpus: usize) -> Self {
        Self { cpus: cpus as f64, last: (Instant::now(), work(), 0.0).into() }
    }

    pub(crate) fn measure(&self) -> f64 {
        let ((since, before, load), work) = (&mut *self.last.lock(), work());
        let seconds = since.elapsed().as_secs_f64().max(f64::MIN_POSITIVE);
        let busy = (work.as_secs_f64() - before.as_secs_f64()) / self.cpus;
        *load += (busy / seconds - *load) * (1.0 - (-seconds / MEAN_SECONDS).exp());
        (*since, *before) = (Instant::now(), work);
        load.clamp(0.0, 1.0)
    }
}
