//! The shards that this server owns, and the threads that work on them.

use std::collections::BTreeMap;
use std::error::Error;
use std::path::PathBuf;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};
use sateen_model::{Mode, ParameterId, Part, Refusal, ShardId, Sharding, Stamp};
use sateen_params::checkpoint::{Checkpoint, CheckpointError, Contents};
use sateen_params::{ApplyError, Budget, Closing, Schema, Shard, Worker};
use sateen_wire::MAX_MESSAGE_BYTES;
use tokio::sync::{Notify, oneshot};
use tokio::task::spawn_blocking;

/// A pull up to this size takes less time than handing it to another thread.
const SMALL_PULL_VALUES: usize = 1024;
/// So that the answer fits a message.
const MAX_PULL_VALUES: usize = MAX_MESSAGE_BYTES / 2 / size_of::<f32>();

/// Work goes on to its end even if the future that waits for it is dropped.
pub(crate) struct Shards {
    pool: ThreadPool,
    pub(crate) shared: Arc<Shared>,
}

pub(crate) struct Shared {
    sharding: Sharding,
    pub(crate) shards: BTreeMap<ShardId, Mutex<Shard>>,
    /// One for each thread of the pool, so only a swap contends for these locks.
    pub(crate) workers: Vec<Mutex<Worker>>,
    /// An optimizer has faulted, and an earlier version has taken over.
    pub(crate) fell_back: Notify,
    /// The first other fault. A step may be half applied then, so nothing more is served.
    fault: OnceLock<String>,
    faulted: Notify,
}

impl Shared {
    fn shard(&self, id: ShardId) -> Result<&Mutex<Shard>, Refusal> {
        self.shards.get(&id).ok_or(Refusal::StaleMap)
    }

    fn check_health(&self) -> Result<(), Refusal> {
        self.fault.get().map_or(Ok(()), |fault| Err(Refusal::Failed(fault.clone())))
    }

    fn with_worker<T>(&self, work: impl FnOnce(&mut Worker) -> T) -> T {
        work(&mut self.workers[rayon::current_thread_index().unwrap_or(0)].lock())
    }

    /// Runs work that calls optimizers, unless one has failed already.
    fn optimize(
        &self,
        shard: ShardId,
        work: impl FnOnce(&mut Shard, &mut Worker) -> Result<(), ApplyError>,
    ) -> Result<(), Refusal> {
        let mut shard = self.shard(shard)?.lock();
        self.check_health()?;
        let (outcome, has_fallen_back) =
            self.with_worker(|worker| (work(&mut shard, worker), worker.has_fallen_back()));
        if has_fallen_back {
            self.fell_back.notify_waiters();
        }
        outcome.map_err(|error| match error {
            ApplyError::Refused(refusal) => refusal,
            ApplyError::Fault(fault) => {
                let first = self.fault.get_or_init(|| fault);
                self.faulted.notify_waiters();
                Refusal::Failed(first.clone())
            }
        })
    }

    /// All parts are checked before any is used, so that a bad message changes nothing.
    fn check_values(&self, schema: &Schema, parts: &[Part]) -> Result<(), Refusal> {
        parts.par_iter().try_for_each(|part| {
            self.shard(part.shard)?;
            self.with_worker(|worker| Shard::check_values(self.sharding, schema, part, worker))
        })
    }
}

impl Shards {
    pub(crate) fn new(
        sharding: Sharding,
        owned: &[ShardId],
        memory: u64,
        workers: Vec<Worker>,
    ) -> anyhow::Result<Self> {
        let budget = Budget::new(memory);
        let pool = ThreadPoolBuilder::new()
            .num_threads(workers.len())
            .thread_name(|n| format!("shards-{n}"));
        let shared = Shared {
            sharding,
            shards: owned.iter().map(|&id| (id, Mutex::new(Shard::new(id, &budget)))).collect(),
            workers: workers.into_iter().map(Mutex::new).collect(),
            fell_back: Notify::new(),
            fault: OnceLock::new(),
            faulted: Notify::new(),
        };
        Ok(Self { pool: pool.build()?, shared: Arc::new(shared) })
    }

