//! The job's optimizer plugins, as the shards see them.

use std::collections::BTreeMap;
use std::path::Path;

use anyhow::Result;
use sateen_model::{Batch, Parameter, Slot};
use sateen_params::{Optimizers, Worker};
use sateen_sandbox::{Optimizer, Plugin, Sandbox};
use sateen_spec::{JobDir, StoredJob};

/// The slots of each optimizer, by its name.
pub(crate) type Slots = BTreeMap<String, Vec<Slot>>;

/// One thread's instance of each optimizer.
#[derive(Default)]
struct Instances(BTreeMap<String, Optimizer>);

impl Optimizers for Instances {
    fn update(
        &mut self,
        parameter: &Parameter,
        batch: &Batch<'_>,
    ) -> Result<&mut [Vec<f32>], String> {
        let optimizer =
            self.0.get_mut(parameter.optimizer()).ok_or("the job has no such optimizer")?;
        optimizer.update(batch).map_err(|fault| fault.to_string())
    }
}

/// Loads the job's own copies of its plugins, and makes a worker for each of `threads`.
pub(crate) fn load(
    dir: &JobDir,
    stored: &StoredJob,
    sateen: &Path,
    threads: usize,
) -> Result<(Vec<Worker>, Slots)> {
    let sandbox = Sandbox::new(sateen)?;
    let mut all: Vec<Instances> = (0..threads).map(|_| Instances::default()).collect();
    let mut slots = Slots::new();
    for (name, active) in &stored.plugins.optimizers {
        let path = dir.plugin_file(&active.digest);
        let plugin = Plugin::read_kept(&active.plugin, &path, &active.digest)?;
        let plugin = sandbox.load_optimizer(&plugin)?;
        for instances in &mut all {
            let optimizer = plugin.configure(&active.params)?;
            slots.insert(name.clone(), optimizer.slots().to_vec());
            instances.0.insert(name.clone(), optimizer);
        }
    }
    Ok((all.into_iter().map(Worker::new).collect(), slots))
}
