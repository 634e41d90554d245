//! Counts the calls of an optimizer, and their time.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use sateen_model::{ActivePlugin, Batch, Optimizer, Tuning, Updated};

#[derive(Default)]
pub(crate) struct Meter {
    calls: AtomicU64,
    nanos: AtomicU64,
}

impl Meter {
    /// The number of optimizer calls and their total time, since they were last taken.
    pub(crate) fn take(&self) -> (u64, Duration) {
        (self.calls.swap(0, Relaxed), Duration::from_nanos(self.nanos.swap(0, Relaxed)))
    }
}

pub(crate) struct Metered<O>(pub(crate) O, pub(crate) Arc<Meter>);

impl<O: Optimizer> Optimizer for Metered<O> {
    fn update(&mut self, batch: &Batch<'_>) -> Result<Updated<'_>, String> {
        let (Self(optimizer, meter), began) = (self, Instant::now());
        let outcome = optimizer.update(batch);
        meter.calls.fetch_add(1, Relaxed);
        meter.nanos.fetch_add(began.elapsed().as_nanos() as u64, Relaxed);
        outcome
    }

    fn plugin(&mut self, tuning: &Tuning) -> Result<ActivePlugin, String> {
        self.0.plugin(tuning)
    }
}
