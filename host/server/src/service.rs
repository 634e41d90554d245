//! Answers the server's RPC interface.

use std::cell::Cell;
use std::num::NonZero;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::thread;

use anyhow::Context;
use sateen_cluster::machine_memory;
use sateen_model::{
    Epoch, Mode, Parameter, ParameterId, Position, Progress, Refusal, ServerId, ShardMap, Sharding,
    Stamp, Trainer,
};
use sateen_params::checkpoint::Checkpoint;
use sateen_params::{Admission, Barrier, Schema, Worker};
use sateen_spec::{JobDir, StoredJob, suggest};
use sateen_wire::{Order, Parcel, ServerService};

use crate::optimizers::Optimizers;
use crate::save::Hold;
use crate::shards::Shards;
use crate::steps::Steps;
use crate::swap::Swaps;

/// Tables and dense tensors in one job. It keeps a checkpoint's description within one message.
const MAX_PARAMETERS: usize = 4096;

pub(crate) struct Service {
    id: ServerId,
    mode: Mode,
    seed: u64,
    swaps: Swaps,
    steps: Rc<Steps>,
    /// Of the shard map; `None` until the master assigns one.
    epoch: Cell<Option<Epoch>>,
    /// The highest that any master has presented.
    master: Cell<Epoch>,
}

impl Service {
    pub(crate) async fn start(
        dir: &JobDir,
        stored: &StoredJob,
        id: ServerId,
        sateen: &Path,
    ) -> anyhow::Result<Self> {
        let job = &stored.job;
        let (servers, sharding) = job
            .servers
            .as_ref()
            .zip(Sharding::new(stored.shards))
            .context("the job has no servers")?;
        let owned: Vec<_> = sharding
            .shards()
            .filter(|&shard| ShardMap::first_owner(shard, servers.instances) == id)
            .collect();
        let threads =
            thread::available_parallelism().map_or(1, NonZero::get).min(owned.len()).max(1);
        let mut workers = Vec::from_iter((0..threads).map(|_| Worker::default()));
        let optimizers = Optimizers::start(dir, stored, sateen, &mut workers)?;
        let shards = Shards::new(
            sharding,
            &owned,
            servers.needs.usable_memory().unwrap_or_else(machine_memory),
            workers,
        )?;
        let steps =
            Steps::new(shards, Barrier::new(job.mode, stored.trainers(), stored.start.step));
        let (swaps, (epoch, master)) = (Swaps::new(optimizers, steps.clone())?, Default::default());
        let service = Self { id, mode: job.mode, seed: job.seed, swaps, steps, epoch, master };
        if let Some(path) = &stored.resume {
            service.restore(Checkpoint::open(path)?).await?;
        }
        Ok(service)
    }

    async fn restore(&self, checkpoint: Checkpoint) -> Result<(), Refusal> {
        for saved in checkpoint.manifest().parameters() {
            self.register(saved.parameter.clone())?;
        }
        let schemas = self.steps.schemas.borrow().clone();
        self.steps.shards.restore(checkpoint, schemas, self.mode).await
    }

    fn register(&self, parameter: Parameter) -> Result<Arc<Schema>, Refusal> {
        let lineups = &self.swaps.optimizers.lineups;
        let Some(lineup) = lineups.get(parameter.optimizer()).cloned() else {
            let hint = suggest(parameter.optimizer(), lineups.keys().map(String::as_str));
            return Err(parameter
                .invalid(format!("the job has no optimizer `{}`; {hint}", parameter.optimizer())));
        };
        let mut schemas = self.steps.schemas.borrow_mut();
        if schemas.len() >= MAX_PARAMETERS && !schemas.contains_key(&parameter.id()) {
            return Err(
                parameter.invalid(format!("a job can have at most {MAX_PARAMETERS} parameters"))
            );
        }
        let new = || Arc::new(Schema { parameter: parameter.clone(), lineup, seed: self.seed });
        let schema = schemas.entry(parameter.id()).or_insert_with(new);
        if schema.parameter != parameter {
            let describe =
                |it: &Parameter| format!("{} under optimizer `{}`", it.kind(), it.optimizer());
            let (name, old, new) =
                (schema.parameter.name(), describe(&schema.parameter), describe(&parameter));
            return Err(Refusal::Invalid(format!(
                "`{name}` is already {old}, so it cannot be {new}"
            )));
        }
        Ok(schema.clone())
    }

    fn check_epoch(&self, epoch: Epoch) -> Result<(), Refusal> {
        if self.epoch.get() == Some(epoch) { Ok(()) } else { Err(Refusal::StaleMap) }
    }

    fn check_master(&self, master: Epoch) -> Result<(), Refusal> {
        if master < self.master.get() {
            return Err(Refusal::Fenced(format!(
                "master {master} was superseded by {}",
                self.master.get()
            )));
        }
        if self.master.replace(master) < master {
            // A master that is paused keeps its connection, and would keep training paused too.
            self.steps.change(Barrier::release_all);
        }
        Ok(())
    }

