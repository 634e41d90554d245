//! Applies edits to a shard and drops parameters: in a step, in an amendment or on arrival.

use std::borrow::Cow;
use std::cmp::Reverse;

use sateen_model::{
    Action, Amendment, Moment, Parameter, ParameterId, Part, PushId, Refusal, SlotShape, Stamp,
};

use super::{Change, Shard, Staged, StagedKey, block, check_count};
use crate::Schema;
use crate::index::ABSENT;
use crate::schema::Schemas;

impl Shard {
    /// Applies a part of an edit on arrival, unless it is a duplicate.
    pub(crate) fn edit_once(
        &mut self,
        schema: &Schema,
        stamp: Stamp,
        action: &Action,
        part: &Part,
    ) -> Result<(), Refusal> {
        let Some(entry) = self.applied_pushes.open(stamp.id, stamp.settled, part.index)? else {
            return Ok(());
        };
        let block = block(&mut self.blocks, schema)?;
        block.check_present(&part.keys)?;
        check_count(block, &part.keys)?;
        entry.parts.push(part.index);
        self.changes_out.add(|| Change::Recorded { stamp, part: part.index, updates: 0 });
        self.edit(schema.parameter.id(), action, part, self.latest.max(stamp.step));
        self.evict(schema, self.latest);
        Ok(())
    }

    /// Takes out the staged edits for `moment` whose push `counts`. Where trainers edit the same
    /// key, the first trainer's edit comes last, and so wins.
    pub(super) fn take_edits(
        &mut self,
        moment: Moment,
        counts: impl Fn(PushId) -> bool,
    ) -> Vec<(StagedKey, Staged)> {
        let is_due = |key: &StagedKey, staged: &mut Staged| {
            staged.edit.as_ref().is_some_and(|edit| edit.moment == moment) && counts(key.1)
        };
        let mut edits = Vec::from_iter(self.staged.extract_if(.., is_due));
        edits.sort_by_key(|((_, id, _), _)| Reverse(id.trainer));
        edits
    }

    pub(super) fn edit_all(&mut self, edits: Vec<(StagedKey, Staged)>) {
        for ((parameter, ..), Staged { part, edit, .. }) in edits {
            edit.iter().for_each(|edit| self.edit(parameter, &edit.action, &part, self.step));
        }
    }

    /// Applies an amendment, unless the shard has applied it already.
    pub(crate) fn amend(&mut self, amendment: &Amendment, schemas: &Schemas) {
        if amendment.number > self.amendments {
            let edits = self.take_edits(Moment::Amendment, |id| amendment.includes(id));
            self.edit_all(edits);
            self.evict_all(self.step.max(self.latest));
            self.changes_out.add(|| Change::Amended(Cow::Borrowed(amendment)));
            self.end_amendment(amendment, schemas);
        }
    }

    /// Ends an amendment. Every replica does this once it has the results of the amendment's edits.
    pub(super) fn end_amendment(&mut self, amendment: &Amendment, schemas: &Schemas) {
        // An amendment that was refused, or whose trainer died, may have left edits too.
        self.take_edits(Moment::Amendment, |id| amendment.supersedes(id));
        amendment.dropped().for_each(|parameter| self.drop_parameter(parameter, schemas));
        self.amendments = amendment.number;
    }

    fn drop_parameter(&mut self, parameter: &Parameter, schemas: &Schemas) {
        schemas.forget(parameter);
        let own = self.blocks.get(&parameter.id());
        if own.is_none_or(|block| block.schema.parameter != *parameter) {
            return;
        }
        for id in parameter.candidates_id().into_iter().chain([parameter.id()]) {
            self.blocks.remove(&id).into_iter().for_each(|block| block.discard(&mut self.memory));
        }
        self.staged.retain(|(id, ..), _| *id != parameter.id());
        self.saving.break_off_series();
    }

    /// Applies one part of an edit. A row that it stores counts as last used in `step`.
    fn edit(&mut self, id: ParameterId, action: &Action, part: &Part, step: u64) {
        let Self { blocks, memory, changes_out, .. } = self;
        let Some(schema) = blocks.get(&id).map(|block| block.schema.clone()) else { return };
        let (parameter, layout) = (&schema.parameter, schema.versions_of.top());
        // An edited id stops being a candidate: it gets a row, or must leave no trace.
        if let Some(candidates) = parameter.candidates_id().and_then(|id| blocks.get_mut(&id)) {
            candidates.remove(&part.keys, memory, changes_out);
        }
        let Some(block) = blocks.get_mut(&id) else { return };
        match action {
            Action::Delete => {
                let entries = part.keys.iter().zip(block.places(&part.keys));
                let stored = entries.filter(|(_, place)| *place != ABSENT).map(|(&key, _)| key);
                block.remove(&Vec::from_iter(stored), memory, changes_out);
            }
            Action::Assign => {
                for (keys, weights) in runs(parameter, part) {
                    block.put_weights((keys.to_vec(), weights.to_vec()), step, memory, changes_out);
                }
            }
            Action::SetUpdates(updates) => {
                block.set_counted(&layout, *updates);
                changes_out.add(|| Change::counted(block));
            }
            Action::SetSlot(name) => {
                // A swap may have taken the slot away since.
                let Some(place) = layout.slots.iter().position(|it| it.name == *name) else {
                    return;
                };
                let is_of_rows = layout.slots[place].shape == SlotShape::Row;
                let stride = if is_of_rows { parameter.width() } else { 1 };
                block.arrange(&layout.ids, &layout.slots);
                for (keys, values) in runs(parameter, part) {
                    if block.places(keys).contains(&ABSENT) {
                        let mut weights = vec![0.0; values.len()];
                        block.pull(keys, &mut weights);
                        block.put_weights((keys.to_vec(), weights), step, memory, changes_out);
                    }
                    let entries = Vec::from_iter(keys.iter().copied().zip(block.places(keys)));
                    let mut records = block.read(&entries, &Vec::from_iter(0..=layout.slots.len()));
                    records.columns[1 + place] = values.iter().copied().step_by(stride).collect();
                    let slots = (&layout.ids[..], &layout.slots[..]);
                    let (columns, steps) = (&records.columns, &records.steps);
                    changes_out.add(|| Change::stored(parameter, slots, keys, columns, steps));
                    block.put(records, memory);
                }
            }
        }
    }
}

/// A part's keys with their values, as a block stores them: rows together, and each slice alone.
pub(super) fn runs<'a>(
    parameter: &'a Parameter,
    part: &'a Part,
) -> impl Iterator<Item = (&'a [u64], &'a [f32])> {
    let mut rest = part.values.as_slice();
    part.keys.chunks(if parameter.is_table() { usize::MAX } else { 1 }).map(move |keys| {
        let values;
        (values, rest) = rest.split_at(parameter.values_of(keys));
        (keys, values)
    })
}
