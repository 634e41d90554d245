//! One thread's optimizer instances, and the buffers that it reuses for updates.

use std::collections::BTreeMap;

use sateen_model::{ActivePlugin, Distinct, Optimizer, Refusal, Tuning, VersionId};
use sateen_rows::Row;

use crate::merge::Means;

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
    pub(crate) means: Means,
}

/// The part of a worker that applies gradients.
#[derive(Default)]
pub(crate) struct Kernel {
    pub(crate) optimizers: Optimizers,
    pub(crate) has_fallen_back: bool,
    /// The columns, the gradients and the tables' rows of one batch.
    pub(crate) columns: Vec<Vec<f32>>,
    pub(crate) gradients: Vec<f32>,
    pub(crate) rows: Vec<Row>,
}

#[derive(Default)]
pub(crate) struct Optimizers {
    pub(crate) by_version: BTreeMap<VersionId, Box<dyn Optimizer>>,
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

    /// As [`Optimizer::plugin`]. `None` if the version has just gone.
    pub(crate) fn plugin(
        &mut self,
        version: VersionId,
        tuning: &Tuning,
    ) -> Option<Result<ActivePlugin, String>> {
        Some(self.kernel.optimizers.by_version.get_mut(&version)?.plugin(tuning))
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
