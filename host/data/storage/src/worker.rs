//! One thread's optimizer instances, and the buffers that it reuses for updates.

use std::collections::BTreeMap;
use std::sync::Arc;

use sateen_model::{
    Batch, Distinct, Layout, Optimizer, Refusal, Settings, ShardId, Tuning, Updated, VersionId,
};

use crate::index::Row;
use crate::{Sampler, Schema};

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ApplyError {
    /// Nothing was changed.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The optimizer failed on one batch, and no other could take over. Earlier batches are stored;
    /// that one and later are not.
    #[error("{0}")]
    Fault(String),
}

#[derive(Default)]
pub struct Worker {
    pub(crate) kernel: Kernel,
    pub(crate) distinct: Distinct,
    /// Gradients summed over pushes.
    pub(crate) sums: Vec<f32>,
}

/// The part of a worker that applies gradients.
#[derive(Default)]
pub(crate) struct Kernel {
    pub(crate) optimizers: Optimizers,
    pub(crate) has_fallen_back: bool,
    /// Rows gathered for one batch.
    pub(crate) columns: Vec<Vec<f32>>,
    pub(crate) rows: Vec<Row>,
}

#[derive(Default)]
pub(crate) struct Optimizers {
    by_version: BTreeMap<VersionId, Box<dyn Optimizer>>,
    /// A message about the first update that overflowed since [`Worker::take_overflow`].
    pub(crate) overflow: Option<String>,
}

impl Worker {
    /// Takes the message about an update that overflowed and was left out since the last call.
    pub fn take_overflow(&mut self) -> Option<String> {
        self.kernel.optimizers.overflow.take()
    }

    pub fn add(&mut self, version: VersionId, optimizer: Box<dyn Optimizer>) {
        self.kernel.optimizers.by_version.insert(version, optimizer);
    }

    /// As [`Optimizer::settings`]. `None` if the version has just gone.
    pub(crate) fn settings(
        &mut self,
        version: VersionId,
        tuning: &Tuning,
    ) -> Option<Result<Settings, String>> {
        Some(self.kernel.optimizers.by_version.get_mut(&version)?.settings(tuning))
    }

    /// Removes and returns unwanted versions' instances. Drop them after unlocking this worker.
    pub(crate) fn retain(&mut self, wanted: impl Fn(VersionId) -> bool) -> Vec<Box<dyn Optimizer>> {
        let others =
            self.kernel.optimizers.by_version.extract_if(.., |&version, _| !wanted(version));
        others.map(|(_, optimizer)| optimizer).collect()
    }

    /// Whether a version has faulted, and an earlier one taken over, since the last call.
    pub fn has_fallen_back(&mut self) -> bool {
        std::mem::take(&mut self.kernel.has_fallen_back)
    }
}

/// One update of one parameter on one shard.
#[derive(Clone, Copy)]
pub(crate) struct Update<'a> {
    pub(crate) schema: &'a Schema,
    pub(crate) shard: ShardId,
    /// The keys, without duplicates.
    pub(crate) keys: &'a [u64],
    pub(crate) gradients: &'a [f32],
    pub(crate) step: u64,
    /// The step to note as the rows' last use.
    pub(crate) used: u64,
    /// A number that tells this update from the row's others, and seeds stochastic rounding.
    pub(crate) moment: u64,
    /// The parameter's number of updates under all versions, including this update.
    pub(crate) updates: u64,
    pub(crate) tuning: Option<&'a Tuning>,
}

/// An update, or what is left of it, as one version of the optimizer applies it.
pub(crate) struct Attempt<'a> {
    pub(crate) update: Update<'a>,
    pub(crate) layout: &'a Arc<Layout>,
    pub(crate) sampler: Option<&'a Sampler>,
    /// The update count, as this version knows it.
    pub(crate) count: u64,
}

/// A callback that gets each stored batch: its keys, its new columns and any steps of last use.
pub(crate) type Stored<'a> = dyn FnMut(&[u64], &[Vec<f32>], &[u64]) + 'a;

/// An attempt that has faulted.
pub(crate) struct Halt {
    /// The number of keys before the faulty batch. Their results are stored.
    pub(crate) stored: usize,
    pub(crate) fault: String,
}

impl Attempt<'_> {
    /// Runs the batch of `keys`, which begin at `start` among the update's.
    pub(crate) fn run<'o>(
        &self,
        Optimizers { by_version, overflow }: &'o mut Optimizers,
        (start, keys): (usize, &[u64]),
        columns: &[Vec<f32>],
        gradients: &[f32],
    ) -> Result<&'o mut [Vec<f32>], Halt> {
        let Update { schema: Schema { parameter, .. }, shard, step, tuning, .. } = self.update;
        let (width, sparse) = (parameter.width(), parameter.is_table());
        let batch = Batch { columns, gradients, width, sparse, step, updates: self.count, tuning };
        if let Some(sampler) = self.sampler.filter(|_| start == 0) {
            sampler.offer(shard, parameter, self.layout, keys, &batch);
        }
        let optimizer = by_version.get_mut(&self.layout.version);
        let place =
            || format!("optimizer `{}`, on {parameter} in step {step}", parameter.optimizer());
        let updated = optimizer.expect("each worker has each known version").update(&batch);
        let Updated { columns, left_out } = updated
            .map_err(|fault| Halt { stored: start, fault: format!("{}: {fault}", place()) })?;
        if left_out > 0 && overflow.is_none() {
            let largest = gradients.iter().fold(0f32, |largest, value| largest.max(value.abs()));
            let what = if sparse { "rows" } else { "values" };
            *overflow = Some(format!(
                "{}: the update of {left_out} of its {what} overflows, with gradients of up to {largest:e}",
                place()
            ));
        }
        Ok(columns)
    }
}
