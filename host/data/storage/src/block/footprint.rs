//! The memory that a block takes, with its bookkeeping.
//!
//! Each shard has a block for each parameter, so in a model of many small parameters the
//! bookkeeping outweighs the values.

use sateen_model::{Slot, SlotId};

use super::frozen::Frozen;
use super::increment::Increment;
use super::{Block, Values};
use crate::Schema;
use crate::budget::Reservation;
use crate::table::Table;

/// The approximate overhead of a small allocation, and also its minimum size.
pub(crate) const ALLOCATION_BYTES: usize = 32;
/// A block's entry in its shard's B-tree, whose nodes are two thirds full, and its update counts. A
/// save's snapshot is counted from the start, so that a full server can begin a save.
const BLOCK_BYTES: usize = size_of::<Block>() * 3 / 2 + size_of::<Frozen>() + 3 * ALLOCATION_BYTES;
/// The size of a slot's description, including its name.
const SLOT_BYTES: usize = size_of::<Slot>() + size_of::<SlotId>() + 2 * ALLOCATION_BYTES;

impl Block {
    /// The bytes that a new block of `schema` takes.
    pub(crate) fn bytes_when_empty(schema: &Schema) -> u64 {
        let slots = schema.versions_of.top().slots.len();
        let table = if schema.parameter.is_table() { Table::bookkeeping(1 + slots) } else { 0 };
        (BLOCK_BYTES + slots * SLOT_BYTES + table) as u64
    }

    /// Drops the block, and returns all its bytes to `memory`.
    pub(crate) fn discard(self, memory: &mut Reservation) {
        memory.resize(self.bytes, 0);
        memory.resize_leap(self.next_growth, 0);
    }

    /// Tells `memory` what this block has gained or lost.
    pub(crate) fn recount(&mut self, memory: &mut Reservation) {
        let values = match &self.values {
            Values::Table(table) => table.bytes(),
            Values::Dense(dense) => dense.bytes(1 + self.slots.len()),
        };
        let increment = self.increment.as_deref().map_or(0, Increment::bytes);
        let bytes = (BLOCK_BYTES + self.slots.len() * SLOT_BYTES + values + increment) as u64;
        if bytes != self.bytes {
            let next_growth = self.table().map_or(0, Table::next_growth) as u64;
            memory.resize(std::mem::replace(&mut self.bytes, bytes), bytes);
            memory.resize_leap(std::mem::replace(&mut self.next_growth, next_growth), next_growth);
        }
    }
}
