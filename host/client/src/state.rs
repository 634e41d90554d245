//! Bytes that a trainer keeps with its steps, such as the state of an optimizer of its own.
//!
//! The bytes are the rows of a hidden table, so they are replicated, moved and saved as any others.
//! Outside sync mode, a trainer's death or a checkpoint can fall between two parts of an
//! assignment. So a trainer writes two copies in turn, each with a checksum, and all on one shard,
//! which a checkpoint freezes at one moment.

use std::sync::Arc;

use sateen_model::{Content, Init, Kind, Mode, Parameter, Precision, TrainerId, mix};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::handle::Handle;
use crate::{Edit, Error, Job, Result, Table};

const NAME: &str = "__trainers__";
const ROW_VALUES: usize = 1024;
const ROW_BYTES: usize = ROW_VALUES * size_of::<f32>();
/// A copy begins with the step that it was written for, its length and its checksum.
type Head = [u64; 3];
/// The low bits of an id, which number the rows of one copy.
const ROW_BITS: u32 = 40;

/// The bytes that one trainer keeps with its steps, from [`Job::trainer_state`].
pub struct TrainerState {
    handle: Arc<Handle>,
    id: TrainerId,
    /// The hidden table, which is created only once there is something to keep.
    table: Option<Table>,
    /// The row ids of each of the two copies, computed as far as they were needed.
    ids: [Vec<u64>; 2],
}

impl Job {
    /// Opens the bytes that an instance of this trainer's group keeps with its steps. They come
    /// back after a restart, a rewind or a resume, and are in no export.
    pub fn trainer_state(&self, instance: u32) -> Result<TrainerState> {
        let id = TrainerId { instance, ..self.handle.trainer()?.trainer.id };
        let found = self.handle.look_up(NAME)?.ok().filter(|it| !it.is_of_model());
        let table = found.map(|it| Table::stored_as(&self.handle, Parameter::clone(&it)));
        Ok(TrainerState { handle: self.handle.clone(), id, table, ids: Default::default() })
    }
}

impl TrainerState {
    /// The bytes that were stored last, and the number of steps that their trainer had then ended.
    pub fn read(&mut self) -> Result<Option<(u64, Vec<u8>)>> {
        Ok(self.read_copy(0)?.max(self.read_copy(1)?))
    }

    /// The edit that keeps `bytes` as the state after `ended` steps.
    pub fn assignment(&mut self, ended: u64, bytes: &[u8]) -> Result<Edit> {
        let is_sync = self.handle.welcome.mode == Mode::Sync;
        let head: Head = [ended, bytes.len() as u64, xxh3_64_with_seed(bytes, ended)];
        let ids = self.ids(if is_sync { 0 } else { ended as usize % 2 }, bytes.len())?;
        let mut rows = vec![0f32; ids.len() * ROW_VALUES];
        let (start, rest) =
            bytemuck::cast_slice_mut::<_, u8>(&mut rows).split_at_mut(size_of::<Head>());
        start.copy_from_slice(bytemuck::bytes_of(&head));
        rest[..bytes.len()].copy_from_slice(bytes);
        let table = match &mut self.table {
            Some(table) => table,
            none => {
                let kind = Kind::Table { dim: ROW_VALUES as u32, init: Init::Zeros };
                let table = Parameter::new(NAME, "", kind)
                    .and_then(|it| it.holding(Content::TrainerStates));
                none.insert(Table::declare(
                    &self.handle,
                    table.map_err(Error::refused)?,
                    Precision::Float32,
                )?)
            }
        };
        table.assignment(&ids, &rows)
    }

    fn read_copy(&mut self, copy: usize) -> Result<Option<(u64, Vec<u8>)>> {
        let mut pull = |bytes| {
            let ids = self.ids(copy, bytes)?;
            self.table.as_ref().map_or(Ok(vec![0.0; ROW_VALUES]), |table| table.pull(&ids))
        };
        let head = |rows: &[f32]| -> Head {
            bytemuck::pod_read_unaligned(&bytemuck::cast_slice(rows)[..size_of::<Head>()])
        };
        let [ended, len, checksum] = head(&pull(0)?);
        let rows = pull(len as usize)?;
        let bytes = &bytemuck::cast_slice(&rows)[size_of::<Head>()..][..len as usize];
        Ok((checksum == xxh3_64_with_seed(bytes, ended)).then(|| (ended, bytes.to_vec())))
    }

    /// The row ids of a copy that holds `bytes` bytes.
    fn ids(&mut self, copy: usize, bytes: usize) -> Result<Vec<u64>> {
        let (sharding, ids) = (self.handle.sharding()?, &mut self.ids[copy]);
        let trainer = u64::from(self.id.group) << 14 | u64::from(self.id.instance);
        let (shard, rows) =
            (sharding.of_row(mix(trainer)), (size_of::<Head>() + bytes).div_ceil(ROW_BYTES));
        let from = ids.last().map_or((trainer << 1 | copy as u64) << ROW_BITS, |last| last + 1);
        let more = (from..).filter(|&id| sharding.of_row(id) == shard);
        ids.extend(more.take(rows.saturating_sub(ids.len())));
        Ok(ids[..rows].to_vec())
    }
}
