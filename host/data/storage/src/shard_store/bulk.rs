//! Takes the parts of a frame, and each closed step, to the shards. A shard is locked once for each.

use std::sync::Arc;

use sateen_model::{Closing, Mode, Part, Refusal, ShardId};

use super::ShardStore;
use crate::push::Place;
use crate::replica::Replica;
use crate::update::BATCH_VALUES;
use crate::{ApplyError, ByShard, Group, Pull, Push, Receipt, Schema, Shard, Touched, Worker};

impl ShardStore {
    /// Stores initial values. `part` must have passed [`Schema::check_values`].
    pub fn initialize(&self, schema: &Schema, part: Part<'_>) -> Result<Receipt, Refusal> {
        self.shard(part.shard)?.write(|shard| shard.initialize(schema, part)).map(|it| it.1)
    }

    /// Reads parts that have passed [`Schema::check_keys`]. An error is of all pulls.
    pub fn pull(&self, pulls: &mut [Pull<'_>]) -> Result<(), Refusal> {
        let places = ByShard::new(pulls.iter().map(|pull| (&*pull.schema, pull.parts)));
        let mut rows = Vec::new();
        for places in places.all().shards() {
            let replica = self.shard(places[0].shard)?;
            replica.serve(replica.state.lock())?.pull_all(pulls, places, &mut rows);
        }
        Ok(())
    }

    /// The keys that may have changed since the step before `step` began. `None` stands for all.
    pub fn touched(&self, shard: ShardId, step: u64) -> Option<Arc<Touched>> {
        let mut shard = self.shard(shard).ok()?.state.lock();
        shard.tracker.last().filter(|_| shard.step == step)
    }

    /// Stages a group of parts, in sync mode. They must have passed [`Schema::check_push`].
    pub fn stage(&self, pushes: &[Push<'_>], group: &Group<'_>) -> Result<Vec<Receipt>, Refusal> {
        // The copies are made before any shard is locked.
        pushes.iter().for_each(|push| _ = push.held());
        let stage = |places: &[Place]| {
            let stage = |shard: &mut Shard| {
                shard.prefetch(pushes, places);
                for place in places {
                    let refusal = shard.stage(pushes, place).err();
                    refusal.map(|refusal| place.of(pushes).0.refusal.set(refusal));
                }
                Ok(())
            };
            self.shard(places[0].shard)?.write(stage).map(|((), receipt)| receipt)
        };
        group.shards().map(stage).collect()
    }

    /// Applies a group of parts, outside sync mode. They must have passed [`Schema::check_push`].
    pub fn apply(
        &self,
        pushes: &[Push<'_>],
        group: &Group<'_>,
        worker: &mut Worker,
    ) -> Result<Vec<Receipt>, ApplyError> {
        let replicas = self.replicas_of(group.shards().map(|places| places[0].shard))?;
        Replica::write_all(
            replicas,
            |_| false,
            |shards| Shard::apply_all(shards, pushes, group, worker),
        )
    }

    /// Applies a step or an amendment to `shards`, which must be in ascending order.
    pub fn close(
        &self,
        shards: &[ShardId],
        closing: &Closing,
        worker: &mut Worker,
    ) -> Result<Vec<Receipt>, ApplyError> {
        let mut values = 0;
        let is_enough = |shard: &Shard| {
            let own = shard.staged_values();
            // The next shard has about as much, and would not fit the same optimizer call.
            values = if values + 2 * own > BATCH_VALUES { 0 } else { values + own.max(1) };
            values == 0
        };
        Replica::write_all(self.replicas_of(shards.iter().copied())?, is_enough, |shards| {
            if let Some(amendment) = &closing.amendment {
                for shard in shards {
                    shard.check_reached(if self.mode == Mode::Sync { closing.step } else { 0 })?;
                    shard.amend(amendment, &self.schemas);
                }
                return Ok(());
            }
            if let Some(switch) = &closing.switch {
                let versions_of =
                    self.schemas.versions_of(&switch.optimizer).map_err(Refusal::Invalid)?;
                // Every holder has loaded the version, so failure means this one was superseded.
                versions_of.switch(switch.number, &switch.stack).map_err(|_| Refusal::StaleMap)?;
            }
            Shard::close_all(shards, closing, worker)
        })
    }

    fn replicas_of(
        &self,
        shards: impl Iterator<Item = ShardId>,
    ) -> Result<Vec<&Replica<Shard>>, Refusal> {
        shards.map(|shard| self.shard(shard)).collect()
    }
}
