//! Loads optimizer plugins, and runs shadow comparisons, in the background while training goes on.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rayon::{ThreadPool, ThreadPoolBuilder};
use sateen_job_folder::JobDir;
use sateen_model::{ActivePlugin, OptimizerPlan, Refusal, Version};
use sateen_sandbox::{OptimizerPlugin, Plugin, Sandbox};
use sateen_service::Shared;
use sateen_storage::{Loaded, LoadedVersions, Sampler};
use sateen_wire::Comparison;
use tokio::sync::oneshot;
use tokio::time::timeout;

use crate::meter::{Meter, Metered};
use crate::shadow;
use crate::tuning::Tunable;

/// The background thread's priority: below training, but not starved by it.
const NICENESS: i32 = 10;

pub(crate) struct Optimizers {
    loader: Arc<Loader>,
    /// A single thread, so that work for one master ends before work for its successor begins.
    background: ThreadPool,
    /// One meter for all versions of each optimizer, by its name.
    meters: Mutex<BTreeMap<String, Arc<Meter>>>,
}

struct Loader {
    sandbox: Sandbox,
    dir: JobDir,
}

impl Loader {
    /// Loads a plugin from the copy in the job's folder.
    fn load(&self, active: &ActivePlugin) -> anyhow::Result<OptimizerPlugin> {
        let path = self.dir.plugin_file(&active.digest);
        Ok(self.sandbox.load_optimizer(&Plugin::read_kept(
            &active.plugin,
            &path,
            &active.digest,
        )?)?)
    }

    fn instances(
        &self,
        active: &ActivePlugin,
        count: usize,
        is_candidate: bool,
        meter: &Arc<Meter>,
    ) -> anyhow::Result<Loaded> {
        let plugin = Arc::new(self.load(active)?);
        if is_candidate {
            plugin.try_on_scratch(&active.params)?;
        }
        let (mut slots, mut instances) = (None, Vec::new());
        for _ in 0..count {
            let optimizer = Tunable::new(plugin.clone(), active.clone())?;
            let is_alike =
                slots.get_or_insert_with(|| optimizer.slots().to_vec()) == optimizer.slots();
            anyhow::ensure!(is_alike, "its instances declare different slots");
            instances.push(Box::new(Metered(optimizer, meter.clone())) as _);
        }
        Ok((slots.unwrap_or_default(), instances))
    }
}

impl Optimizers {
    pub(crate) fn new(dir: &JobDir, sateen: &Path) -> anyhow::Result<Self> {
        let loader =
            Loader { sandbox: Sandbox::new(sateen)?.with_cache(&dir.cache()), dir: dir.clone() };
        let background = ThreadPoolBuilder::new()
            .num_threads(1)
            .thread_name(|_| "swaps".into())
            // On Linux, `nice` affects only the calling thread.
            .start_handler(|_| _ = rustix::process::nice(NICENESS))
            .build()?;
        Ok(Self { loader: loader.into(), background, meters: Mutex::default() })
    }

    pub(crate) fn take_calls(&self) -> BTreeMap<String, (u64, Duration)> {
        self.meters.lock().iter().map(|(name, meter)| (name.clone(), meter.take())).collect()
    }

    fn meter(&self, name: &str) -> Arc<Meter> {
        self.meters.lock().entry(name.into()).or_default().clone()
    }

    pub(crate) async fn follow(
        &self,
        shared: &Arc<Shared>,
        plan: OptimizerPlan,
    ) -> Result<(), Refusal> {
        let (loader, shared) = (self.loader.clone(), shared.clone());
        let running = plan
            .by_name
            .iter()
            .flat_map(|(name, versions)| versions.stack.iter().map(move |it| (name, it)));
        let all = running.chain(plan.candidate.iter().map(|(name, it)| (name, it)));
        let meters = BTreeMap::from_iter(all.map(|(name, it)| (it.id, self.meter(name))));
        on(&self.background, move || {
            let load = |version: &Version| {
                let is_candidate =
                    plan.candidate.as_ref().is_some_and(|(_, it)| it.id == version.id);
                let loaded = loader.instances(
                    &version.plugin,
                    shared.workers.len(),
                    is_candidate,
                    &meters[&version.id],
                );
                loaded.map_err(|error| error.to_string())
            };
            let followed = shared.store.follow(&plan, &shared.workers, load);
            shared.tell_news();
            followed.map_err(Refusal::Failed)
        })
        .await
    }

    /// Samples batches until `is_enough` or `limit`, and then compares the two plugins on them.
    pub(crate) async fn shadow(
        &self,
        versions_of: &LoadedVersions,
        plugins: [ActivePlugin; 2],
        is_enough: impl Future,
        limit: Duration,
    ) -> Result<Comparison, Refusal> {
        struct Sampling<'a>(&'a LoadedVersions);
        impl Drop for Sampling<'_> {
            fn drop(&mut self) {
                self.0.sample(None);
            }
        }
        let (sampler, loader) = (Arc::new(Sampler::default()), self.loader.clone());
        versions_of.sample(Some(sampler.clone()));
        let sampling = Sampling(versions_of);
        let _ = timeout(limit, is_enough).await;
        drop(sampling);
        on(&self.background, move || {
            let [current, candidate] = plugins.map(|active| {
                let load = || anyhow::Ok(Tunable::new(Arc::new(loader.load(&active)?), active)?);
                load().map_err(|error| Refusal::Failed(error.to_string()))
            });
            shadow::compare([current?, candidate?], sampler.take())
        })
        .await
    }
}

/// Runs `work` to its end on `pool`, even if the future is dropped.
pub(crate) async fn on<T: Send + 'static>(
    pool: &ThreadPool,
    work: impl FnOnce() -> Result<T, Refusal> + Send + 'static,
) -> Result<T, Refusal> {
    let (done, result) = oneshot::channel();
    pool.spawn(move || drop(done.send(work())));
    result.await.unwrap_or_else(|_| Err(Refusal::Failed("the server is stopping".into())))
}
