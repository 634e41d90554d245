//! Applies gradients, in optimizer calls that take rows from many shards and tables.
//!
//! An optimizer gives the same bits however a batch is cut, so any updates share a call if the
//! plugin could not tell them apart: the same version, width, step, update count and tuning.

use std::sync::Arc;

use std::ptr;

use sateen_model::{Batch, Layout, Precision, SLICE_VALUES, Tuning, Updated};
use sateen_rows::Row;

use crate::block::Values;
use crate::shard::Change;
use crate::table::Table;
use crate::worker::Kernel;
use crate::{ApplyError, Sampler, Schema, Shard};

/// Values in one optimizer call: enough to hide its fixed cost, few enough to stay in the cache.
pub(crate) const BATCH_VALUES: usize = SLICE_VALUES;

/// One update of one block.
#[derive(Clone, Copy)]
pub(crate) struct Update<'a> {
    /// The shard's place among those that are locked, and the block's place in it.
    pub(crate) shard: usize,
    pub(crate) block: usize,
    pub(crate) schema: &'a Schema,
    /// The keys, without duplicates.
    pub(crate) keys: &'a [u64],
    pub(crate) gradients: &'a [f32],
    pub(crate) step: u64,
    /// The step to note as the rows' last use.
    pub(crate) used: u64,
    /// A number that tells this update from the row's others, and seeds stochastic rounding.
    pub(crate) moment: u64,
    /// The parameter's number of updates under all versions, including this update.
    pub(crate) updates: u64,
    pub(crate) tuning: Option<&'a Tuning>,
}

impl<'a> Update<'a> {
    /// What updates must have in common, at the least, to share a call.
    fn kind(&self) -> (bool, usize, u64) {
        (self.schema.parameter.is_table(), self.schema.parameter.width(), self.updates)
    }

    fn can_join(&self, first: &Self) -> bool {
        Arc::ptr_eq(&self.schema.versions_of, &first.schema.versions_of)
            && (self.kind(), self.step) == (first.kind(), first.step)
            // A sync step stores equal tunings once, so their addresses mostly decide.
            && (self.tuning.map(ptr::from_ref) == first.tuning.map(ptr::from_ref)
                || self.tuning == first.tuning)
    }

    /// The update with only the `admitted` keys and their gradients, if those are given.
    pub(crate) fn only(self, admitted: Option<&'a (Vec<u64>, Vec<f32>)>) -> Self {
        admitted.map_or(self, |(keys, gradients)| Self { keys, gradients, ..self })
    }

    /// The first rows that fit into `room` values, or the first slice if that does. With `is_first`
    /// there is at least one key.
    fn run(&self, room: usize, is_first: bool) -> Option<Self> {
        let parameter = &self.schema.parameter;
        let keys = match (parameter.is_table(), self.gradients.len() <= room) {
            (true, true) => self.keys.len(),
            (true, false) => room / parameter.width(),
            (false, fits) => fits.into(),
        };
        let keys = &self.keys[..keys.max(is_first.into())];
        let gradients = &self.gradients[..parameter.values_of(keys)];
        (!keys.is_empty()).then_some(Self { keys, gradients, ..*self })
    }
}

/// Applies `updates`, each of which has keys and a block of its own, and leaves the list empty.
///
/// A batch is stored only with its checked result. If an optimizer version faults, the version
/// before it applies that batch and the rest.
pub(crate) fn apply(
    shards: &mut [&mut Shard],
    updates: &mut Vec<Update<'_>>,
    kernel: &mut Kernel,
) -> Result<(), ApplyError> {
    updates.sort_by_key(Update::kind);
    let (mut rest, mut runs) = (&mut updates[..], Vec::new());
    let mut has_begun = false;
    while let Some(&first) = rest.first() {
        let versions_of = &first.schema.versions_of;
        let (layout, sampler) = versions_of.running();
        // A sample is an update's first batch, and of one parameter.
        let sampler = sampler.filter(|_| !has_begun);
        let candidates = &rest[..if sampler.is_some() { 1 } else { rest.len() }];
        let count = choose(shards, candidates, &layout, &mut runs);
        let call = Call { runs: &runs, layout: &layout, count, sampler: sampler.as_deref() };
        if let Err(fault) = call.make(shards, kernel) {
            if !versions_of.fall_back(layout.version, &fault) {
                return Err(ApplyError::Fault(fault));
            }
            kernel.has_fallen_back = true;
            continue;
        }
        for run in &runs {
            let Update { keys, gradients, .. } = &mut rest[0];
            (*keys, *gradients) = (&keys[run.keys.len()..], &gradients[run.gradients.len()..]);
            has_begun = !keys.is_empty();
            if !has_begun {
                let Shard { blocks, changes_out, .. } = &mut *shards[run.shard];
                changes_out.add(|| Change::counted(&blocks[run.block]));
                rest = &mut rest[1..];
            }
        }
    }
    updates.clear();
    Ok(())
}

