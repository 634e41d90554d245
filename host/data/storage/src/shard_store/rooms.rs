//! Reserves the memory for a push before any of it is applied, so that a push that does not fit
//! changes nothing.

use std::collections::BTreeMap;

use sateen_model::{Mode, Parameter, Part, Purpose, PushId, Refusal, ShardId};

use super::ShardStore;
use crate::block::Block;
use crate::shard::staged_bytes;
use crate::{Room, Schema};

/// A push smaller than one part in this many of the spare memory needs no reservation. The margin
/// is wide because its rows take several times its size, and many trainers push at once.
const UNASKED_SHARE: u64 = 256;

/// The memory reserved for sections that are yet to come, by each section's first part.
pub(super) type Rooms = BTreeMap<(PushId, ShardId, u32), Room>;

impl ShardStore {
    /// Reserves memory for a whole section, or nothing. Call [`Schema::check_keys`] first.
    pub fn make_room(
        &self,
        schema: &Schema,
        (id, purpose): (PushId, &Purpose),
        parts: &[Part<'_>],
    ) -> Result<Room, Refusal> {
        let reserved =
            parts.first().and_then(|it| self.rooms.lock().remove(&(id, it.shard, it.index)));
        if let Some(room) = reserved {
            return Ok(room);
        }
        let (parameter, parts) = (&schema.parameter, parts.iter().filter(|it| !it.keys.is_empty()));
        // A deletion adds no row, and must work on a full server.
        if !purpose.has_values() {
            let staged = parts.map(|part| staged_bytes(part.keys, 0) * self.replicas());
            return self.budget.lend(staged.sum(), parameter).map(Room::from);
        }
        let rows = parts.clone().map(|part| part.keys.len() as u64).sum::<u64>();
        let mut growth = if parameter.is_table() { rows * schema.row_bytes() } else { 0 };
        // The other servers take about as much of the push, and this one has backups of theirs.
        let (replicas, mut claims) = (self.replicas(), Vec::new());
        // Counting the new rows costs a lookup each, so do it only when memory is short.
        if growth * replicas > self.budget.spare() {
            let exactly = |it: &Part<'_>| {
                Ok(self.shard(it.shard)?.state.lock().growth(schema, it.keys, purpose, &mut claims))
            };
            growth = parts.clone().map(exactly).sum::<Result<_, Refusal>>()?;
        }
        let mut lent = 0;
        for part in parts.filter(|_| self.mode == Mode::Sync) {
            lent += staged_bytes(part.keys, parameter.values_of(part.keys)) * replicas;
            if replicas > 1 {
                let shard = &mut self.shard(part.shard)?.state.lock();
                let claim = shard.claim_log(schema, part.keys);
                lent += claim.iter().map(|it| it.amount as u64).sum::<u64>();
                claims.extend(claim);
            }
        }
        let held =
            [self.budget.grant(growth * replicas, parameter)?, self.budget.lend(lent, parameter)?];
        Ok(Room { _held: held.into(), _claims: claims.into() })
    }

    /// Room for the bookkeeping of a parameter, in those of `shards` that do not have it yet.
    pub fn room_to_declare(
        &self,
        parameter: &Parameter,
        shards: &[ShardId],
    ) -> Result<Room, Refusal> {
        let lacks = |id: &&ShardId| {
            self.shard(**id).is_ok_and(|it| it.state.lock().blocks.get(&parameter.id()).is_none())
        };
        let schema = self.schemas.make(parameter)?;
        let candidates = schema.candidates().map_or(0, |it| Block::bytes_when_empty(&it));
        let each = (Block::bytes_when_empty(&schema) + candidates) * self.replicas();
        self.budget
            .grant(each * shards.iter().filter(lacks).count() as u64, parameter)
            .map(Room::from)
    }

    /// Reserves memory until these parts come, or their push is [given up](Self::give_up).
    pub fn reserve(
        &self,
        schema: &Schema,
        (id, purpose): (PushId, &Purpose),
        parts: &[Part<'_>],
    ) -> Result<(), Refusal> {
        let room = self.make_room(schema, (id, purpose), parts)?;
        self.rooms.lock().extend(parts.first().map(|it| ((id, it.shard, it.index), room)));
        Ok(())
    }

    pub fn give_up(&self, id: PushId) {
        let all = (id, ShardId(0), 0)..=(id, ShardId(u32::MAX), u32::MAX);
        self.rooms.lock().extract_if(all, |_, _| true).for_each(drop);
    }

    /// The bytes of gradients up to which a push of several frames needs no reservation first.
    pub fn max_unreserved_bytes(&self) -> u64 {
        self.budget.spare() / UNASKED_SHARE
    }
}
