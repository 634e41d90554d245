//! The job's optimizer plugins, as the shards see them.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use sateen_params::{Lineup, Worker};
use sateen_sandbox::{OptimizerPlugin, Plugin, Sandbox};
use sateen_spec::{ActivePlugin, JobDir, StoredJob};

pub(crate) struct Optimizers {
    sandbox: Sandbox,
    dir: JobDir,
    /// By their names in the job file.
    pub(crate) lineups: BTreeMap<String, Arc<Lineup>>,
}

impl Optimizers {
    /// Gives each of `workers` the optimizers that the job begins with.
    pub(crate) fn start(
        dir: &JobDir,
        stored: &StoredJob,
        sateen: &Path,
        workers: &mut [Worker],
    ) -> Result<Self> {
        let sandbox = Sandbox::new(sateen)?.with_cache(&dir.cache());
        let mut this = Self { sandbox, dir: dir.clone(), lineups: BTreeMap::new() };
        for (name, active) in &stored.plugins.optimizers {
            let (plugin, version) = (this.load(active)?, stored.job.first_version(name));
            for worker in &mut *workers {
                let optimizer = plugin.configure(&active.params)?;
                this.lineups.insert(name.clone(), Lineup::new(version, optimizer.slots().to_vec()));
                worker.add(version, optimizer);
            }
        }
        Ok(this)
    }

    /// From the job's own copy.
    pub(crate) fn load(&self, active: &ActivePlugin) -> Result<OptimizerPlugin> {
        let path = self.dir.plugin_file(&active.digest);
        Ok(self.sandbox.load_optimizer(&Plugin::read_kept(
            &active.plugin,
            &path,
            &active.digest,
        )?)?)
    }
}
