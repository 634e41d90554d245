//! A server's part in swapping an optimizer.

use std::cell::Cell;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use rayon::{ThreadPool, ThreadPoolBuilder};
use sateen_model::{Refusal, VersionId};
use sateen_params::{Barrier, HoldId, Lineup, Sampler, Schema, Shard};
use sateen_spec::ActivePlugin;
use sateen_wire::{Comparison, Order, Pinned, Slots, Standing};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::optimizers::Optimizers;
use crate::shadow;
use crate::shards::{Shared, on};
use crate::steps::Steps;

/// Behind training, but not starved by it.
const NICENESS: i32 = 10;

pub(crate) struct Swaps {
    pub(crate) optimizers: Arc<Optimizers>,
    steps: Rc<Steps>,
    /// One thread, so that what one master has begun ends before its successor's work.
    background: ThreadPool,
    /// The number and the step of the last switch.
    switched: Cell<(u64, u64)>,
}

fn failed(error: impl ToString) -> Refusal {
    Refusal::Failed(error.to_string())
}

impl Swaps {
    pub(crate) fn new(optimizers: Optimizers, steps: Rc<Steps>) -> anyhow::Result<Self> {
        let background = ThreadPoolBuilder::new()
            .num_threads(1)
            .thread_name(|_| "swaps".into())
            // On Linux, this is the thread's own.
            .start_handler(|_| _ = rustix::process::nice(NICENESS))
            .build()?;
        Ok(Self { optimizers: optimizers.into(), steps, background, switched: Cell::default() })
    }

    pub(crate) async fn obey(&self, order: Order) -> Result<Value, Refusal> {
        Ok(match order {
            Order::Prepare { optimizer, version, after, plugin } => {
                json!(self.prepare(&optimizer, version, after, plugin).await?)
            }
            Order::Pin { switch } => json!(match self.switched.get() {
                (last, step) if last >= switch => Pinned { step, has_switched: true },
                _ => Pinned { step: self.steps.change(Barrier::pin), has_switched: false },
            }),
            Order::Switch { switch, step, optimizer, stack } => {
                json!(self.switch(switch, step, self.lineup(&optimizer)?, &stack).await?)
            }
            Order::Await { step, versions } => json!(self.await_standing(step, &versions).await?),
            Order::Pass { optimizer, version } => {
                self.lineup(&optimizer)?.pass(version);
                json!(self.standing())
            }
            Order::Keep(versions) => json!(self.keep(versions).await?),
            Order::Shadow { optimizer, plugins, steps, limit } => {
                json!(self.shadow(self.lineup(&optimizer)?, plugins, steps, limit).await?)
            }
        })
    }

    fn lineup(&self, name: &str) -> Result<&Arc<Lineup>, Refusal> {
        let unknown = || Refusal::Invalid(format!("the job has no optimizer `{name}`"));
        self.optimizers.lineups.get(name).ok_or_else(unknown)
    }

    /// `work` gets the parameters that are known now. Later ones begin with the slots they need.
    async fn in_background<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Optimizers, &Shared, &[Arc<Schema>]) -> Result<T, Refusal> + Send + 'static,
    ) -> Result<T, Refusal> {
        let (optimizers, shared) = (self.optimizers.clone(), self.steps.shards.shared.clone());
        let schemas = Vec::from_iter(self.steps.schemas.borrow().values().cloned());
        on(&self.background, move || work(&optimizers, &shared, &schemas)).await
    }

    async fn prepare(
        &self,
        name: &str,
        version: VersionId,
        after: VersionId,
        active: ActivePlugin,
    ) -> Result<Slots, Refusal> {
        let lineup = self.lineup(name)?.clone();
        self.in_background(move |optimizers, shared, schemas| {
            let plugin = optimizers.load(&active).map_err(failed)?;
            plugin.try_on_scratch(&active.params).map_err(failed)?;
            let mut slots = None;
            for worker in &shared.workers {
                let optimizer = plugin.configure(&active.params).map_err(failed)?;
                if slots.get_or_insert_with(|| optimizer.slots().to_vec()) != optimizer.slots() {
                    return Err(failed("its instances declare different slots"));
                }
                worker.lock().add(version, optimizer);
            }
            let layout = lineup.add(version, slots.unwrap_or_default(), after)?;
            for schema in schemas.iter().filter(|schema| Arc::ptr_eq(&schema.lineup, &lineup)) {
                for shard in shared.shards.values() {
                    Shard::add_slots(|| shard.lock(), schema, &layout)?;
                }
            }
            Ok([lineup.top().slots.clone(), layout.slots.clone()])
        })
        .await
    }

    async fn switch(
        &self,
        number: u64,
        step: u64,
        lineup: &Lineup,
        stack: &[VersionId],
    ) -> Result<(), Refusal> {
        let is_due = || self.switched.get().0 < number;
        if is_due() {
            self.steps.change(|barrier| barrier.move_hold(HoldId::PIN, step))?;
            self.steps.until(|barrier| barrier.step() >= step).await?;
        }
        if is_due() {
            lineup.switch(stack)?;
            self.switched.set((number, step));
            tracing::info!("switched an optimizer at step {step}");
            self.steps.change(|barrier| barrier.release(HoldId::PIN));
        }
        Ok(())
    }

    fn standing(&self) -> Standing {
        let faults = self.optimizers.lineups.values().flat_map(|lineup| lineup.faults()).collect();
        Standing { step: self.steps.read(Barrier::step), faults }
    }

    async fn await_standing(&self, step: u64, versions: &[VersionId]) -> Result<Standing, Refusal> {
        loop {
            let (fell_back, standing) =
                (self.steps.shards.shared.fell_back.notified(), self.standing());
            if standing.step >= step || versions.iter().any(|it| standing.faults.contains_key(it)) {
                return Ok(standing);
            }
            tokio::select! {
                () = fell_back => {}
                reached = self.steps.until(|barrier| barrier.step() >= step) => reached?,
            }
        }
    }

    async fn keep(&self, versions: Vec<VersionId>) -> Result<(), Refusal> {
        self.in_background(move |optimizers, shared, schemas| {
            let lineups = optimizers.lineups.values();
            let kept = Vec::from_iter(lineups.flat_map(|lineup| lineup.retain(&versions)));
            for shard in shared.shards.values() {
                // Whoever has the shard may still be running a version that was just forgotten.
                drop(shard.lock());
                for schema in schemas {
                    let _dropped = shard.lock().retain_slots(schema, &kept);
                }
            }
            for worker in &shared.workers {
                let _dropped = worker.lock().retain(|it| kept.iter().any(|own| own.version == it));
            }
            Ok(())
        })
        .await
    }

    async fn shadow(
        &self,
        lineup: &Lineup,
        plugins: [ActivePlugin; 2],
        steps: u64,
        limit: Duration,
    ) -> Result<Comparison, Refusal> {
        struct Sampling<'a>(&'a Lineup);
        impl Drop for Sampling<'_> {
            fn drop(&mut self) {
                self.0.sample(None);
            }
        }
        let sampler = Arc::new(Sampler::default());
        lineup.sample(Some(sampler.clone()));
        let (sampling, last) = (Sampling(lineup), self.steps.read(Barrier::step) + steps);
        let _ = timeout(limit, self.steps.until(|it| it.step() >= last || it.is_over())).await;
        drop(sampling);
        self.in_background(move |optimizers, _, _| {
            let [current, candidate] = plugins
                .map(|active| anyhow::Ok(optimizers.load(&active)?.configure(&active.params)?));
            shadow::compare([current.map_err(failed)?, candidate.map_err(failed)?], sampler.take())
        })
        .await
    }
}
