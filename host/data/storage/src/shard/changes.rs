//! The changes that a shard writes to its log, and how another replica replays them.
//!
//! A backup is sent results, and runs no optimizer. It is also sent staged pushes, which it applies
//! only if it takes over: their trainer may have died after it ended its step.

use std::borrow::Cow;
use std::collections::{BTreeSet, VecDeque};

use sateen_checkpoint::{RowBatch, column_widths, run_keys};
use sateen_model::{
    Amendment, Distinct, Edit, Parameter, ParameterId, Part, Purpose, Refusal, ShardId, Slot,
    SlotId, Stamp,
};
use sateen_rows::ABSENT;
use serde::{Deserialize, Serialize};

use super::Shard;
use super::staging::{Held, Staged, StagedKey, staged_bytes};
use crate::applied_pushes::AppliedPushes;
use crate::block::{Block, Counts};
use crate::change_buffer::{Bulk, ChangeBuffer, changes, damaged};
use crate::journal::Bookmark;
use crate::replica::State;
use crate::schema::Schemas;

/// The bytes copied to a learner at a time. Updates to the shard wait while they are read.
const COPY_BYTES: usize = 256 << 10;

#[derive(Serialize, Deserialize)]
pub(crate) enum Change<'a> {
    Declared(Cow<'a, Parameter>),
    /// Rows, or one slice: the weights, and then these slots.
    Stored {
        parameter: ParameterId,
        ids: Cow<'a, [SlotId]>,
        slots: Cow<'a, [Slot]>,
        #[serde(borrow)]
        keys: Bulk<'a>,
        columns: Vec<Bulk<'a>>,
        steps: Bulk<'a>,
    },
    Removed(ParameterId, Bulk<'a>),
    Counted(ParameterId, Cow<'a, Counts>),
    Recorded {
        stamp: Stamp,
        part: u32,
        updates: u64,
    },
    AppliedPushes(Cow<'a, AppliedPushes>),
    Staged {
        key: StagedKey,
        edit: Option<Edit>,
        keys: Bulk<'a>,
        values: Bulk<'a>,
    },
    /// The shard has applied this many steps, and dropped what was staged.
    Stepped(u64),
    /// Outside sync mode, a trainer has reached this step.
    Told(u64),
    /// An amendment is applied. The results of its edits are in the changes before this one.
    Amended(Cow<'a, Amendment>),
    /// The owner has answered a follower.
    Bookmarked(Bookmark),
    /// The rest of this entry copies rows to a learner, and so is no news to a follower.
    Copying,
}

impl<'a> Change<'a> {
    pub(crate) fn stored(
        parameter: &Parameter,
        (ids, slots): (&'a [SlotId], &'a [Slot]),
        keys: &'a [u64],
        columns: impl IntoIterator<Item = &'a [f32]>,
        steps: &'a [u64],
    ) -> Self {
        let (keys, columns) = (Bulk::of(keys), columns.into_iter().map(Bulk::of).collect());
        Self::Stored {
            parameter: parameter.id(),
            ids: ids.into(),
            slots: slots.into(),
            keys,
            columns,
            steps: Bulk::of(steps),
        }
    }

    pub(crate) fn removed(table: &Parameter, ids: &'a [u64]) -> Self {
        Self::Removed(table.id(), Bulk::of(ids))
    }

    pub(crate) fn counted(block: &'a Block) -> Self {
        Self::Counted(block.schema.parameter.id(), Cow::Borrowed(&block.counts))
    }

    pub(super) fn staged(staged: &'a Staged) -> Self {
        let Part { keys, values, .. } = staged.part(ShardId::default());
        let (key, edit) = (staged.key, staged.edit().cloned());
        Self::Staged { key, edit, keys: Bulk::of(keys), values: Bulk::of(values) }
    }
}

/// The progress of a copy to a learner. Keys that are added later reach it as ordinary changes.
#[derive(Default)]
pub(super) struct Copying {
    parameters: VecDeque<ParameterId>,
    /// The next stage of the walk through the first parameter, and the last stage's unsent keys.
    stage: usize,
    met: Vec<u64>,
}

impl Shard {
    fn make(&mut self, change: Change<'_>, schemas: &Schemas) -> Result<(), Refusal> {
        match change {
            Change::Declared(parameter) => _ = self.declare(&schemas.declare(&parameter)?),
            Change::Stored { parameter, mut ids, mut slots, keys, mut columns, steps } => {
                let block = self.blocks.get_mut(&parameter).ok_or_else(damaged)?;
                if ids.len() != slots.len() || ids.len() + 1 != columns.len() {
                    return Err(damaged());
                }
                // The owner may still have a version that is gone here, or a candidate that is not
                // loaded yet. Their slots would never be read or dropped, so leave them out.
                while let Some(place) =
                    ids.iter().position(|id| !block.schema.versions_of.has_slot(id))
                {
                    ids.to_mut().remove(place);
                    slots.to_mut().remove(place);
                    columns.remove(place + 1);
                }
                let columns = columns.iter().map(Bulk::values).collect();
                let records = RowBatch { keys: keys.values(), columns, steps: steps.values() };
                block.arrange(&ids, &slots);
                let (parameter, keys) = (&block.schema.parameter, &records.keys);
                if !(parameter.is_table() || keys.len() == 1)
                    || records.steps.len() != keys.len() * usize::from(parameter.storage().evicts())
                    || !fits(parameter, &block.slots[..ids.len()], keys, &records.columns)
                    || Distinct::default().repeated(keys).is_some()
                {
                    return Err(damaged());
                }
                self.changes_out.journal.note(parameter.id(), keys);
                block.put(records, &mut self.memory);
            }
            Change::Removed(table, ids) => {
                let block = self.blocks.get_mut(&table).ok_or_else(damaged)?;
                block.remove(&ids.values(), &mut self.memory, &mut self.changes_out);
            }
            Change::Counted(parameter, counts) => {
                self.blocks
                    .get_mut(&parameter)
                    .ok_or_else(damaged)?
                    .set_counts(counts.into_owned());
            }
            Change::Recorded { stamp, part, updates } => {
                // While it was owner, this replica may have refused a later incarnation's push.
                if let Ok(Some(vacancy)) = self.applied_pushes.open(stamp, part) {
                    vacancy.fill(updates);
                }
            }
            Change::AppliedPushes(applied_pushes) => {
                self.applied_pushes = applied_pushes.into_owned()
            }
            Change::Staged { key, edit, keys, values } => {
                let (keys, values) = (keys.values(), [values.values()]);
                let schema = &self.blocks.get(&key.0).ok_or_else(damaged)?.schema;
                let has_values = edit.clone().is_none_or(|it| Purpose::Edit(it).has_values());
                if has_values && !fits(&schema.parameter, &[], &keys, &values) {
                    return Err(damaged());
                }
                let ([values], bytes) = (values, staged_bytes(&keys, 0));
                let room = self.memory.regardless(bytes + size_of_val(&values[..]) as u64).into();
                let held = Held { schema: schema.clone(), edit, keys, values, _room: room };
                self.staged
                    .extend(self.staged_keys.insert(key).then(|| Staged::whole(key, held.into())));
            }
            Change::Stepped(step) => {
                self.step = step;
                self.staged.clear();
                self.staged_keys.clear();
            }
            Change::Told(step) => self.latest = step,
            Change::Amended(amendment) => self.end_amendment(&amendment, schemas),
            Change::Bookmarked(bookmark) => self.add_bookmark(bookmark),
            Change::Copying => self.changes_out.journal.is_muted = true,
        }
        Ok(())
    }
}

/// Whether `columns` are the weights and `slots` of `keys`.
fn fits(parameter: &Parameter, slots: &[Slot], keys: &[u64], columns: &[Vec<f32>]) -> bool {
    (parameter.is_table() || keys.iter().all(|&key| key < parameter.slices())) && {
        let rows = parameter.values_of(keys) / parameter.width();
        column_widths(parameter, slots).map(|width| rows * width).eq(columns.iter().map(Vec::len))
    }
}

impl State for Shard {
    fn changes_out(&mut self) -> &mut ChangeBuffer {
        &mut self.changes_out
    }

    fn replay(&mut self, entry: &[u8], schemas: &Schemas) -> Result<(), Refusal> {
        self.tracker.disturb();
        let replayed = changes(entry).try_for_each(|change| self.make(change?, schemas));
        self.changes_out.journal.is_muted = false;
        replayed
    }

    fn begin_copy(&mut self) {
        self.changes_out.add(|| Change::Stepped(self.step));
        self.changes_out.add(|| Change::Told(self.latest));
        let (number, shares) = (self.amendments, Vec::new());
        self.changes_out.add(|| Change::Amended(Cow::Owned(Amendment { number, shares })));
        self.changes_out.add(|| Change::AppliedPushes(Cow::Borrowed(&self.applied_pushes)));
        let parameters = || self.blocks.values().map(|block| &block.schema.parameter);
        let hidden = BTreeSet::from_iter(parameters().filter_map(Parameter::candidates_id));
        for parameter in parameters().filter(|it| !hidden.contains(&it.id())) {
            self.changes_out.add(|| Change::Declared(Cow::Borrowed(parameter)));
        }
        self.blocks.values().for_each(|block| self.changes_out.add(|| Change::counted(block)));
        self.staged.iter().for_each(|staged| self.changes_out.add(|| Change::staged(staged)));
        // In a job that rests, no other bookmark would follow.
        if let Some(bookmark) = self.changes_out.journal.current_bookmark() {
            self.changes_out.add(|| Change::Bookmarked(bookmark));
        }
        self.copying = Copying {
            parameters: self.blocks.ids().iter().copied().collect(),
            ..Copying::default()
        };
    }

    fn copy_more(&mut self) -> bool {
        self.changes_out.add(|| Change::Copying);
        let Copying { parameters, stage, met } = &mut self.copying;
        while let Some(id) = parameters.front() {
            // The parameter may have been dropped since the copy began.
            let Some(block) = self.blocks.get(id) else {
                (*stage, *met, _) = (0, Vec::new(), parameters.pop_front());
                continue;
            };
            if met.is_empty() {
                match block.walk(*stage) {
                    Some(entries) => {
                        (*stage, *met) = (*stage + 1, entries.iter().map(|it| it.0).collect())
                    }
                    None => (*stage, _) = (0, parameters.pop_front()),
                }
                continue;
            }
            if self.changes_out.len() >= COPY_BYTES {
                return true;
            }
            let parameter = &block.schema.parameter;
            let keys = met.split_off(met.len().saturating_sub(run_keys(parameter)));
            // Some keys may have been evicted since the walk listed them.
            let entries = keys.iter().copied().zip(block.places(&keys));
            let entries = Vec::from_iter(entries.filter(|&(_, place)| place != ABSENT));
            if entries.is_empty() {
                continue;
            }
            let RowBatch { keys, columns, steps } =
                block.read(&entries, &Vec::from_iter(0..=block.slots.len()));
            let slots = (&block.ids[..], &block.slots[..]);
            let columns = columns.iter().map(Vec::as_slice);
            self.changes_out.add(|| Change::stored(parameter, slots, &keys, columns, &steps));
        }
        false
    }

    fn clear(&mut self) -> Box<dyn Send> {
        Box::new(std::mem::replace(self, Self::new(self.id, self.sharding, self.memory.budget())))
    }

    fn bytes(&self) -> u64 {
        self.memory.bytes()
    }
}
