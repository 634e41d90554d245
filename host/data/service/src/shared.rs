//! What a server's threads share, and how they wake each other.

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use sateen_model::{Epoch, Failure, Mode, Refusal, ServerState, ShardId};
use sateen_protocol::Maps;
use sateen_storage::{ApplyError, ShardStore, Worker};
use tokio::sync::Notify;

use crate::followers::Followers;

/// The least time between two events of one kind.
const TELL_EVERY: Duration = Duration::from_secs(60);

pub struct Shared {
    pub store: ShardStore,
    pub(crate) maps: Arc<Maps>,
    /// A worker for each serving thread. Helpers take those that are free.
    pub workers: Vec<Mutex<Worker>>,
    pub(crate) wakes: Wakes,
    pub(crate) followers: Followers,
    /// Held by the thread that has the shards apply the roster's steps.
    pub(crate) driving: tokio::sync::Mutex<()>,
    /// The first fault from which no optimizer could take over.
    failure: OnceLock<String>,
    /// The last refusal for lack of memory, and the last update that overflowed.
    shortage: Trouble,
    overflow: Trouble,
    /// The roster's [mark](ShardStore::mark), as last seen.
    mark: Mutex<(u64, u64)>,
    /// The highest epoch that any master has presented.
    master: AtomicU64,
    /// The latest sync step that this server has begun to apply, or has had others apply.
    pub(crate) closing_step: AtomicU64,
    /// The number of saves that have frozen shards here.
    pub(crate) saves: AtomicUsize,
    /// The last number given to a hold or a save.
    number: AtomicU64,
}

#[derive(Default)]
pub(crate) struct Wakes {
    /// A map is installed, or this server has taken a shard over.
    pub(crate) roles: Notify,
    /// For each shard and the roster: the same, or a peer has acknowledged some of its log.
    acknowledged: Vec<Notify>,
    /// A peer has acknowledged some of any log.
    pub(crate) any_acknowledged: Notify,
    /// The roster has changed in any way.
    pub(crate) changed: Notify,
    /// The roster's mark has changed. If all requests woke the trainers, a step's cost would be
    /// quadratic in their number.
    pub(crate) marked: Notify,
    /// For each serving thread: the roster may have closed a step, which that thread should drive.
    pub(crate) due: Vec<Notify>,
    /// A log may have grown.
    pub(crate) written: Notify,
    /// The state that the server reports may have changed.
    pub(crate) news: Notify,
}

/// The last event of one kind that the master is told of, with a rising number, and its time.
#[derive(Default)]
struct Trouble(Mutex<Option<((u64, String), Duration)>>);

impl Trouble {
    /// Returns whether there is news.
    fn note(&self, what: &str, now: Duration) -> bool {
        let last = &mut *self.0.lock();
        let is_due = last.as_ref().is_none_or(|(_, at)| now.saturating_sub(*at) > TELL_EVERY);
        if is_due {
            tracing::warn!("{what}");
            let number = last.as_ref().map_or(1, |((number, _), _)| number + 1);
            *last = Some(((number, what.into()), now));
        }
        is_due
    }

    fn told(&self) -> Option<(u64, String)> {
        self.0.lock().as_ref().map(|(told, _)| told.clone())
    }
}

impl Shared {
    pub fn new(store: ShardStore, threads: usize) -> Arc<Self> {
        let notifies = |count| Vec::from_iter((0..count).map(|_| Notify::new()));
        let (acknowledged, due) = (notifies(store.sharding().count() + 1), notifies(threads));
        Arc::new(Self {
            store,
            maps: Maps::new(Refusal::StaleMap),
            workers: (0..threads).map(|_| Mutex::default()).collect(),
            wakes: Wakes { acknowledged, due, ..Wakes::default() },
            followers: Followers::default(),
            driving: tokio::sync::Mutex::default(),
            failure: OnceLock::new(),
            shortage: Trouble::default(),
            overflow: Trouble::default(),
            mark: Mutex::default(),
            master: AtomicU64::default(),
            closing_step: AtomicU64::default(),
            saves: AtomicUsize::default(),
            number: AtomicU64::default(),
        })
    }