/// Fills `runs` with the start of `updates` for one call, and readies their blocks for `layout`.
/// Returns the update count, as that version knows it.
fn choose<'a>(
    shards: &mut [&mut Shard],
    updates: &[Update<'a>],
    layout: &Layout,
    runs: &mut Vec<Update<'a>>,
) -> u64 {
    let (mut room, mut shared) = (BATCH_VALUES, None);
    runs.clear();
    for update in updates.iter().take_while(|it| it.can_join(&updates[0])) {
        let Some(run) = update.run(room, runs.is_empty()) else { break };
        let Shard { blocks, memory, .. } = &mut *shards[run.shard];
        let block = &mut blocks[run.block];
        let count = block.count(layout, run.updates);
        if *shared.get_or_insert(count) != count {
            break;
        }
        block.preserve(run.keys, memory);
        if block.arrange(&layout.ids, &layout.slots) {
            block.recount(memory);
        }
        runs.push(run);
        room = room.saturating_sub(run.gradients.len());
        if run.keys.len() < update.keys.len() {
            break;
        }
    }
    shared.unwrap_or_default()
}

/// One call of one version of an optimizer.
struct Call<'a> {
    runs: &'a [Update<'a>],
    layout: &'a Arc<Layout>,
    count: u64,
    sampler: Option<&'a Sampler>,
}

