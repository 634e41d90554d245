//! Ways to wait that need no runtime, and that poll in a fixed order, so that a seed repeats.

use std::future::poll_fn;
use std::task::Poll;

use tokio::sync::Notify;

/// Asks `probe` now and after each notice. A notice from another thread is never missed.
pub async fn until<T>(notices: &Notify, mut probe: impl FnMut() -> Option<T>) -> T {
    loop {
        let notice = notices.notified();
        match probe() {
            Some(value) => return value,
            None => notice.await,
        }
    }
}

/// Returns `None` if `limit` ends before `work` does.
pub async fn unless<T>(limit: impl Future, work: impl Future<Output = T>) -> Option<T> {
    tokio::select! {
        biased;
        value = work => Some(value),
        _ = limit => None,
    }
}

/// Lets the thread's other tasks run once, so that a connection can write what it was given.
pub async fn yield_once() {
    let mut has_yielded = false;
    poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
