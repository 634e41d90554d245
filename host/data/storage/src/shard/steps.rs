//! Stages the pushes of a sync step, and applies them when it closes.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use sateen_model::{
    Closing, Edit, Moment, Parameter, ParameterId, Part, PushId, Refusal, ShardId, all_finite,
};

use super::{Change, Shard};
use crate::push::Place;
use crate::update::{self, Update};
use crate::{ApplyError, Push, Room, Schema, Worker};

/// A staged part's cost beyond its keys and values.
const STAGED_OVERHEAD_BYTES: usize = 256;

pub(crate) fn staged_bytes(keys: &[u64], values: usize) -> u64 {
    (size_of_val(keys) + values * size_of::<f32>() + STAGED_OVERHEAD_BYTES) as u64
}

/// The parts that one frame had of one push, with the memory that applying them needs.
pub(crate) struct Held {
    pub(super) schema: Arc<Schema>,
    /// The edit that the parts make, or `None` for gradients.
    pub(super) edit: Option<Edit>,
    pub(super) keys: Vec<u64>,
    pub(super) values: Vec<f32>,
    pub(super) _room: Room,
}

impl Held {
    pub(crate) fn new(
        schema: &Arc<Schema>,
        edit: Option<&Edit>,
        parts: &[Part<'_>],
        room: Room,
    ) -> Arc<Self> {
        let mut keys = Vec::with_capacity(parts.iter().map(|part| part.keys.len()).sum());
        let mut values = Vec::with_capacity(parts.iter().map(|part| part.values.len()).sum());
        for part in parts {
            keys.extend_from_slice(part.keys);
            values.extend_from_slice(part.values);
        }
        Arc::new(Self { schema: schema.clone(), edit: edit.cloned(), keys, values, _room: room })
    }
}

/// A staged part's parameter, its push, and its index in the push. Parts are summed in this order.
pub(super) type StagedKey = (ParameterId, PushId, u32);

pub(super) struct Staged {
    pub(super) key: StagedKey,
    held: Arc<Held>,
    keys: Range<u32>,
    values: Range<u32>,
}

impl Staged {
    /// A part that has `held` to itself.
    pub(super) fn whole(key: StagedKey, held: Arc<Held>) -> Self {
        Self { key, keys: 0..held.keys.len() as u32, values: 0..held.values.len() as u32, held }
    }

    pub(super) fn edit(&self) -> Option<&Edit> {
        self.held.edit.as_ref()
    }

    pub(super) fn part(&self, shard: ShardId) -> Part<'_> {
        let keys = &self.held.keys[self.keys.start as usize..self.keys.end as usize];
        let values = self.held.values.get(self.values.start as usize..self.values.end as usize);
        Part { shard, index: self.key.2, keys, values: values.unwrap_or_default() }
    }
}

/// What one shard has to apply in a step.
struct Due {
    gradients: Vec<Staged>,
    later_edits: Vec<Staged>,
}