    fn schema_of(&self, parcel: &Parcel) -> Result<Arc<Schema>, Refusal> {
        self.check_epoch(parcel.epoch)?;
        self.steps.schema(parcel.parameter)
    }
}

impl ServerService for Service {
    type Hold = Hold;

    async fn declare(&self, parameter: Parameter, by: Option<Trainer>) -> Result<bool, Refusal> {
        let schema = self.register(parameter)?;
        let (parameter, shards) = (&schema.parameter, &self.steps.shards);
        let is_here = |&key: &u64| shards.owns(shards.sharding().of_key(parameter, key));
        let slices = (0..parameter.slices()).filter(is_here).count() as u64;
        loop {
            let changed = self.steps.changed.notified();
            if shards.keys(parameter.id()).await? >= slices {
                return Ok(false);
            }
            if self.steps.read(|barrier| barrier.may_initialize(by.map(|trainer| trainer.id))) {
                return Ok(true);
            }
            tokio::select! {
                () = changed => {}
                _ = shards.fault() => {}
            }
        }
    }

    async fn initialize(&self, parcel: Parcel) -> Result<(), Refusal> {
        self.steps.shards.initialize(self.schema_of(&parcel)?, parcel.parts).await?;
        self.steps.changed.notify_waiters();
        Ok(())
    }

    async fn pull(&self, parcel: Parcel) -> Result<Vec<Vec<f32>>, Refusal> {
        self.steps.shards.pull(self.schema_of(&parcel)?, parcel.parts).await
    }

    async fn push(&self, parcel: Parcel, stamp: Stamp) -> Result<(), Refusal> {
        let schema = self.schema_of(&parcel)?;
        match (self.steps.read(|barrier| barrier.admit(stamp.id.trainer, stamp.step))?, self.mode) {
            (Admission::Past, _) => Ok(()),
            (Admission::Open, Mode::Sync) => {
                self.steps.shards.stage(schema, parcel.parts, stamp).await
            }
            (Admission::Open, _) => self.steps.shards.apply(schema, parcel.parts, stamp).await,
        }
    }

    async fn end(&self, epoch: Epoch, trainer: Trainer, progress: Progress) -> Result<(), Refusal> {
        self.check_epoch(epoch)?;
        progress.pushed.iter().try_for_each(|&id| self.steps.schema(id).map(drop))?;
        let ended = progress.ended;
        self.steps.change(|barrier| barrier.end(trainer, progress))?;
        self.steps.until(|barrier| barrier.may_go_on(ended)).await
    }

    async fn leave(&self, trainer: Trainer) -> Result<(), Refusal> {
        self.steps.change(|barrier| barrier.leave(trainer))
    }

    async fn rows(&self, epoch: Epoch, table: ParameterId) -> Result<u64, Refusal> {
        self.check_epoch(epoch)?;
        self.steps.shards.keys(table).await
    }

    async fn await_step(&self, step: u64) -> Result<u64, Refusal> {
        // Asking where the job stands works even after a fault.
        if step > 0 {
            self.steps.until(|barrier| barrier.step() >= step || barrier.is_over()).await?;
        }
        Ok(self.steps.read(Barrier::step))
    }

    async fn assign(&self, master: Epoch, map: ShardMap) -> Result<(), Refusal> {
        self.check_master(master)?;
        if self.epoch.get().is_some_and(|epoch| map.epoch() < epoch) {
            return Err(Refusal::StaleMap);
        }
        let shards = &self.steps.shards;
        let mut owners = map.sharding().shards().zip(map.owners());
        if map.sharding() != shards.sharding()
            || !owners.all(|(shard, &owner)| shards.owns(shard) == (owner == self.id))
        {
            return Err(Refusal::Invalid(format!(
                "the map gives server {} other shards than it holds",
                self.id
            )));
        }
        self.epoch.set(Some(map.epoch()));
        Ok(())
    }

    async fn fence(&self, master: Epoch, trainer: Trainer) -> Result<(Progress, bool), Refusal> {
        self.check_master(master)?;
        self.steps.change(|barrier| barrier.fence(trainer))
    }

    async fn settle(
        &self,
        master: Epoch,
        trainer: Trainer,
        progress: Progress,
        leaves: bool,
    ) -> Result<(), Refusal> {
        self.check_master(master)?;
        self.steps.change(|barrier| barrier.settle(trainer, progress, leaves))?;
        // So that the master cannot miss a fault which made this trainer exit.
        self.steps.shards.check_health()
    }

    async fn watch(&self, master: Epoch) -> Result<String, Refusal> {
        self.check_master(master)?;
        let fault = self.steps.shards.fault().await;
        tracing::error!("{fault}");
        Ok(fault)
    }

    fn hold(&self, master: Epoch) -> Result<(Position, Hold), Refusal> {
        self.check_master(master)?;
        Ok(Hold::take(&self.steps))
    }

    async fn order(&self, master: Epoch, order: Order) -> Result<serde_json::Value, Refusal> {
        self.check_master(master)?;
        self.swaps.obey(order).await
    }
}
