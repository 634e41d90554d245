//! Applies pushes on arrival, as all modes but sync do.

use sateen_model::{Part, Purpose, Refusal, mix};

use super::{Change, Shard};
use crate::update::{self, Update};
use crate::{ApplyError, ByShard, Group, Push, Worker};

impl Shard {
    /// Applies a push whose parts are all for this shard.
    pub fn apply(&mut self, push: &Push<'_>, worker: &mut Worker) -> Result<(), ApplyError> {
        let pushes = std::slice::from_ref(push);
        Self::apply_all(&mut [self], pushes, &ByShard::of(pushes).all(), worker)?;
        Ok(push.outcome()?)
    }

    /// Applies the parts of `group` to its `shards`, but no duplicate. A refusal goes to its push.
    pub(crate) fn apply_all(
        shards: &mut [&mut Self],
        pushes: &[Push<'_>],
        group: &Group<'_>,
        Worker { kernel, .. }: &mut Worker,
    ) -> Result<(), ApplyError> {
        let mut updates = Vec::with_capacity(group.0.len());
        shards
            .iter()
            .zip(group.shards())
            .for_each(|(shard, places)| shard.prefetch(pushes, places));
        for (shard, places) in group.shards().enumerate() {
            let mut waiting = Waiting::default();
            for (push, part) in places.iter().map(|place| place.of(pushes)) {
                let (schema, storage) = (&*push.schema, push.schema.parameter.storage());
                // Edits, admission and eviction read what earlier parts have stored.
                let goes_alone =
                    push.purpose.edit().is_some() || storage.evicts() || storage.admit_after > 1;
                if waiting.add(&updates, shard, push) || goes_alone {
                    update::apply(shards, &mut updates, kernel)?;
                }
                let update = match shards[shard].record(shard, push, part) {
                    Ok(Some(update)) => update,
                    Ok(None) => continue,
                    Err(refusal) => {
                        push.refusal.get_or_init(|| refusal);
                        continue;
                    }
                };
                if !goes_alone {
                    updates.extend((!part.keys.is_empty()).then_some(update));
                    continue;
                }
                let admitted = shards[shard].admit(&update);
                let update = update.only(admitted.as_ref());
                let mut alone = Vec::from_iter((!update.keys.is_empty()).then_some(update));
                if alone.is_empty() {
                    shards[shard].log_count(update.block);
                }
                update::apply(shards, &mut alone, kernel)?;
                shards[shard].evict(schema, push.stamp.step);
            }
        }
        update::apply(shards, &mut updates, kernel)
    }

    /// Records a part, and returns its update unless it is a duplicate, or an edit and so applied.
    /// A part without keys only advances the step.
    ///
    /// The record comes first: after a fault, a retry must not repeat the batches that were stored.
    fn record<'a>(
        &mut self,
        shard: usize,
        push: &'a Push<'a>,
        part: Part<'a>,
    ) -> Result<Option<Update<'a>>, Refusal> {
        let (Push { schema, stamp, purpose, .. }, Part { keys, index, .. }) = (push, part);
        let block = self.block_for(schema, keys);
        let Some(vacancy) = self.applied_pushes.open(*stamp, index)? else { return Ok(None) };
        let (block, step) = (block?, stamp.step);
        let recorded = |updates| Change::Recorded { stamp: *stamp, part: index, updates };
        let tuning = match purpose {
            Purpose::Gradient(tuning) => Some(tuning).filter(|it| !it.is_empty()),
            Purpose::Edit(edit) => {
                vacancy.fill(0);
                self.changes_out.add(|| recorded(0));
                self.edit(schema.parameter.id(), &edit.action, part, self.latest.max(step));
                self.evict(schema, self.latest);
                return Ok(None);
            }
        };
        if step > self.latest {
            self.latest = step;
            self.changes_out.add(|| Change::Told(step));
        }
        let counts = &mut self.blocks[block].counts;
        let mut updates = counts.updates;
        if !keys.is_empty() {
            updates = vacancy.updates().unwrap_or_else(|| {
                counts.updates += 1;
                counts.updates
            });
            vacancy.fill(updates);
            self.changes_out.add(|| recorded(updates));
        }
        // Outside sync mode, a row can be updated many times in one step.
        let (moment, used, gradients) = (step ^ mix(updates), self.latest, part.values);
        Ok(Some(Update {
            shard,
            block,
            schema,
            keys,
            gradients,
            step,
            used,
            moment,
            updates,
            tuning,
        }))
    }

    pub(super) fn log_count(&mut self, block: usize) {
        self.changes_out.add(|| Change::counted(&self.blocks[block]));
    }
}

/// A filter of the parameters that one shard has updates waiting for.
#[derive(Default)]
struct Waiting([u64; 8]);

impl Waiting {
    /// Notes the parameter of `push`, and returns whether one of `updates` is for its block.
    fn add(&mut self, updates: &[Update<'_>], shard: usize, push: &Push<'_>) -> bool {
        let id = push.schema.parameter.id();
        let (word, bit) = (&mut self.0[(id.0 >> 6) as usize % 8], 1 << (id.0 % 64));
        let mut own = updates.iter().rev().take_while(|update| update.shard == shard);
        std::mem::replace(word, *word | bit) & bit != 0
            && own.any(|update| update.schema.parameter.id() == id)
    }
}
