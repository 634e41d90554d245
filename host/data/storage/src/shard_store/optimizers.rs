//! Brings a server's optimizers in line with the master's plan.

use std::sync::Arc;

use parking_lot::Mutex;
use sateen_model::{Layout, Optimizer, OptimizerPlan, Refusal, Slot, Version, VersionId};

use super::ShardStore;
use crate::{LoadedVersions, Schema, Shard, Worker};

#[derive(Clone, Default)]
pub(super) struct Followed {
    pub(super) revision: u64,
    pub(super) candidate: Option<Result<(Vec<Slot>, Layout), String>>,
}

/// A version's slots, and an instance for each worker.
pub type Loaded = (Vec<Slot>, Vec<Box<dyn Optimizer>>);

impl ShardStore {
    pub fn versions_of(&self, optimizer: &str) -> Result<Arc<LoadedVersions>, String> {
        self.schemas.versions_of(optimizer)
    }

    /// Loads the versions of `plan` and drops all others, unless the plan is old. A candidate's
    /// failure goes into [`Self::server_state`], and is no error. One thread calls at a time.
    pub fn follow(
        &self,
        plan: &OptimizerPlan,
        workers: &[Mutex<Worker>],
        load: impl Fn(&Version) -> Result<Loaded, String>,
    ) -> Result<(), String> {
        if plan.revision <= self.followed.lock().revision {
            return Ok(());
        }
        let add = |name: &str, version: &Version, after: Option<VersionId>| {
            let versions_of = self.versions_of(name).ok();
            let known = |id| versions_of.as_ref()?.layout(id).ok();
            if let Some(layout) = known(version.id) {
                return Ok(layout);
            }
            let (slots, instances) = load(version)?;
            let layout = match &version.layout {
                Some(layout) if layout.slots == slots && layout.ids.len() == slots.len() => {
                    layout.clone()
                }
                Some(_) => {
                    return Err("it declares different slots on different servers".to_owned());
                }
                None => Layout::new(version.id, slots, after.and_then(known).as_deref()),
            };
            workers
                .iter()
                .zip(instances)
                .for_each(|(worker, it)| worker.lock().add(version.id, it));
            let mut loaded_versions = self.schemas.loaded_versions.write();
            Ok(loaded_versions
                .entry(name.into())
                .or_insert_with(|| LoadedVersions::new(layout.clone()))
                .add(layout))
        };
        for (name, versions) in &plan.by_name {
            versions.stack.iter().try_for_each(|version| add(name, version, None).map(drop))?;
            let (versions_of, stack) =
                (self.versions_of(name)?, Vec::from_iter(versions.stack.iter().map(|it| it.id)));
            versions_of.switch(versions.switch, &stack).map_err(|refusal| refusal.to_string())?;
            stack
                .last()
                .filter(|_| versions.passes)
                .into_iter()
                .for_each(|&it| versions_of.pass(it));
        }
        // An earlier candidate's slots must make way for this one's.
        self.retain(&Vec::from_iter(plan.versions().map(|version| version.id)), workers);
        let candidate = plan.candidate.as_ref().map(|(name, version)| {
            let versions_of = self.versions_of(name)?;
            let after =
                plan.by_name.get(name).and_then(|versions| versions.stack.last()).map(|it| it.id);
            let layout = add(name, version, after)?;
            self.add_slots(&versions_of, &layout).map_err(|refusal| refusal.to_string())?;
            Ok((versions_of.top().slots.clone(), Layout::clone(&layout)))
        });
        *self.followed.lock() = Followed { revision: plan.revision, candidate };
        Ok(())
    }

    /// Adds the slots of `layout` everywhere. Later parameters and shards get them at first update.
    fn add_slots(&self, versions_of: &Arc<LoadedVersions>, layout: &Layout) -> Result<(), Refusal> {
        let mut schemas = Vec::from_iter(self.schemas.all.read().values().cloned());
        schemas.retain(|schema| Arc::ptr_eq(&schema.versions_of, versions_of));
        // Filling the memory with slots that cannot all fit would get the trainers' pushes refused.
        let mut bytes = 0;
        for Schema { parameter, .. } in schemas.iter().map(Arc::as_ref) {
            let of_shards = self.shards.iter().map(|it| it.state.lock());
            bytes += of_shards.map(|it| it.bytes_of_new_slots(parameter, layout)).sum::<u64>();
            self.budget.would_grant(bytes, parameter)?;
        }
        for schema in &schemas {
            for shard in &self.shards {
                Shard::add_slots(|| shard.state.lock(), schema, layout)?;
            }
        }
        Ok(())
    }

    fn retain(&self, versions: &[VersionId], workers: &[Mutex<Worker>]) {
        let loaded_versions = self.schemas.loaded_versions.read().clone();
        let kept = Vec::from_iter(
            loaded_versions.values().flat_map(|versions_of| versions_of.retain(versions)),
        );
        let schemas = Vec::from_iter(self.schemas.all.read().values().cloned());
        for shard in &self.shards {
            // Wait for the lock, whose holder may still be running a version that was just dropped.
            if !shard.state.lock().blocks.is_empty() {
                for schema in &schemas {
                    let _dropped = shard.state.lock().retain_slots(schema, &kept);
                }
            }
        }
        for worker in workers {
            let _dropped = worker.lock().retain(|it| kept.iter().any(|own| own.version == it));
        }
    }
}
