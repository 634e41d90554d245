//! Answers the server's RPC interface.

use std::cell::Cell;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, anyhow};
use sateen_checkpoint::Checkpoint;
use sateen_job_folder::JobDir;
use sateen_model::{
    Answer, Append, Appended, Closing, Epoch, Failure, Parameter, Query, Refusal, Reply, Report,
    Request, ServerId, ServerState, ShardId, ShardMap, Sharding, Stamp,
};
use sateen_storage::{Origin, ShardStore};
use sateen_wire::{Attempts, Increments, Order, Parcel, ServerService};
use serde_json::{Value, json};
use tokio::sync::SetOnce;
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::memory::Memory;
use crate::optimizers::Optimizers;
use crate::pool::Pool;
use crate::save::{Frozen, Hold};
use crate::state::State;

/// The longest wait for a report, which is also a heartbeat and carries the job's step.
const REPORT_EVERY: Duration = Duration::from_millis(100);
/// The load is a mean over about this time.
const LOAD_SECONDS: f64 = 2.0;

pub(crate) struct Service {
    state: Rc<State>,
    optimizers: Optimizers,
    /// Why this server cannot run the job's optimizers.
    unfit: SetOnce<String>,
    /// The highest epoch that any master has presented.
    master: Cell<Epoch>,
    /// The time of the last report, and the load at that time.
    load: Cell<(Instant, f64)>,
}

impl Service {
    pub(crate) fn start(dir: &JobDir, id: ServerId, sateen: &Path) -> anyhow::Result<Self> {
        let stored = dir.stored_job()?;
        let (job, sharding) = (&stored.job, Sharding::new(stored.shards));
        let (servers, sharding) =
            job.servers.as_ref().zip(sharding).context("the job has no servers")?;
        let memory = Memory::new(&servers.needs);
        let pool =
            Pool::new(ShardStore::new(id, job.mode, job.seed, sharding, memory.host.most_bytes))?;
        Ok(Self {
            state: State::new(pool, dir.credentials()?, memory).into(),
            optimizers: Optimizers::new(dir, sateen)?,
            unfit: SetOnce::new(),
            master: Cell::default(),
            load: (Instant::now(), 0.0).into(),
        })
    }

    /// Runs the background tasks. Returns only if the server is of no more use.
    pub(crate) async fn run(&self) -> anyhow::Error {
        let (state, shared) = (&self.state, &self.state.pool.shared);
        let train = async {
            let refusal = tokio::select! {
                refusal = state.drive_steps() => refusal,
                fault = shared.failed() => Refusal::Failed(fault),
            };
            // The master decides what becomes of the job, once it has heard why.
            tracing::error!("{}", shared.failure.get_or_init(|| refusal.to_string()));
            state.roles_changed();
            std::future::pending().await
        };
        tokio::select! {
            Err(refusal) = async { tokio::try_join!(state.follow_maps(), state.copy_to_learner()) } => refusal.into(),
            why = self.unfit.wait() => anyhow!("cannot load an optimizer: {why}"),
            never = train => never,
        }
    }

    fn check_master(&self, master: Epoch) -> Result<(), Refusal> {
        let latest = self.master.get();
        if master < latest {
            return Err(Refusal::Fenced(format!("master {master} was superseded by {latest}")));
        }
        if self.master.replace(master) < master {
            // A paused master keeps its connection, so its holds would keep training paused too.
            self.state.shard_store().release(None);
            self.state.roster_changed();
        }
        Ok(())
    }

    fn server_state(&self) -> ServerState {
        let shared = &self.state.pool.shared;
        let step = self.state.closing_step.get();
        ServerState {
            full: self.state.shortage.borrow().told.clone(),
            overflow: shared.overflow.lock().as_ref().map(|(told, _)| told.clone()),
            failure: shared.failure.get().map(|reason| Failure { reason: reason.clone(), step }),
            ..shared.shard_store.server_state()
        }
    }

    fn measure_load(&self) -> f64 {
        let (shared, (since, load)) = (&self.state.pool.shared, self.load.get());
        let seconds = since.elapsed().as_secs_f64().max(f64::MIN_POSITIVE);
        let busy = shared.busy_nanos.swap(0, Relaxed) as f64 / 1e9 / shared.workers.len() as f64;
        let load = load + (busy / seconds - load) * (1.0 - (-seconds / LOAD_SECONDS).exp());
        self.load.set((Instant::now(), load));
        load.clamp(0.0, 1.0)
    }
}

impl ServerService for Service {
    type Hold = Hold;
    type Frozen = Frozen;

