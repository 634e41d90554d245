//! How tasks wait for each other.

use std::cell::{Cell, RefCell};
use std::future::poll_fn;
use std::pin::pin;
use std::task::Poll;

use crate::runtime::{TaskId, current, sleep, wake};

/// As tokio's, with `notify_waiters`: it wakes only those who have asked before.
#[derive(Default)]
pub(crate) struct Notify {
    notices: Cell<u64>,
    waiters: RefCell<Vec<TaskId>>,
}

impl Notify {
    pub(crate) fn notified(&self) -> impl Future<Output = ()> {
        let (seen, mut is_listed) = (self.notices.get(), false);
        poll_fn(move |_| {
            if self.notices.get() != seen {
                return Poll::Ready(());
            }
            if !std::mem::replace(&mut is_listed, true) {
                self.waiters.borrow_mut().push(current());
            }
            Poll::Pending
        })
    }

    pub(crate) fn notify(&self) {
        self.notices.update(|notices| notices + 1);
        self.waiters.borrow_mut().drain(..).for_each(wake);
    }

    /// Asks `probe` now and after each notice.
    pub(crate) async fn until<T>(&self, probe: impl Fn() -> Option<T>) -> T {
        loop {
            match probe() {
                Some(value) => return value,
                None => self.notified().await,
            }
        }
    }
}

/// `None` if `limit` ends first.
pub(crate) async fn unless<T>(limit: impl Future, work: impl Future<Output = T>) -> Option<T> {
    let (mut limit, mut work) = (pin!(limit), pin!(work));
    poll_fn(|context| match work.as_mut().poll(context) {
        Poll::Ready(value) => Poll::Ready(Some(value)),
        Poll::Pending => limit.as_mut().poll(context).map(|_| None),
    })
    .await
}

pub(crate) async fn timeout<T>(time: u64, work: impl Future<Output = T>) -> Option<T> {
    unless(sleep(time), work).await
}

pub(crate) async fn join_all<F: Future>(all: impl IntoIterator<Item = F>) -> Vec<F::Output> {
    let mut all = Vec::from_iter(all.into_iter().map(|future| (Box::pin(future), None)));
    poll_fn(|context| {
        for (future, output) in all.iter_mut().filter(|it| it.1.is_none()) {
            if let Poll::Ready(value) = future.as_mut().poll(context) {
                *output = Some(value);
            }
        }
        if all.iter().all(|it| it.1.is_some()) { Poll::Ready(()) } else { Poll::Pending }
    })
    .await;
    all.into_iter().filter_map(|it| it.1).collect()
}