    async fn on_pool<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Shared) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        self.check_health()?;
        let shared = self.shared.clone();
        on(&self.pool, move || work(&shared)).await
    }

    pub(crate) fn sharding(&self) -> Sharding {
        self.shared.sharding
    }

    pub(crate) fn owns(&self, shard: ShardId) -> bool {
        self.shared.shards.contains_key(&shard)
    }

    pub(crate) fn check_health(&self) -> Result<(), Refusal> {
        self.shared.check_health()
    }

    /// Returns once an optimizer has failed.
    pub(crate) async fn fault(&self) -> String {
        loop {
            let faulted = self.shared.faulted.notified();
            match self.shared.fault.get() {
                Some(fault) => return fault.clone(),
                None => faulted.await,
            }
        }
    }

    pub(crate) async fn pull(
        &self,
        schema: Arc<Schema>,
        parts: Vec<Part>,
    ) -> Result<Vec<Vec<f32>>, Refusal> {
        self.check_health()?;
        let keys: usize = parts.iter().map(|part| part.keys.len()).sum();
        let values = keys * schema.parameter.most_values_of_a_key();
        if values > MAX_PULL_VALUES {
            return Err(schema
                .parameter
                .invalid(format!("a message can ask for {MAX_PULL_VALUES} values")));
        }
        let check = |shared: &Shared, schema: &Schema, part: &Part| {
            Shard::check_keys(shared.sharding, schema, part)
        };
        if values <= SMALL_PULL_VALUES {
            let unless_busy = |part: &Part| {
                let mut shard = self.shared.shard(part.shard).ok()?.try_lock()?;
                Some(
                    check(&self.shared, &schema, part)
                        .and_then(|()| shard.pull(&schema, &part.keys)),
                )
            };
            if let Some(pulled) = parts.iter().map(unless_busy).collect() {
                return pulled;
            }
        }
        self.on_pool(move |shared| {
            let pull = |part: &Part| {
                check(shared, &schema, part)?;
                shared.shard(part.shard)?.lock().pull(&schema, &part.keys)
            };
            parts.par_iter().map(pull).collect()
        })
        .await
    }

    pub(crate) async fn initialize(
        &self,
        schema: Arc<Schema>,
        parts: Vec<Part>,
    ) -> Result<(), Refusal> {
        self.on_pool(move |shared| {
            shared.check_values(&schema, &parts)?;
            parts
                .par_iter()
                .try_for_each(|part| shared.shard(part.shard)?.lock().initialize(&schema, part))
        })
        .await
    }

    pub(crate) async fn stage(
        &self,
        schema: Arc<Schema>,
        parts: Vec<Part>,
        stamp: Stamp,
    ) -> Result<(), Refusal> {
        self.on_pool(move |shared| {
            shared.check_values(&schema, &parts)?;
            let stage = |part: Part| {
                shared.shard(part.shard)?.lock().stage(&schema, stamp.id, stamp.step, part)
            };
            parts.into_iter().try_for_each(stage)
        })
        .await
    }

    pub(crate) async fn apply(
        &self,
        schema: Arc<Schema>,
        parts: Vec<Part>,
        stamp: Stamp,
    ) -> Result<(), Refusal> {
        self.on_pool(move |shared| {
            shared.check_values(&schema, &parts)?;
            parts.par_iter().try_for_each(|part| {
                shared
                    .optimize(part.shard, |shard, worker| shard.apply(&schema, stamp, part, worker))
            })
        })
        .await
    }

    pub(crate) async fn close(
        &self,
        closing: Closing,
        pushed: Vec<Arc<Schema>>,
    ) -> Result<(), Refusal> {
        self.on_pool(move |shared| {
            shared.shards.par_iter().try_for_each(|(&id, _)| {
                shared.optimize(id, |shard, worker| shard.close(&closing, &pushed, worker))
            })
        })
        .await
    }

    /// The rows or slices of `parameter` that are stored here.
    pub(crate) async fn keys(&self, parameter: ParameterId) -> Result<u64, Refusal> {
        self.on_pool(move |shared| {
            Ok(shared.shards.values().map(|shard| shard.lock().keys(parameter) as u64).sum())
        })
        .await
    }

    pub(crate) async fn save(
        &self,
        folder: PathBuf,
        schemas: Vec<Arc<Schema>>,
    ) -> Result<Contents, Refusal> {
        let shared = self.shared.clone();
        // Not on the pool, and with one shard locked at a time, so that async training goes on.
        let save = move || {
            let mut contents = Contents::default();
            for shard in shared.shards.values() {
                let written = shard.lock().save(&folder, &schemas);
                contents.merge(written?.sync()?);
            }
            Ok::<_, CheckpointError>(contents)
        };
        let failed = |error: &dyn Error| Refusal::Failed(error.to_string());
        let saved = spawn_blocking(save).await.map_err(|error| failed(&error))?;
        self.check_health()?;
        saved.map_err(|error| failed(&error))
    }

    pub(crate) async fn restore(
        &self,
        checkpoint: Checkpoint,
        schemas: BTreeMap<ParameterId, Arc<Schema>>,
        mode: Mode,
    ) -> Result<(), Refusal> {
        self.on_pool(move |shared| {
            let restore =
                |(_, shard): (_, &Mutex<Shard>)| shard.lock().restore(&checkpoint, &schemas, mode);
            shared
                .shards
                .par_iter()
                .try_for_each(restore)
                .map_err(|error| Refusal::Failed(error.to_string()))
        })
        .await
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
