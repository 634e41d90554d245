//! Busy-polls for a moment after a thread has sent a message, since the next tends to follow.
//!
//! Waking a sleeping core takes longer than a small call does. A polling thread yields to any other
//! that is ready, so it takes no core from a trainer. But no message wakes a thread that has
//! yielded, so on a crowded core it sleeps instead: a pull of one row then takes 117 µs, and not 692.
//!
//! Polling for 120 µs and not 50 gains 3% on the benchmark's `port`, and costs one large table 5%.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

/// Long enough for one table's pull to be answered, and for a PyTorch model to make the next.
const AWAKE_FOR: Duration = Duration::from_micros(120);
/// A round of polling that has taken longer has done work too, or has let another thread run.
const IDLE_ROUND: Duration = Duration::from_micros(5);
/// A yield that has taken longer has lost the core for another thread's whole time slice.
const CROWDED: Duration = Duration::from_millis(1);
/// Polling then rests for this many times as long, which bounds the share of time that it loses.
const REST: u32 = 20;
const LONGEST_REST: Duration = Duration::from_secs(1);

static POLLED_NANOS: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
struct Traffic {
    last_sent: Cell<Option<Instant>>,
    sent: Notify,
    polled: Cell<Duration>,
}

thread_local! {
    static TRAFFIC: Rc<Traffic> = Rc::default();
}

pub(crate) fn note_sent() {
    TRAFFIC.with(|traffic| {
        traffic.last_sent.set(Some(Instant::now()));
        traffic.sent.notify_waiters();
    });
}

/// Makes its thread busy-poll after each message that it sends.
pub async fn stay_awake() {
    let traffic = TRAFFIC.with(Rc::clone);
    let count = |idle: Duration| {
        POLLED_NANOS.fetch_add(idle.as_nanos() as u64, Relaxed);
        traffic.polled.update(|polled| polled + idle);
    };
    let mut rests_until = Instant::now();
    loop {
        let (mut last, mut idle) = (Instant::now(), Duration::ZERO);
        while traffic
            .last_sent
            .get()
            .is_some_and(|it| (rests_until..it + AWAKE_FOR).contains(&last))
        {
            tokio::task::yield_now().await;
            let yielded = Instant::now();
            thread::yield_now();
            let now = Instant::now();
            if now - yielded > CROWDED {
                rests_until = now + ((now - yielded) * REST).min(LONGEST_REST);
            }
            (idle, last) = (idle + (now - last).min(IDLE_ROUND), now);
            if idle > AWAKE_FOR {
                count(std::mem::take(&mut idle));
            }
        }
        count(idle);
        traffic.sent.notified().await;
    }
}

/// The processor time that this process's threads have spent polling for nothing.
pub fn polled_time() -> Duration {
    Duration::from_nanos(POLLED_NANOS.load(Relaxed))
}

/// This thread's part of [`polled_time`].
pub fn own_polled_time() -> Duration {
    TRAFFIC.with(|traffic| traffic.polled.get())
}
