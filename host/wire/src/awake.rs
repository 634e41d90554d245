//! Busy-polls for a moment after a thread has sent a message, since the next tends to follow.
//!
//! Waking a sleeping core takes longer than a small call does, and a call wakes four threads.
//! docs/performance.md has the gain. A polling thread yields to any other that is ready.

use std::cell::Cell;
use std::rc::Rc;
use std::thread;
use std::time::{Duration, Instant};

use tokio::sync::Notify;

/// Long enough for a small call to be answered, and for its caller to make the next.
const AWAKE_FOR: Duration = Duration::from_micros(200);

#[derive(Default)]
struct Traffic {
    last_sent: Cell<Option<Instant>>,
    sent: Notify,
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

/// Spawn this as a task to make its thread busy-poll after each message that it sends.
pub async fn stay_awake() {
    let traffic = TRAFFIC.with(Rc::clone);

    loop {
        traffic.sent.notified().await;
        while traffic.last_sent.get().is_some_and(|sent| sent.elapsed() < AWAKE_FOR) {
            tokio::task::yield_now().await;
            thread::yield_now();
        }
    }
}
