//! Keeps the pushes of a sync step until it closes.

use std::ops::Range;
use std::sync::Arc;

use sateen_model::{Edit, ParameterId, Part, PushId, Refusal, ShardId};

use super::{Change, Shard};
use crate::push::Place;
use crate::{Push, Room, Schema};

/// A staged part's cost beyond its keys and values.
const STAGED_OVERHEAD_BYTES: usize = 256;

pub(crate) fn staged_bytes(keys: &[u64], values: usize) -> u64 {
    (size_of_val(keys) + values * size_of::<f32>() + STAGED_OVERHEAD_BYTES) as u64
}

/// The parts that one frame had of one push, with the memory that applying them needs.
pub(crate) struct Held {
    pub(super) schema: Arc<Schema>,
    /// The edit that the parts make, or `None` for gradients.
    pub(super) edit: Option<Edit>,
    pub(super) keys: Vec<u64>,
    pub(super) values: Vec<f32>,
    pub(super) _room: Room,
}

impl Held {
    pub(crate) fn new(
        schema: &Arc<Schema>,
        edit: Option<&Edit>,
        parts: &[Part<'_>],
        room: Room,
    ) -> Arc<Self> {
        let mut keys = Vec::with_capacity(parts.iter().map(|part| part.keys.len()).sum());
        let mut values = Vec::with_capacity(parts.iter().map(|part| part.values.len()).sum());
        for part in parts {
            keys.extend_from_slice(part.keys);
            values.extend_from_slice(part.values);
        }
        Arc::new(Self { schema: schema.clone(), edit: edit.cloned(), keys, values, _room: room })
    }
}

/// A staged part's parameter, its push, and its index in the push. Parts are summed in this order.
pub(super) type StagedKey = (ParameterId, PushId, u32);

pub(super) struct Staged {
    pub(super) key: StagedKey,
    held: Arc<Held>,
    keys: Range<u32>,
    values: Range<u32>,
}

impl Staged {
    /// A part that has `held` to itself.
    pub(super) fn whole(key: StagedKey, held: Arc<Held>) -> Self {
        Self { key, keys: 0..held.keys.len() as u32, values: 0..held.values.len() as u32, held }
    }

    pub(super) fn schema(&self) -> &Schema {
        &self.held.schema
    }

    pub(super) fn edit(&self) -> Option<&Edit> {
        self.held.edit.as_ref()
    }

    pub(super) fn part(&self, shard: ShardId) -> Part<'_> {
        let keys = &self.held.keys[self.keys.start as usize..self.keys.end as usize];
        let values = self.held.values.get(self.values.start as usize..self.values.end as usize);
        Part { shard, index: self.key.2, keys, values: values.unwrap_or_default() }
    }
}

impl Shard {
    /// Keeps a part until its step closes. A duplicate, or a part that comes after its step, is ignored.
    pub(crate) fn stage(&mut self, pushes: &[Push<'_>], place: &Place) -> Result<(), Refusal> {
        let (push @ Push { schema, stamp, .. }, part) = place.of(pushes);
        self.check_reached(stamp.step)?;
        self.block_for(schema, part.keys)?;
        let key = (schema.parameter.id(), stamp.id, part.index);
        if stamp.step == self.step && self.staged_keys.insert(key) {
            let Place { first_key, first_value, values, .. } = *place;
            let staged = Staged {
                key,
                held: push.held().clone(),
                keys: first_key..first_key + part.keys.len() as u32,
                values: first_value..first_value.saturating_add(values),
            };
            self.changes_out.add(|| Change::staged(&staged));
            self.staged.push(staged);
        }
        Ok(())
    }

    /// Puts the staged parts in order.
    pub(super) fn sort_staged(&mut self) {
        self.staged.sort_unstable_by_key(|staged| staged.key);
    }

    /// The number of values that are staged.
    pub(crate) fn staged_values(&self) -> usize {
        self.staged.iter().map(|staged| staged.values.len()).sum()
    }
}