impl Call<'_> {
    /// Gathers the runs' columns, runs the optimizer, and stores its result. An error is a fault.
    fn make(&self, shards: &mut [&mut Shard], kernel: &mut Kernel) -> Result<(), String> {
        let Kernel { optimizers, columns, gradients, rows, .. } = kernel;
        let (first, used) = (&self.runs[0], 1 + self.layout.slots.len());
        let (parameter, id) = (&first.schema.parameter, shards[first.shard].id);
        let gradients = match self.runs {
            [only] => only.gradients,
            runs => {
                gradients.clear();
                runs.iter().for_each(|run| gradients.extend_from_slice(run.gradients));
                gradients
            }
        };
        if columns.len() < used {
            columns.resize(used, Vec::new());
        }
        // A large slice is a batch as it lies.
        let is_whole_slice =
            !parameter.is_table() && gradients.len() >= SLICE_VALUES && self.runs.len() == 1;
        let columns = match &shards[first.shard].blocks[first.block].values {
            Values::Dense(dense) if is_whole_slice => &dense.0[&first.keys[0]][..used],
            _ => {
                self.gather(shards, &mut columns[..used], rows, gradients.len());
                &columns[..used]
            }
        };
        let Update { step, tuning, .. } = *first;
        let (width, sparse) = (parameter.width(), parameter.is_table());
        let batch = Batch { columns, gradients, width, sparse, step, updates: self.count, tuning };
        if let Some(sampler) = self.sampler {
            sampler.offer(id, parameter, self.layout, first.keys, &batch);
        }
        let optimizer = optimizers.by_version.get_mut(&self.layout.version);
        let updated = optimizer.expect("each worker has each known version").update(&batch);
        let Updated { columns, left_out } = updated.map_err(|fault| self.explain(&fault))?;
        if left_out > 0 && optimizers.overflow.is_none() {
            optimizers.overflow = Some(self.explain_overflow(left_out));
        }
        self.store(shards, columns, rows, is_whole_slice);
        Ok(())
    }

    /// Copies the runs' weights and slots to `columns`, and leaves their tables' rows in `rows`.
    fn gather(
        &self,
        shards: &[&mut Shard],
        columns: &mut [Vec<f32>],
        rows: &mut Vec<Row>,
        values: usize,
    ) {
        let (width, slots) = (self.runs[0].schema.parameter.width(), &self.layout.slots);
        columns[0].resize(values, 0.0);
        for (column, slot) in columns[1..].iter_mut().zip(slots) {
            column.resize(values / width * slot.width(width), 0.0);
        }
        let block = |run: &Update<'_>| &shards[run.shard].blocks[run.block];
        let tables = self.runs.iter().filter_map(|run| Some((block(run).table()?, run.keys)));
        Table::find_all(tables, columns.len(), rows);
        let mut start = 0;
        for run in self.runs {
            match &block(run).values {
                Values::Table(table) => {
                    let rows = &rows[start..][..run.keys.len()];
                    table.gather((run.keys, rows), run.schema, slots, columns, start);
                    start += run.keys.len();
                }
                Values::Dense(dense) => {
                    for (to, own) in columns.iter_mut().zip(&dense.0[&run.keys[0]]) {
                        to[start..][..own.len()].copy_from_slice(own);
                    }
                    start += run.gradients.len();
                }
            }
        }
    }

    fn store(
        &self,
        shards: &mut [&mut Shard],
        result: &mut [Vec<f32>],
        rows: &mut [Row],
        is_whole_slice: bool,
    ) {
        let (width, mut start) = (self.runs[0].schema.parameter.width(), 0);
        let widths =
            || [width].into_iter().chain(self.layout.slots.iter().map(|it| it.width(width)));
        for &Update { shard, block, schema, keys, gradients, used, moment, .. } in self.runs {
            let Shard { blocks, memory, changes_out, .. } = &mut *shards[shard];
            let (block, parameter) = (&mut blocks[block], &schema.parameter);
            let count = if parameter.is_table() { keys.len() } else { gradients.len() };
            let dtype = parameter.storage().dtype;
            if dtype != Precision::Float32 {
                let weights = &mut result[0][start * width..][..count * width];
                dtype.round_randomly(weights, width, &schema.noise(keys, moment));
            }
            let own =
                || result.iter().zip(widths()).map(|(all, it)| &all[start * it..][..count * it]);
            let steps = block.table().map_or(Vec::new(), |table| table.steps_for(keys, used));
            let slots = (&self.layout.ids[..], &self.layout.slots[..]);
            changes_out.add(|| Change::stored(parameter, slots, keys, own(), &steps));
            changes_out.journal.note(parameter.id(), keys);
            match &mut block.values {
                Values::Table(table) => {
                    let rows = &mut rows[start..][..count];
                    let before = table.index.len();
                    let may_have_grown = table.store((keys, rows), own(), &steps, &block.slots);
                    table.counts.admitted += (table.index.len() - before) as u64;
                    block.note_changed(rows.iter().copied());
                    if may_have_grown {
                        block.recount(memory);
                    }
                }
                Values::Dense(dense) => {
                    match is_whole_slice {
                        true => dense.swap(keys[0], result),
                        false => dense.set(keys[0], own()),
                    }
                    block.note_changed([keys[0] as Row]);
                }
            }
            start += count;
        }
    }

    fn explain(&self, fault: &str) -> String {
        let mut names =
            Vec::from_iter(self.runs.iter().map(|run| run.schema.parameter.to_string()));
        names.sort_unstable();
        names.dedup();
        let parameters = match &names[..] {
            [a, b, _, _, ..] => format!("{a}, {b} or one of {} more", names.len() - 2),
            few => few.join(" or "),
        };
        format!("{}: {fault}", place(&self.runs[0], &parameters))
    }

    /// Names the parameter with the largest gradient.
    fn explain_overflow(&self, left_out: usize) -> String {
        let largest =
            |run: &Update<'_>| run.gradients.iter().fold(0f32, |all, it| all.max(it.abs()));
        let run = self.runs.iter().max_by(|one, other| largest(one).total_cmp(&largest(other)));
        let run = run.unwrap_or(&self.runs[0]);
        let what = if run.schema.parameter.is_table() { "rows" } else { "values" };
        format!(
            "{}: the update of {left_out} of its {what} overflows, with gradients of up to {:e}",
            place(run, &run.schema.parameter.to_string()),
            largest(run)
        )
    }
}

fn place(Update { schema, step, .. }: &Update<'_>, parameters: &str) -> String {
    format!("optimizer `{}`, on {parameters} in step {step}", schema.parameter.optimizer())
}
