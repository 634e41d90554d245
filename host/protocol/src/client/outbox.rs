//! The work that a client's callers have left for its courier.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use parking_lot::Mutex;
use sateen_model::{Parameter, Progress, Query, Reply, Request, ShardId};
use tokio::sync::{Notify, oneshot};

use super::Result;
use super::packing::bytes_of;
use super::pull::PullInFlight;
use super::pushes::PushInFlight;
use super::steps::Ending;
use crate::{Parts, until};

pub(super) type Answer<T> = oneshot::Sender<Result<T>>;
pub(super) type About = Box<dyn Fn(&[ShardId]) -> Query + Send>;

/// Work that shares no frame with other work.
pub(super) enum Errand {
    /// What is awaited, in words, and a request to the roster.
    Ask(String, Request, Answer<Reply>),
    /// A request that can change the trainer's step, and so is carried out even if nobody waits.
    End(Ending, Request, Answer<Reply>),
    Declare(Arc<Parameter>, Answer<u64>),
    Initialize(Arc<Parameter>, Parts, Answer<()>),
    Query(Vec<ShardId>, About, Answer<Vec<sateen_model::Answer>>),
}

#[derive(Default)]
pub(super) struct Work {
    pub(super) pulls: Vec<PullInFlight>,
    pub(super) pushes: Vec<PushInFlight>,
    /// The end of the step, if `pushes` are all that it still waits for.
    pub(super) end: Option<(Ending, Progress)>,
    pub(super) errands: Vec<Errand>,
    /// The bytes that the pulls and the pushes move.
    bytes: usize,
}

#[derive(Default)]
pub(super) struct Outbox {
    state: Mutex<State>,
    changed: Notify,
    /// The number of [`Busy`] guards.
    tasks: Arc<AtomicUsize>,
}

#[derive(Default)]
struct State {
    work: Option<(Work, Busy)>,
    is_closed: bool,
}

/// Keeps the outbox busy for as long as some work waits or is under way.
pub(super) struct Busy(Arc<AtomicUsize>);

impl Busy {
    fn new(tasks: &Arc<AtomicUsize>) -> Self {
        tasks.fetch_add(1, SeqCst);
        Self(tasks.clone())
    }

    pub(super) fn another(&self) -> Self {
        Self::new(&self.0)
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}

impl Outbox {
    /// Once the outbox is closed, `add` is dropped with what it holds, which fails that.
    fn add(&self, add: impl FnOnce(&mut Work)) {
        let mut state = self.state.lock();
        if state.is_closed {
            drop(state);
            return;
        }
        let is_first = state.work.is_none();
        add(&mut state.work.get_or_insert_with(|| (Work::default(), Busy::new(&self.tasks))).0);
        drop(state);
        if is_first {
            self.changed.notify_waiters();
        }
    }

    pub(super) fn add_errand(&self, errand: Errand) {
        self.add(|work| work.errands.push(errand));
    }

    pub(super) fn add_pull(&self, pull: PullInFlight) {
        self.add(|work| {
            work.bytes += bytes_of(pull.transfer().keys);
            work.pulls.push(pull);
        });
    }

    pub(super) fn add_push(&self, push: PushInFlight) {
        self.add(|work| {
            work.bytes += bytes_of(push.transfer().keys);
            work.pushes.push(push);
        });
    }

    /// Has the step's `end` follow the waiting pushes, if those are all `in_flight` pushes.
    pub(super) fn follow_pushes(
        &self,
        in_flight: usize,
        end: impl FnOnce(&[PushInFlight]) -> (Ending, Progress),
    ) -> bool {
        let state = &mut *self.state.lock();
        let work = state.work.as_mut().filter(|it| in_flight > 0 && it.0.pushes.len() == in_flight);
        work.map(|(work, _)| work.end = Some(end(&work.pushes))).is_some()
    }

    /// Waits for work, and takes all of it. Returns `None` once the outbox is closed.
    pub(super) async fn take(&self) -> Option<(Work, Busy)> {
        let probe = || {
            let state = &mut *self.state.lock();
            if state.is_closed { Some(None) } else { state.work.take().map(Some) }
        };
        until(&self.changed, probe).await
    }

    pub(super) fn bytes(&self) -> usize {
        self.state.lock().work.as_ref().map_or(0, |(work, _)| work.bytes)
    }

    pub(super) fn is_busy(&self) -> bool {
        self.tasks.load(SeqCst) > 0
    }

    pub(super) fn is_closed(&self) -> bool {
        self.state.lock().is_closed
    }

    pub(super) fn close(&self) {
        let old = std::mem::replace(&mut *self.state.lock(), State { work: None, is_closed: true });
        drop(old);
        self.changed.notify_waiters();
    }
}
