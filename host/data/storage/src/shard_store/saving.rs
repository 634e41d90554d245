//! Filling shards as a job begins, and saving them while it runs.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use sateen_checkpoint::{Checkpoint, Contents};
use sateen_model::{Closing, Epoch, Mode, Part, Position, Refusal, ShardId, TrainerId};

use super::ShardStore;
use crate::replica::State;
use crate::roster::Roster;
use crate::saving::series::Series;
use crate::saving::write::write_shards;
use crate::{HoldId, Receipt, Room, Schema, Shard};

/// The checkpoint that a job's shards are filled from.
#[derive(Clone, Copy)]
pub struct Origin<'a> {
    pub checkpoint: &'a Checkpoint,
    /// Whether an earlier run saved the checkpoint, so that the trainers' model may differ.
    pub is_resumed: bool,
}

impl ShardStore {
    /// Gives a shard, or the roster, its first contents, before any map is installed.
    pub fn fill(
        &self,
        id: ShardId,
        trainers: &[TrainerId],
        start: &Position,
        from: Option<Origin<'_>>,
    ) -> Result<(), Refusal> {
        if self.epoch() != Epoch::default() {
            return Err(Refusal::Invalid("this server has a shard map already".into()));
        }
        if id == self.sharding.roster() {
            let stored = from.iter().flat_map(|it| it.checkpoint.manifest().parameters());
            let stored = stored.map(|saved| saved.parameter.clone()).collect();
            *self.roster.state.lock() = Roster::new(self.mode, trainers, start)
                .with_stored(stored, from.is_some_and(|it| it.is_resumed));
            return Ok(());
        }
        let filled = self.shard(id)?.replace(|shard| {
            drop(shard.clear());
            (shard.step, shard.amendments) = (start.step, start.amendments);
            from.map_or(Ok(()), |it| shard.restore(it.checkpoint, &self.schemas, self.mode))
        });
        filled.map_err(|error| Refusal::Failed(error.to_string()))
    }

    /// In sync mode, holds the job at the returned step until the hold is released or the roster
    /// moves to another server. The returned step is `step`, unless the job has passed it.
    pub fn hold(&self, hold: HoldId, step: u64) -> Result<u64, Refusal> {
        self.roster.write(|roster| Ok(roster.hold(hold, step))).map(|it| it.0)
    }

    /// The job's position, once it has reached `hold`.
    pub fn reached(&self, hold: HoldId) -> Result<(Option<Position>, Receipt), Refusal> {
        self.roster.write(|roster| roster.reached(hold))
    }

    /// Releases `hold`, or all holds if it is `None`.
    pub fn release(&self, hold: Option<HoldId>) {
        self.roster.state.lock().release(hold);
    }

    /// Takes a snapshot of a shard for save number `save`. In sync mode it must be at `step`.
    pub fn freeze(
        &self,
        id: ShardId,
        save: u64,
        step: u64,
        series: Option<&Series>,
    ) -> Result<Receipt, Refusal> {
        let freeze = |shard: &mut Shard| match self.mode == Mode::Sync && shard.step != step {
            true => Err(Refusal::StaleMap),
            false => {
                shard.freeze(save, series);
                Ok(())
            }
        };
        self.shard(id)?.write(freeze).map(|it| it.1)
    }

    /// Writes the files of frozen shards to `folder`, all side by side.
    pub fn save(&self, ids: &[ShardId], save: u64, folder: &Path) -> Result<Contents, Refusal> {
        let shards = ids.iter().map(|&id| Ok(&self.shard(id)?.state));
        let shards = shards.collect::<Result<Vec<_>, Refusal>>()?;
        let saved = write_shards(&shards, save, folder, &self.save_turns);
        saved.map_err(|error| Refusal::Failed(error.to_string()))
    }

    /// Room for the old values that closing a shard's step sets aside for a save. `None` means to
    /// ask again once the save has written more.
    pub fn room_to_close(&self, id: ShardId, closing: &Closing) -> Option<Room> {
        let Ok(shard) = self.shard(id).map(|it| it.state.lock()) else {
            return Some(Room::default());
        };
        // A parameter cannot be dropped while a save still needs it.
        let drops = closing.amendment.as_ref().is_some_and(|it| it.dropped().next().is_some());
        if drops && shard.saving.is_under_way() {
            return None;
        }
        let bytes = shard.bytes_to_close();
        self.budget.try_set_aside(bytes).map(Room::from)
    }

    /// As [`Self::room_to_close`], for parts that are applied on arrival, each with their step.
    pub fn room_to_apply<'a>(
        &self,
        sections: impl Iterator<Item = (Arc<Schema>, &'a [Part<'a>], u64)>,
    ) -> Option<Room> {
        let of_section = |(schema, parts, step): (Arc<Schema>, &[Part<'_>], u64)| {
            let bytes = |part: &Part<'_>| {
                let shard = self.shard(part.shard).ok()?.state.lock();
                Some(shard.bytes_to_apply(&schema.parameter, part, step))
            };
            parts.iter().filter_map(bytes).sum::<u64>()
        };
        match sections.map(of_section).sum() {
            0 => Some(Room::default()),
            bytes => self.budget.try_set_aside(bytes).map(Room::from),
        }
    }

    /// A counter that grows for as long as a save makes progress.
    pub fn save_progress(&self) -> u64 {
        self.save_turns.load(Relaxed)
    }

    /// Makes any save that is under way fail, so that no update has to wait for it.
    pub fn abandon_saves(&self) {
        self.shards.iter().for_each(|shard| shard.state.lock().abandon_save());
    }

    pub fn thaw(&self, id: ShardId, save: u64) {
        self.shard(id).into_iter().for_each(|shard| shard.state.lock().thaw(save));
    }
}
