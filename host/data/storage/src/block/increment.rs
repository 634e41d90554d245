//! What has changed in a block since the job's last checkpoint.

use fixedbitset::FixedBitSet;
use sateen_model::SlotId;

use super::{ALLOCATION_BYTES, Block};
use crate::Budget;
use crate::index::ABSENT;

/// More removals than this and the block's rows cost more to list than the block to save whole.
const SPARE_REMOVALS: usize = 1024;

pub(super) struct Increment {
    /// By place.
    pub(super) changed: FixedBitSet,
    /// Some may have come back since, and are then among the changed.
    pub(super) removed: Vec<u64>,
    /// As they were saved.
    slots: Vec<SlotId>,
    updates: u64,
}

impl Increment {
    /// Without `changed`, which a table counts with its index.
    pub(super) fn bytes(&self) -> usize {
        size_of::<Self>() + 2 * ALLOCATION_BYTES + self.removed.capacity() * size_of::<u64>()
    }
}

impl Block {
    /// Begins a new increment, and returns the last.
    pub(super) fn next_increment(&mut self) -> Option<Box<Increment>> {
        let (slots, updates) = (self.schema.lineup.top().ids.clone(), self.counts.updates);
        let (changed, removed) = Default::default();
        self.increment.replace(Increment { changed, removed, slots, updates }.into())
    }

    /// Whether anything has changed. `None` if only saving all of it would do.
    pub(crate) fn has_changed(&self) -> Option<bool> {
        let Increment { changed, removed, slots, updates } = self.increment.as_deref()?;
        let is_same = changed.is_clear() && removed.is_empty() && *updates == self.counts.updates;
        (*slots == self.schema.lineup.top().ids).then_some(!is_same)
    }

    /// Call it after `keys` have changed.
    pub(super) fn note_changed(&mut self, keys: &[u64]) {
        let Some(mut increment) = self.increment.take() else { return };
        for place in self.places(keys).into_iter().filter(|&place| place != ABSENT) {
            increment.changed.grow_and_insert(place as usize);
        }
        self.increment = Some(increment);
    }

    /// Call it before `ids` go. A block that cannot afford to list them is next saved whole.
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
