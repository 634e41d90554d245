//! Adds, orders and drops slots, as the versions of an optimizer come and go.
//!
//! A slot's memory is filled and freed while its shard is not locked. Filling it chunk by chunk at
//! first use would cost one step all its page faults, since a batch touches nearly every chunk.

use std::collections::BTreeMap;
use std::ops::DerefMut;
use std::sync::Arc;

use sateen_model::{Layout, Parameter, Precision, Refusal, Slot, SlotId};
use sateen_rows::Column;

use super::{Block, Values};
use crate::{Schema, Shard};

/// The values of one slot, apart from its block.
enum SlotValues {
    /// A table's column, and its number of rows.
    Table(Column, usize),
    Dense(BTreeMap<u64, Vec<f32>>),
}

impl Block {
    /// The number of a table's rows, or of a dense tensor's values.
    fn rows(&self) -> usize {
        match &self.values {
            Values::Table(table) => table.places,
            Values::Dense(dense) => dense.len(),
        }
    }

    fn bytes_of_slot(&self, parameter: &Parameter, slot: &Slot) -> u64 {
        (self.rows() * slot.width(parameter.width()) * size_of::<f32>()) as u64
    }

    /// Returns a closure that builds a slot's initial values for the keys that are stored.
    fn plan(&self, parameter: &Parameter, slot: &Slot) -> impl FnOnce() -> SlotValues + use<> {
        let (rows, width, initial) = (self.rows(), slot.width(parameter.width()), slot.initial);
        let slices = match &self.values {
            Values::Table(_) => None,
            Values::Dense(dense) => {
                Some(Vec::from_iter(dense.slices().map(|(key, columns)| (key, columns[0].len()))))
            }
        };
        move || match slices {
            Some(slices) => SlotValues::Dense(
                slices.into_iter().map(|(key, len)| (key, vec![initial; len])).collect(),
            ),
            None => {
                let mut column = Column::new(width, Precision::Float32);
                column.extend(0..rows, initial);
                SlotValues::Table(column, rows)
            }
        }
    }

    /// Adds `loose` as a slot, with initial values for the keys added since [`Self::plan`].
    fn attach(&mut self, id: SlotId, slot: &Slot, loose: SlotValues) {
        match (&mut self.values, loose) {
            (Values::Table(table), SlotValues::Table(mut column, rows)) => {
                // The column has more rows than the table if the shard left and is coming back.
                column.extend(rows..table.places, slot.initial);
                table.columns.reserve_exact(1);
                table.columns.push(column);
            }
            (Values::Dense(dense), SlotValues::Dense(mut slices)) => {
                for (key, columns) in &mut dense.0 {
                    let fresh = || vec![slot.initial; columns[0].len()];
                    columns.push(slices.remove(key).unwrap_or_else(fresh));
                }
            }
            _ => unreachable!("a block keeps its kind"),
        }
        self.slots.push(slot.clone());
        self.ids.push(id);
    }

    fn detach(&mut self, place: usize) -> SlotValues {
        self.slots.remove(place);
        self.ids.remove(place);
        match &mut self.values {
            Values::Table(table) => {
                SlotValues::Table(table.columns.remove(place + 1), table.places)
            }
            Values::Dense(dense) => SlotValues::Dense(
                dense.0.iter_mut().map(|(&key, it)| (key, it.remove(place + 1))).collect(),
            ),
        }
    }

    /// Moves `slots` to the front, in their order, and adds any that the block lacks. Returns
    /// false if they were there already.
    pub(crate) fn arrange(&mut self, ids: &[SlotId], slots: &[Slot]) -> bool {
        if self.ids.starts_with(ids) {
            return false;
        }
        for (place, (&id, slot)) in ids.iter().zip(slots).enumerate() {
            let found = self.ids[place..].iter().position(|&own| own == id).map(|it| place + it);
            let found = found.unwrap_or_else(|| {
                self.attach(id, slot, self.plan(&self.schema.parameter, slot)());
                self.ids.len() - 1
            });
            if found != place {
                self.slots.swap(place, found);
                self.ids.swap(place, found);
                match &mut self.values {
                    Values::Table(table) => table.columns.swap(place + 1, found + 1),
                    Values::Dense(dense) => {
                        dense.0.values_mut().for_each(|it| it.swap(place + 1, found + 1));
                    }
                }
            }
        }
        true
    }
}

impl Shard {
    /// The bytes that [`Self::add_slots`] would take.
    pub(crate) fn bytes_of_new_slots(&self, parameter: &Parameter, layout: &Layout) -> u64 {
        let Some(block) = self.blocks.get(&parameter.id()) else { return 0 };
        let new = layout.ids.iter().zip(&layout.slots).filter(|(id, _)| !block.ids.contains(id));
        new.map(|(_, slot)| block.bytes_of_slot(parameter, slot)).sum()
    }

    /// Gives a parameter the slots of `layout` that it lacks. `lock` is held only briefly.
    pub(crate) fn add_slots<G: DerefMut<Target = Self>>(
        lock: impl Fn() -> G,
        Schema { parameter, .. }: &Schema,
        layout: &Layout,
    ) -> Result<(), Refusal> {
        for (&id, slot) in layout.ids.iter().zip(&layout.slots) {
            let (_room, make) = {
                let shard = lock();
                let block = shard.blocks.get(&parameter.id());
                let Some(block) = block.filter(|block| !block.ids.contains(&id)) else { continue };
                let bytes = block.bytes_of_slot(parameter, slot);
                (shard.memory.budget().grant(bytes, parameter)?, block.plan(parameter, slot))
            };
            let loose = make();
            let Self { blocks, memory, .. } = &mut *lock();
            if let Some(block) = blocks.get_mut(&parameter.id()).filter(|it| !it.ids.contains(&id))
            {
                block.attach(id, slot, loose);
                block.recount(memory);
            }
        }
        Ok(())
    }

    /// Takes out the slots that none of `layouts` has. Drop the result after the shard's lock.
    #[must_use]
    pub(crate) fn retain_slots(
        &mut self,
        Schema { parameter, .. }: &Schema,
        layouts: &[Arc<Layout>],
    ) -> impl Sized + use<> {
        let mut dropped = Vec::new();
        let Some(block) = self.blocks.get_mut(&parameter.id()) else { return dropped };
        block.counts.uncounted.retain(|(origin, _)| layouts.iter().any(|it| it.origin == *origin));
        for place in (0..block.ids.len()).rev() {
            if !layouts.iter().any(|layout| layout.ids.contains(&block.ids[place])) {
                dropped.push(block.detach(place));
                block.recount(&mut self.memory);
            }
        }
        dropped
    }
}
