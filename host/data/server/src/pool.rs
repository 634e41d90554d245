//! The threads that work on shards.

use std::num::NonZero;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};
use std::{iter, thread};

use parking_lot::Mutex;
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use sateen_model::{Mode, Part, Refusal};
use sateen_storage::{ApplyError, Schema, Shard, ShardStore, Worker};
use tokio::sync::{Notify, oneshot};

/// The least time between two events about updates that overflowed and were left out.
const TELL_OVERFLOW_EVERY: Duration = Duration::from_secs(60);

/// The threads for shards. A job runs to its end even if the future that awaits it is dropped.
pub(crate) struct Pool {
    threads: ThreadPool,
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    pub(crate) shard_store: ShardStore,
    /// One worker for each thread of the pool, so only a swap contends for these locks.
    pub(crate) workers: Vec<Mutex<Worker>>,
    /// The first fault from which no optimizer could take over.
    pub(crate) failure: OnceLock<String>,
    /// The last overflow reported to the master, with a rising number, and the time of that report.
    pub(crate) overflow: Mutex<Option<((u64, String), Instant)>>,
    /// Notified when the state that the server reports may have changed.
    pub(crate) news: Notify,
    /// Notified when a log may have grown.
    pub(crate) written: Notify,
    /// The time that all threads have spent on shards since the last report.
    pub(crate) busy_nanos: AtomicU64,
    /// The number of jobs that were handed to the pool and have not ended.
    jobs: AtomicU64,
}

impl Shared {
    /// After a failure in sync mode, a step may be half applied, so nothing more is served. In the
    /// other modes every row is whole, and the model can still be read and saved.
    pub(crate) fn check_health(&self) -> Result<(), Refusal> {
        if self.shard_store.mode() == Mode::Sync { self.check_can_train() } else { Ok(()) }
    }

    pub(crate) fn check_can_train(&self) -> Result<(), Refusal> {
        self.failure.get().map_or(Ok(()), |fault| Err(Refusal::Failed(fault.clone())))
    }

    /// Returns once there is a failure.
    pub(crate) async fn failed(&self) -> String {
        loop {
            let news = self.news.notified();
            match self.failure.get() {
                Some(failure) => return failure.clone(),
                None => news.await,
            }
        }
    }

    /// Works on each of `items` in parallel, and stops at the first refusal.
    pub(crate) fn each<I: Send, T: Send>(
        &self,
        items: impl IntoParallelIterator<Item = I>,
        work: impl Fn(I, &mut Worker) -> Result<T, ApplyError> + Sync,
    ) -> Result<Vec<T>, Refusal> {
        items.into_par_iter().map(|item| self.with_worker(|worker| work(item, worker))).collect()
    }

    pub(crate) fn with_worker<T>(
        &self,
        work: impl FnOnce(&mut Worker) -> Result<T, ApplyError>,
    ) -> Result<T, Refusal> {
        self.check_health()?;
        let (began, mut worker) =
            (Instant::now(), self.workers[rayon::current_thread_index().unwrap_or(0)].lock());
        let outcome = work(&mut worker);
        self.busy_nanos.fetch_add(began.elapsed().as_nanos() as u64, Relaxed);
        if worker.has_fallen_back() {
            self.news.notify_waiters();
        }
        if let Some(overflow) = worker.take_overflow() {
            self.tell_overflow(overflow);
        }
        outcome.map_err(|error| match error {
            ApplyError::Refused(refusal) => refusal,
            ApplyError::Fault(fault) => {
                let first = self.failure.get_or_init(|| fault);
                self.news.notify_waiters();
                Refusal::Failed(first.clone())
            }
        })
    }

    fn tell_overflow(&self, overflow: String) {
        let last = &mut *self.overflow.lock();
        if last.as_ref().is_none_or(|(_, at)| at.elapsed() > TELL_OVERFLOW_EVERY) {
            tracing::warn!("{overflow}");
            let number = last.as_ref().map_or(1, |((number, _), _)| number + 1);
            *last = Some(((number, overflow), Instant::now()));
            self.news.notify_waiters();
        }
    }

    /// All parts are checked before any is used, so that a bad message changes nothing.
    pub(crate) fn check_values(&self, schema: &Schema, parts: &[Part]) -> Result<(), Refusal> {
        let sharding = self.shard_store.sharding();
        self.each(parts, |part, worker| Ok(Shard::check_values(sharding, schema, part, worker)?))
            .map(drop)
    }
}

impl Pool {
    pub(crate) fn new(shard_store: ShardStore) -> anyhow::Result<Self> {
        let count = thread::available_parallelism()
            .map_or(1, NonZero::get)
            .min(shard_store.sharding().count());
        let threads =
            ThreadPoolBuilder::new().num_threads(count).thread_name(|n| format!("shards-{n}"));
        let workers = (0..count).map(|_| Mutex::default()).collect();
        let (failure, overflow, news, written, busy_nanos, jobs) = Default::default();
        let shared =
            Shared { shard_store, workers, failure, overflow, news, written, busy_nanos, jobs };
        Ok(Self { threads: threads.build()?, shared: shared.into() })
    }

    pub(crate) async fn run<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let shared = self.shared.clone();
        shared.jobs.fetch_add(1, Relaxed);
        on(&self.threads, move || (work(&shared), shared.jobs.fetch_sub(1, Relaxed)).0).await
    }

    /// Whether no job runs. Then no optimizer locks a shard until this thread hands out more work.
    pub(crate) fn is_idle(&self) -> bool {
        self.shared.jobs.load(Relaxed) == 0
    }

    /// Works on `items` in the calling thread, with up to `helpers` of the pool's threads. That
    /// saves two waits for a thread to wake. It blocks the caller, so `work` must not wait.
    pub(crate) fn lead<I: Send>(
        &self,
        items: Vec<I>,
        helpers: usize,
        work: impl Fn(I) -> Result<(), Refusal> + Sync,
    ) -> Result<(), Refusal> {
        let (items, refusal) = (Mutex::new(items.into_iter()), OnceLock::new());
        let share = || {
            let began = Instant::now();
            if let Err(first) = iter::from_fn(|| items.lock().next()).try_for_each(&work) {
                refusal.get_or_init(|| first);
            }
            self.shared.busy_nanos.fetch_add(began.elapsed().as_nanos() as u64, Relaxed);
        };
        match helpers.min(self.shared.workers.len() - 1) {
            0 => share(),
            helpers => self.threads.in_place_scope(|scope| {
                (0..helpers).for_each(|_| scope.spawn(|_| share()));
                share();
            }),
        }
        refusal.into_inner().map_or(Ok(()), Err)
    }

    /// As [`Self::run`], for work that may add to the logs.
    pub(crate) async fn write<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        self.run(|shared| (work(shared), shared.written.notify_waiters()).0).await
    }
}

pub(crate) async fn on<T: Send + 'static>(
    pool: &ThreadPool,
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let (done, result) = oneshot::channel();
    pool.spawn(move || drop(done.send(work())));
    result.await.unwrap_or_else(|_| Err(Refusal::Failed("the server is stopping".into())))
}
