//! Brings a draft to the state of a checkpoint, by reading only the files that it lacks.

use std::sync::Arc;

use sateen_checkpoint::{Checkpoint, Contents, Result};
use sateen_model::{Revision, Sharding};

use crate::{Draft, Snapshot};

/// Use it with one draft, and only while nothing else changes that.
#[derive(Default)]
pub struct Loader {
    /// What the draft has of each shard.
    read: Contents,
    sharding: Option<Sharding>,
}

impl Loader {
    /// After an error, the snapshots that were published stay as they are.
    pub fn load(&mut self, checkpoint: &Checkpoint, draft: &mut Draft) -> Result<Arc<Snapshot>> {
        let (manifest, sharding) = (checkpoint.manifest(), checkpoint.sharding()?);
        let parameters =
            |it: &Contents| Vec::from_iter(it.parameters.values().map(|it| it.parameter.clone()));
        let (contents, all) = (&manifest.contents, parameters(&manifest.contents));
        let is_resharded = self.sharding.replace(sharding) != Some(sharding);
        if is_resharded || parameters(&self.read) != all {
            self.read = Contents { parameters: contents.parameters.clone(), ..Contents::default() };
        }
        draft.begin(sharding, manifest.seed);
        for shard in sharding.shards() {
            let (had, chain) = (self.read.chain(shard), contents.chain(shard));
            let first = if chain.starts_with(&had) { had.len() } else { 0 };
            self.read.files.remove(&shard);
            self.read.increments.remove(&shard);
            if first == 0 {
                draft.begin_copy(shard);
                draft.list(
                    shard,
                    all.iter().filter(|it| it.is_of_model() && sharding.has_share(shard, it)),
                );
            }
            checkpoint.read_weights(shard, first, |id, stored, removed| {
                draft.change((shard, id), stored, removed)
            })?;
            draft.end_copy(shard);
            self.read.files.insert(shard, chain[0].clone());
            self.read.increments.insert(shard, chain[1..].to_vec());
        }
        let position = &manifest.position;
        Ok(draft.publish(Revision { step: position.step, amendments: position.amendments }))
    }
}