    async fn declare(&self, parameter: Parameter, shards: Vec<ShardId>) -> Result<u64, Refusal> {
        self.state.serving(shards.iter().copied()).await?;
        self.state.measure_memory();
        let declare = self.state.pool.write(move |shared| {
            let _room = shared.shard_store.room_to_declare(&parameter, &shards)?;
            shared.each(shards, |shard, _| Ok(shared.shard_store.declare(shard, &parameter)?))
        });
        let declared = declare.await.inspect_err(|it| self.state.tell_if_full(it))?;
        let (keys, receipts): (Vec<_>, Vec<_>) = declared.into_iter().unzip();
        self.state.safe(receipts).await.map(|()| keys.iter().sum())
    }

    async fn initialize(&self, parcel: Parcel) -> Result<(), Refusal> {
        self.state.initialize(parcel).await
    }

    async fn pull<'a>(
        &self,
        parcel: Parcel,
        answer: impl FnOnce(usize) -> &'a mut [u8],
    ) -> Result<(), Refusal> {
        self.state.pull(parcel, answer).await
    }

    async fn push(&self, parcel: Parcel, stamp: Stamp) -> Result<u64, Refusal> {
        self.state.push(parcel, stamp).await
    }

    async fn reserve(&self, parcel: Parcel, stamp: Stamp) -> Result<u64, Refusal> {
        self.state.reserve(parcel, stamp).await
    }

    async fn ask(&self, request: Request) -> Result<Reply, Refusal> {
        self.state.ask(&request).await
    }

    async fn query(&self, query: Query) -> Result<Answer, Refusal> {
        self.state.query(query).await
    }

    async fn exchange(&self, map: ShardMap) -> Result<Option<Arc<ShardMap>>, Refusal> {
        self.state.exchange(map).await
    }

    async fn close(&self, closing: Closing, shards: Vec<ShardId>) -> Result<(), Refusal> {
        self.state.close(closing.into(), shards).await
    }

    async fn append(
        &self,
        [from, to]: [ServerId; 2],
        appends: Vec<Append>,
    ) -> Result<Appended, Refusal> {
        if to != self.state.shard_store().id() {
            return Err(Refusal::StaleMap);
        }
        let received = spawn_local(self.state.clone().receive(from, appends)).await;
        let extents = received.map_err(|error| Refusal::Failed(error.to_string()))??;
        self.state.measure_memory();
        Ok(Appended { extents, room: self.state.shard_store().budget().room() })
    }

    async fn report(&self, master: Epoch, seen: Option<ServerState>) -> Result<Report, Refusal> {
        self.check_master(master)?;
        let news = async {
            loop {
                let news = self.state.pool.shared.news.notified();
                if seen != Some(self.server_state()) {
                    break;
                }
                news.await;
            }
        };
        let _ = timeout(REPORT_EVERY, news).await;
        self.state.measure_memory();
        Ok(Report {
            host: Some(self.state.memory.host.clone()),
            server_state: self.server_state(),
            load: self.measure_load(),
            calls: self.optimizers.take_calls(),
            ..self.state.shard_store().report()
        })
    }

    async fn order(&self, master: Epoch, order: Order) -> Result<Value, Refusal> {
        self.check_master(master)?;
        let state = &self.state;
        Ok(match order {
            Order::Follow(plan) => {
                let followed = self.optimizers.follow(state, plan).await;
                json!(followed.inspect_err(|why| _ = self.unfit.set(why.to_string()))?)
            }
            Order::Limit(bytes) => {
                state.shard_store().budget().set_limit(bytes.min(state.memory.host.most_bytes));
                Value::Null
            }
            Order::Fill { shards, trainers, start, checkpoint, is_resumed } => {
                let fill = state.pool.run(move |shared| {
                    let from = checkpoint.as_deref().map(Checkpoint::open).transpose();
                    let from = from.map_err(|error| Refusal::Failed(error.to_string()))?;
                    let from = from.as_ref().map(|checkpoint| Origin { checkpoint, is_resumed });
                    let fill = |id| shared.shard_store.fill(id, &trainers, &start, from);
                    shared.each(shards, |id, _| Ok(fill(id)?)).map(drop)
                });
                json!(fill.await?)
            }
            Order::Shadow { optimizer, plugins, steps, limit } => {
                let versions_of =
                    state.shard_store().versions_of(&optimizer).map_err(Refusal::Invalid)?;
                let reach = async |step| {
                    state.router.ask(&mut Attempts::default(), &Request::AwaitStep(step)).await
                };
                let is_enough = async { reach(reach(0).await?.step().saturating_add(steps)).await };
                json!(self.optimizers.shadow(&versions_of, plugins, is_enough, limit).await?)
            }
        })
    }

    async fn hold(&self, master: Epoch, step: u64) -> Result<(u64, Hold), Refusal> {
        self.check_master(master)?;
        Hold::take(&self.state, step).await
    }

    async fn freeze(
        &self,
        master: Epoch,
        step: u64,
        shards: Vec<ShardId>,
        increments: Option<Increments>,
    ) -> Result<Frozen, Refusal> {
        self.check_master(master)?;
        Frozen::take(&self.state, step, shards, increments).await
    }
}