    pub(crate) fn next_number(&self) -> u64 {
        self.number.fetch_add(1, Relaxed) + 1
    }

    /// Notified when the shard's role changes, or a peer acknowledges some of its log.
    pub(crate) fn acknowledged(&self, shard: ShardId) -> &Notify {
        self.wakes.acknowledged.get(shard.0 as usize).unwrap_or(&self.wakes.roles)
    }

    /// Wakes the tasks that a change to the roster concerns. `thread` drives any closed step.
    pub(crate) fn roster_changed(&self, thread: usize) {
        let mut seen = self.mark.lock();
        let mark = self.store.mark();
        let is_marked = std::mem::replace(&mut *seen, mark) != mark;
        drop(seen);
        if is_marked {
            self.wakes.marked.notify_waiters();
        }
        self.wakes.changed.notify_waiters();
        self.wakes.written.notify_waiters();
        self.wakes.due[thread].notify_one();
    }

    /// Wakes everyone, since any shard may have come or gone.
    pub(crate) fn roles_changed(&self) {
        let Wakes { roles, acknowledged, any_acknowledged, changed, marked, due, written, news } =
            &self.wakes;
        let all = [roles, any_acknowledged, changed, marked, written, news];
        all.into_iter().chain(acknowledged).for_each(Notify::notify_waiters);
        due[0].notify_one();
    }

    /// Wakes the master's wait for a report.
    pub fn tell_news(&self) {
        self.wakes.news.notify_waiters();
    }

    pub(crate) fn tell_if_full(&self, refusal: &Refusal, now: Duration) {
        if matches!(refusal, Refusal::Full(why) if self.shortage.note(why, now)) {
            self.tell_news();
        }
    }

    /// Stops training here. The master decides what becomes of the job, once it has heard why.
    pub(crate) fn fail(&self, why: String) -> Refusal {
        let first = self.failure.get_or_init(|| {
            tracing::error!("{why}");
            why
        });
        self.roles_changed();
        Refusal::Failed(first.clone())
    }

    /// After a failure in sync mode, a step may be half applied, so nothing more is served. In the
    /// other modes every row is whole, and the model can still be read and saved.
    pub fn check_health(&self) -> Result<(), Refusal> {
        if self.store.mode() == Mode::Sync { self.check_can_train() } else { Ok(()) }
    }

    pub(crate) fn check_can_train(&self) -> Result<(), Refusal> {
        self.failure.get().map_or(Ok(()), |fault| Err(Refusal::Failed(fault.clone())))
    }

    pub fn check_master(&self, master: Epoch) -> Result<(), Refusal> {
        let latest = Epoch(self.master.fetch_max(master.0, Relaxed));
        if master < latest {
            return Err(Refusal::Fenced(format!("master {master} was superseded by {latest}")));
        }
        if latest < master {
            // A paused master keeps its connection, so its holds would keep training paused too.
            self.store.release(None);
            self.roster_changed(0);
        }
        Ok(())
    }

    /// Runs `work` with the worker of `thread`, or with another if a helper has that one.
    pub(crate) fn with_worker<T>(
        &self,
        (thread, now): (usize, Duration),
        work: impl FnOnce(&mut Worker) -> Result<T, ApplyError>,
    ) -> Result<T, Refusal> {
        self.check_health()?;
        let (earlier, later) = self.workers.split_at(thread);
        let free = later.iter().chain(earlier).find_map(Mutex::try_lock);
        let mut worker = free.unwrap_or_else(|| later[0].lock());
        let outcome = work(&mut worker);
        let has_overflowed = worker.take_overflow().is_some_and(|it| self.overflow.note(&it, now));
        if worker.has_fallen_back() || has_overflowed {
            self.tell_news();
        }
        outcome.map_err(|error| match error {
            ApplyError::Refused(refusal) => refusal,
            ApplyError::Fault(fault) => self.fail(fault),
        })
    }

    pub fn server_state(&self) -> ServerState {
        let step = self.closing_step.load(Relaxed);
        ServerState {
            full: self.shortage.told(),
            overflow: self.overflow.told(),
            failure: self.failure.get().map(|reason| Failure { reason: reason.clone(), step }),
            ..self.store.server_state()
        }
    }
}