impl Shard {
    /// Keeps a part until its step closes. A part that comes after its step is ignored.
    pub(crate) fn stage(&mut self, pushes: &[Push<'_>], place: &Place) -> Result<(), Refusal> {
        let (push @ Push { schema, stamp, .. }, part) = place.of(pushes);
        self.check_reached(stamp.step)?;
        self.block_for(schema, part.keys)?;
        if stamp.step == self.step {
            let Place { first_key, first_value, values, .. } = *place;
            let staged = Staged {
                key: (schema.parameter.id(), stamp.id, part.index),
                held: push.held().clone(),
                keys: first_key..first_key + part.keys.len() as u32,
                values: first_value..first_value.saturating_add(values),
            };
            self.changes_out.add(|| Change::staged(&staged));
            self.staged.push(staged);
        }
        Ok(())
    }

    /// Puts the staged parts in order, without duplicates.
    pub(super) fn sort_staged(&mut self) {
        self.staged.sort_by_key(|staged| staged.key);
        self.staged.dedup_by_key(|staged| staged.key);
    }

    /// The number of values that are staged.
    pub(crate) fn staged_values(&self) -> usize {
        self.staged.iter().map(|staged| staged.values.len()).sum()
    }

    /// Applies the edits and the mean gradient that the closing trainers staged in this step, and
    /// drops all other staged parts. A shard that has applied the step already is left alone.
    pub(crate) fn close_all(
        shards: &mut [&mut Self],
        closing: &Closing,
        Worker { kernel, distinct, means }: &mut Worker,
    ) -> Result<(), ApplyError> {
        shards.iter().try_for_each(|shard| shard.check_reached(closing.step))?;
        let due = Vec::from_iter(shards.iter_mut().map(|shard| shard.begin_closing(closing)));
        let (step, trainers) = (closing.step, closing.trainers.len());

        // Each update, and where in `means` its keys and gradients are unless they are as staged.
        let mut planned = Vec::new();
        means.clear();
        for (shard, due) in due.iter().enumerate() {
            let Some(Due { gradients, .. }) = due else { continue };
            let mut gradients = gradients.chunk_by(|a, b| a.key.0 == b.key.0).peekable();
            let own = &mut *shards[shard];
            for block in 0..own.blocks.len() {
                let id = own.blocks.ids()[block];
                if !closing.pushed.contains(&id) {
                    continue;
                }
                while gradients.next_if(|staged| staged[0].key.0 < id).is_some() {}
                let updates = own.blocks[block].count_step();
                let Some(staged) = gradients.next_if(|staged| staged[0].key.0 == id) else {
                    own.log_count(block);
                    continue;
                };
                let (schema, first) = (&*staged[0].held.schema, staged[0].part(own.id));
                let mean = (staged.len() > 1 || trainers > 1).then(|| {
                    let parts =
                        staged.iter().map(|it| it.part(own.id)).map(|it| (it.keys, it.values));
                    let mean = means.add(&schema.parameter, parts, trainers, distinct);
                    let values = &mut means.values[mean.1.clone()];
                    leave_out_overflows(
                        &schema.parameter,
                        values,
                        step,
                        &mut kernel.optimizers.overflow,
                    );
                    mean
                });
                let (keys, gradients, tuning) = (first.keys, first.values, closing.tunings.get(id));
                let (used, moment) = (step, step);
                planned.push((
                    Update {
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
                    },
                    mean,
                ));
            }
        }
        let with_means = planned.into_iter().map(|(update, mean)| match mean {
            Some((keys, values)) => {
                Update { keys: &means.keys[keys], gradients: &means.values[values], ..update }
            }
            None => update,
        });
        let all = Vec::from_iter(with_means);
        let admitted = Vec::from_iter(all.iter().map(|update| shards[update.shard].admit(update)));
        let mut updates = Vec::with_capacity(all.len());
        for (update, admitted) in all.iter().zip(&admitted) {
            match update.only(admitted.as_ref()) {
                Update { keys: [], shard, block, .. } => shards[shard].log_count(block),
                update => updates.push(update),
            }
        }
        update::apply(shards, &mut updates, kernel)?;

        for (shard, due) in shards.iter_mut().zip(&due) {
            let Some(Due { later_edits, .. }) = due else { continue };
            shard.edit_all(later_edits);
            shard.step += 1;
            shard.evict_all(shard.step);
            shard.changes_out.add(|| Change::Stepped(shard.step));
        }
        Ok(())
    }

    /// Applies the edits that come before the gradients, and takes the rest that counts.
    fn begin_closing(&mut self, closing: &Closing) -> Option<Due> {
        if closing.step < self.step {
            return None;
        }
        let counts = |id: PushId| closing.trainers.binary_search(&id.trainer).is_ok();
        self.sort_staged();
        self.staged.iter().for_each(|staged| self.blocks.prefetch(staged.key.0));
        let [earlier, later_edits] =
            [Moment::BeforeGradients, Moment::AfterGradients].map(|it| self.take_edits(it, counts));
        self.edit_all(&earlier);
        let next = Vec::with_capacity(self.staged.len());
        let mut gradients = std::mem::replace(&mut self.staged, next);
        gradients.retain(|staged| staged.edit().is_none() && counts(staged.key.1));
        Some(Due { gradients, later_edits })
    }

    /// Estimates the most bytes that closing this step sets aside for a save under way.
    pub(crate) fn bytes_to_close(&self) -> u64 {
        if !self.saving.is_under_way() {
            return 0;
        }
        let mut keys = BTreeMap::from_iter(self.evicting.iter().map(|&id| (id, 0)));
        for Staged { key, held, keys: own, .. } in &self.staged {
            for id in held.schema.parameter.candidates_id().into_iter().chain([key.0]) {
                *keys.entry(id).or_default() += own.len();
            }
        }
        let bytes = |(id, keys)| Some(self.blocks.get(&id)?.bytes_to_preserve(keys, self.step + 1));
        keys.into_iter().filter_map(bytes).sum()
    }

    /// As [`Self::bytes_to_close`], for a part of a push from `step` that is applied on arrival.
    pub(crate) fn bytes_to_apply(&self, parameter: &Parameter, part: &Part<'_>, step: u64) -> u64 {
        let ids = parameter.candidates_id().into_iter().chain([parameter.id()]);
        let blocks = ids.filter_map(|id| self.blocks.get(&id));
        blocks.map(|block| block.bytes_to_preserve(part.keys.len(), step)).sum()
    }
}

/// Zeroes the rows whose gradients have added up to infinity, and reports the first.
fn leave_out_overflows(
    parameter: &Parameter,
    sums: &mut [f32],
    step: u64,
    report: &mut Option<String>,
) {
    if !all_finite(sums) {
        let rows = sums.chunks_mut(parameter.width());
        rows.filter(|row| !all_finite(row)).for_each(|row| row.fill(0.0));
        report.get_or_insert_with(|| {
            format!("gradients of {parameter} in step {step} add up to infinity")
        });
    }
}
