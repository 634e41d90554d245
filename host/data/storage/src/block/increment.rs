//! What has changed in a block since the job's last checkpoint.

use fixedbitset::FixedBitSet;
use sateen_model::SlotId;
use sateen_rows::Row;

use super::{ALLOCATION_BYTES, Block};
use crate::Budget;

/// Once removals outnumber a block's rows by this many, it is cheaper to save the block whole.
const SPARE_REMOVALS: usize = 1024;

pub(super) struct Increment {
    /// The places of the changed keys.
    pub(super) changed: FixedBitSet,
    /// The removed ids. Any that has been stored again since is in `changed` too.
    pub(super) removed: Vec<u64>,
    /// The block's slots and update count at the last save.
    slots: Vec<SlotId>,
    updates: u64,
}

impl Increment {
    /// The increment's memory without `changed`, which a table counts with its index.
    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>() + 2 * ALLOCATION_BYTES + self.removed.capacity() * size_of::<u64>()
    }
}

impl Block {
    /// Begins a new increment, and returns the previous one.
    pub(super) fn next_increment(&mut self) -> Option<Box<Increment>> {
        let (slots, updates) = (self.schema.versions_of.top().ids.clone(), self.counts.updates);
        let (changed, removed) = Default::default();
        self.increment.replace(Increment { changed, removed, slots, updates }.into())
    }

    /// Whether the block has changed since its last save. `None` if it must be saved whole.
    pub(crate) fn has_changed(&self) -> Option<bool> {
        let Increment { changed, removed, slots, updates } = self.increment.as_deref()?;
        let is_same = changed.is_clear() && removed.is_empty() && *updates == self.counts.updates;
        (*slots == self.schema.versions_of.top().ids).then_some(!is_same)
    }

    /// Call it after the keys at `places` have changed.
    pub(crate) fn note_changed(&mut self, places: impl IntoIterator<Item = Row>) {
        if let Some(increment) = &mut self.increment {
            places.into_iter().for_each(|place| increment.changed.grow_and_insert(place as usize));
        }
    }

    /// Call it before `ids` are removed. If listing them costs too much, the next save is whole.
    pub(super) fn note_removed(&mut self, ids: &[u64], budget: &Budget) {
        let Some(mut increment) = self.increment.take() else { return };
        let Increment { changed, removed, .. } = &mut *increment;
        for place in self.places(ids).into_iter().map(|place| place as usize) {
            if changed.contains(place) {
                changed.remove(place);
            }
        }
        removed.extend_from_slice(ids);
        let is_worthwhile = removed.len() <= self.keys() + SPARE_REMOVALS && !budget.is_exceeded();
        self.increment = is_worthwhile.then_some(increment);
    }
}
