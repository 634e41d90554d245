//! How busy the server is.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::time::{ClockId, clock_gettime};
use tokio::time::sleep;

/// The load is a mean over about this time.
const MEAN_SECONDS: f64 = 2.0;
/// How often a serving thread looks whether it has been kept from running.
const TICK: Duration = Duration::from_millis(25);

/// The process's processor time as a share of what its threads could have, or else the share of
/// time that its busiest serving thread was at work or could not run, whichever is more.
///
/// So it counts the kernel's work for the network, TLS, replication and saves, and also a pause or
/// a cgroup's throttling. It leaves out only idle polling.
pub(crate) struct Load {
    cpus: f64,
    /// The process's work so far with its mean, and then a mean for each serving thread.
    process: Mutex<(Duration, Mean)>,
    threads: Vec<Mutex<Mean>>,
}

#[derive(Clone, Copy)]
struct Mean {
    since: Instant,
    share: f64,
}

impl Mean {
    /// Takes in the `busy` time since the last call.
    fn add(&mut self, busy: Duration) -> f64 {
        let seconds = self.since.elapsed().as_secs_f64().max(f64::MIN_POSITIVE);
        let weight = 1.0 - (-seconds / MEAN_SECONDS).exp();
        self.share += (busy.as_secs_f64() / seconds - self.share) * weight;
        self.since = Instant::now();
        self.share
    }
}

fn work(clock: ClockId, polled: Duration) -> Duration {
    Duration::try_from(clock_gettime(clock)).unwrap_or_default().saturating_sub(polled)
}

fn process_work() -> Duration {
    work(ClockId::ProcessCPUTime, sateen_wire::polled_time())
}

impl Load {
    pub(crate) fn new(threads: usize, cpus: usize) -> Self {
        let mean = Mean { since: Instant::now(), share: 0.0 };
        Self {
            cpus: threads.min(cpus) as f64,
            process: (process_work(), mean).into(),
            threads: (0..threads).map(|_| mean.into()).collect(),
        }
    }

    /// Run it on the serving thread of this number.
    pub(crate) async fn watch(&self, thread: usize) {
        let own_work = || work(ClockId::ThreadCPUTime, sateen_wire::own_polled_time());
        let mut before = own_work();
        loop {
            let began = Instant::now();
            sleep(TICK).await;
            let (late, now) = (began.elapsed().saturating_sub(TICK), own_work());
            // On average, a stall that has made the thread late began in the middle of its sleep.
            let stalled = if late > TICK { late + TICK / 2 } else { Duration::ZERO };
            self.threads[thread].lock().add(stalled.max(now.saturating_sub(before)));
            before = now;
        }
    }

    pub(crate) fn measure(&self) -> f64 {
        let ((before, mean), now) = (&mut *self.process.lock(), process_work());
        let all = mean.add(now.saturating_sub(*before).div_f64(self.cpus));
        *before = now.max(*before);
        // A thread that is in one long call has not looked since it began.
        let of_thread = |mean: &Mutex<Mean>| {
            let mut mean = *mean.lock();
            let silent = mean.since.elapsed();
            if silent > 2 * TICK { mean.add(silent) } else { mean.share }
        };
        self.threads.iter().map(of_thread).fold(all, f64::max).clamp(0.0, 1.0)
    }
}
