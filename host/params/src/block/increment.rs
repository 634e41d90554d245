//! What has changed in a block since the job's last checkpoint.

use fixedbitset::FixedBitSet;
use sateen_model::SlotId;

use super::Block;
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

impl Block {
    /// Begins a new increment, and returns the last.
    pub(super) fn next_increment(&mut self) -> Option<Increment> {
        let (slots, updates) = (self.schema.lineup.top().ids.clone(), self.counts.updates);
        let (changed, removed) = Default::default();
        self.increment.replace(Increment { changed, removed, slots, updates })
    }

    /// Whether anything has changed. `None` if only saving all of it would do.
    pub(crate) fn has_changed(&self) -> Option<bool> {
        let Increment { changed, removed, slots, updates } = self.increment.as_ref()?;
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

    /// Call it before `ids` go.
    pub(super) fn note_removed(&mut self, ids: &[u64]) {
        let Some(mut increment) = self.increment.take() else { return };
        let Increment { changed, removed, .. } = &mut increment;
        for place in self.places(ids).into_iter().map(|place| place as usize) {
            if changed.contains(place) {
                changed.remove(place);
            }
        }
        removed.extend_from_slice(ids);
        self.increment =
            Some(increment).filter(|it| it.removed.len() <= self.keys() + SPARE_REMOVALS);
    }
}
