//! Copies of real batches, on which another optimizer can be tried.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sateen_model::{Batch, Layout, Parameter, ParameterId, ShardId, Tuning};

const MAX_BYTES: usize = 32 << 20;
/// A cap for each parameter, so that a large one leaves room for the others.
const MAX_BYTES_OF_A_PARAMETER: usize = MAX_BYTES / 4;
/// A batch's cost beyond its keys and values.
const OVERHEAD_BYTES: usize = 512;

/// Collects batches from one shard for each parameter, so that the same rows recur.
#[derive(Debug, Default)]
pub struct Sampler(Mutex<(BTreeMap<ParameterId, Samples>, usize)>);

#[derive(Debug)]
pub struct Samples {
    pub parameter: Parameter,
    /// The batches, in the order in which they were applied.
    pub batches: Vec<Sample>,
    /// The layout of the optimizer version that ran.
    pub layout: Arc<Layout>,
    shard: ShardId,
    bytes: usize,
}

/// The input of one call of the optimizer.
#[derive(Debug)]
pub struct Sample {
    pub keys: Vec<u64>,
    pub columns: Vec<Vec<f32>>,
    pub gradients: Vec<f32>,
    pub step: u64,
    pub updates: u64,
    pub tuning: Option<Tuning>,
}

impl Sampler {
    pub(crate) fn offer(
        &self,
        shard: ShardId,
        parameter: &Parameter,
        layout: &Arc<Layout>,
        keys: &[u64],
        &Batch { columns, gradients, step, updates, tuning, .. }: &Batch<'_>,
    ) {
        let (all, used) = &mut *self.0.lock();
        let values = size_of_val(gradients) * (1 + columns.len());
        let bytes = size_of_val(keys) + values + tuning.map_or(0, Tuning::bytes) + OVERHEAD_BYTES;
        if *used + bytes > MAX_BYTES {
            return;
        }
        let samples = all.entry(parameter.id()).or_insert_with(|| {
            let (parameter, layout) = (parameter.clone(), layout.clone());
            Samples { parameter, batches: Vec::new(), layout, shard, bytes: 0 }
        });
        let is_followed = samples.shard == shard && samples.layout.version == layout.version;
        if is_followed && samples.bytes < MAX_BYTES_OF_A_PARAMETER {
            let (keys, columns, gradients) = (keys.to_vec(), columns.to_vec(), gradients.to_vec());
            let tuning = tuning.cloned();
            samples.batches.push(Sample { keys, columns, gradients, step, updates, tuning });
            (samples.bytes, *used) = (samples.bytes + bytes, *used + bytes);
        }
    }

    pub fn take(&self) -> Vec<Samples> {
        std::mem::take(&mut self.0.lock().0).into_values().collect()
    }
}
