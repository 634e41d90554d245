//! Applies edits to a shard and drops parameters.

use std::borrow::Cow;
use std::cmp::Reverse;

use sateen_model::{Action, Amendment, Moment, Parameter, ParameterId, Part, PushId, SlotShape};
use sateen_rows::ABSENT;

use super::{Change, Shard, Staged};
use crate::schema::Schemas;

impl Shard {
    /// Takes out the staged edits for `moment` whose push `counts`. Where trainers edit the same
    /// key, the first trainer's edit comes last, and so wins. The staged parts must be sorted.
    pub(super) fn take_edits(
        &mut self,
        moment: Moment,
        counts: impl Fn(PushId) -> bool,
    ) -> Vec<Staged> {
        let is_due = |staged: &mut Staged| {
            staged.edit().is_some_and(|edit| edit.moment == moment) && counts(staged.key.1)
        };
        let mut edits = Vec::from_iter(self.staged.extract_if(.., is_due));
        edits.sort_by_key(|staged| Reverse(staged.key.1.trainer));
        edits
    }

    pub(super) fn edit_all(&mut self, edits: &[Staged]) {
        for staged in edits {
            let (id, part) = (staged.key.0, staged.part(self.id));
            staged.edit().iter().for_each(|edit| self.edit(id, &edit.action, part, self.step));
        }
    }

    /// Applies an amendment, unless the shard has applied it already.
    pub(crate) fn amend(&mut self, amendment: &Amendment, schemas: &Schemas) {
        if amendment.number > self.amendments {
            self.tracker.disturb();
            self.sort_staged();
            let edits = self.take_edits(Moment::Amendment, |id| amendment.includes(id));
            self.edit_all(&edits);
            self.evict_all(self.step.max(self.latest));
            self.changes_out.add(|| Change::Amended(Cow::Borrowed(amendment)));
            self.end_amendment(amendment, schemas);
            self.keep_appointments();
        }
    }

    /// Ends an amendment. Every replica does this once it has the results of the amendment's edits.
    pub(super) fn end_amendment(&mut self, amendment: &Amendment, schemas: &Schemas) {
        // An amendment that was refused, or whose trainer died, may have left edits too.
        self.take_edits(Moment::Amendment, |id| amendment.supersedes(id));
        amendment.dropped().for_each(|parameter| self.drop_parameter(parameter, schemas));
        self.staged_keys = self.staged.iter().map(|staged| staged.key).collect();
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
            self.evicting.remove(&id);
        }
        self.staged.retain(|staged| staged.key.0 != parameter.id());
        self.saving.break_off_series();
        self.changes_out.journal.note_declared();
    }

    /// Applies one part of an edit. A row that it stores counts as last used in `step`.
    pub(super) fn edit(&mut self, id: ParameterId, action: &Action, part: Part<'_>, step: u64) {
        let Self { blocks, memory, changes_out, .. } = self;
        let Some(schema) = blocks.get(&id).map(|block| block.schema.clone()) else { return };
        let (parameter, layout) = (&schema.parameter, schema.versions_of.top());
        // An edited id stops being a candidate: it gets a row, or must leave no trace.
        if let Some(candidates) = parameter.candidates_id().and_then(|id| blocks.get_mut(&id)) {
            candidates.remove(part.keys, memory, changes_out);
        }
        let Some(block) = blocks.get_mut(&id) else { return };
        match action {
            Action::Delete => {
                let entries = part.keys.iter().zip(block.places(part.keys));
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
                    let (columns, steps) =
                        (records.columns.iter().map(Vec::as_slice), &records.steps);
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
    part: Part<'a>,
) -> impl Iterator<Item = (&'a [u64], &'a [f32])> {
    let mut rest = part.values;
    part.keys.chunks(if parameter.is_table() { usize::MAX } else { 1 }).map(move |keys| {
        let values;
        (values, rest) = rest.split_at(parameter.values_of(keys));
        (keys, values)
    })
}
