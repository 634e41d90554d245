//! Estimates the old values that an update sets aside for a save that is under way.

use std::collections::BTreeMap;

use sateen_model::{Parameter, Part};

use super::Shard;

impl Shard {
    /// Estimates the most bytes that closing this step sets aside for a save under way.
    pub(crate) fn bytes_to_close(&self) -> u64 {
        if !self.saving.is_under_way() {
            return 0;
        }
        let mut keys = BTreeMap::from_iter(self.evicting.iter().map(|&id| (id, 0)));
        for staged in &self.staged {
            for id in staged.schema().parameter.candidates_id().into_iter().chain([staged.key.0]) {
                *keys.entry(id).or_default() += staged.part(self.id).keys.len();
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
