//! Applies a sync step's staged pushes when it closes.

use sateen_model::{Closing, Moment, Parameter, PushId, all_finite};

use super::{Change, Shard, Staged};
use crate::update::{self, Update};
use crate::{ApplyError, Worker};

/// What one shard has to apply in a step.
struct Due {
    gradients: Vec<Staged>,
    later_edits: Vec<Staged>,
}

impl Shard {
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
                let (schema, first) = (staged[0].schema(), staged[0].part(own.id));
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
        means.clear();

        for (shard, due) in shards.iter_mut().zip(&due) {
            let Some(Due { later_edits, .. }) = due else { continue };
            shard.edit_all(later_edits);
            shard.step += 1;
            shard.evict_all(shard.step);
            shard.changes_out.add(|| Change::Stepped(shard.step));
            shard.is_torn = false;
            shard.keep_appointments();
        }
        Ok(())
    }

    /// Applies the edits that come before the gradients, and takes the rest that counts.
    fn begin_closing(&mut self, closing: &Closing) -> Option<Due> {
        if closing.step < self.step {
            return None;
        }
        let counts = |id: PushId| {
            closing.trainers.binary_search(&id.trainer).is_ok() && !closing.withdrawn.contains(&id)
        };
        self.is_torn = true;
        self.sort_staged();
        self.staged.iter().for_each(|staged| self.blocks.prefetch(staged.key.0));
        let staged = self.staged.iter().map(|staged| (staged.key.0, staged.part(self.id).keys));
        self.tracker.begin(|| staged.clone().map(|(_, keys)| keys.len()).sum());
        self.tracker.note(staged);
        let [earlier, later_edits] =
            [Moment::BeforeGradients, Moment::AfterGradients].map(|it| self.take_edits(it, counts));
        self.edit_all(&earlier);
        self.staged_keys.clear();
        let next = Vec::with_capacity(self.staged.len());
        let mut gradients = std::mem::replace(&mut self.staged, next);
        gradients.retain(|staged| staged.edit().is_none() && counts(staged.key.1));
        Some(Due { gradients, later_edits })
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
