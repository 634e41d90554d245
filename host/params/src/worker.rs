//! What a thread brings to a shard: optimizers, and buffers that it reuses.

use sateen_model::{Batch, Distinct, Parameter, Refusal};

use crate::Schema;
use crate::index::Row;

/// The job's optimizers, as one thread runs them.
pub trait Optimizers {
    /// Runs `parameter`'s optimizer. The result is finite, has the lengths of the batch's columns,
    /// and its buffers may be swapped for others. The error tells what the optimizer did wrong.
    fn update(
        &mut self,
        parameter: &Parameter,
        batch: &Batch<'_>,
    ) -> Result<&mut [Vec<f32>], String>;
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ApplyError {
    /// Nothing was changed.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// The optimizer failed on one batch. Earlier batches are stored; that one and later are not.
    #[error("{0}")]
    Fault(String),
}

pub struct Worker {
    pub(crate) kernel: Kernel,
    pub(crate) distinct: Distinct,
    /// Gradients summed over pushes.
    pub(crate) sums: Vec<f32>,
}

/// The share of a worker that applies gradients.
pub(crate) struct Kernel {
    pub(crate) optimizers: Box<dyn Optimizers + Send>,
    /// Rows gathered for one batch.
    pub(crate) columns: Vec<Vec<f32>>,
    pub(crate) rows: Vec<Option<Row>>,
}

impl Worker {
    pub fn new(optimizers: impl Optimizers + Send + 'static) -> Self {
        let kernel = Kernel { optimizers: Box::new(optimizers), columns: vec![], rows: vec![] };
        Self { kernel, distinct: Distinct::default(), sums: Vec::new() }
    }
}

/// One update of one parameter on one shard.
#[derive(Clone, Copy)]
pub(crate) struct Update<'a> {
    pub(crate) schema: &'a Schema,
    /// Distinct.
    pub(crate) keys: &'a [u64],
    pub(crate) gradients: &'a [f32],
    pub(crate) step: u64,
    pub(crate) updates: u64,
}

impl Update<'_> {
    pub(crate) fn run<'o>(
        &self,
        optimizers: &'o mut dyn Optimizers,
        columns: &[Vec<f32>],
        gradients: &[f32],
    ) -> Result<&'o mut [Vec<f32>], ApplyError> {
        let parameter = &self.schema.parameter;
        let (width, sparse) = (parameter.width(), parameter.is_table());
        let batch =
            Batch { columns, gradients, width, sparse, step: self.step, updates: self.updates };
        optimizers.update(parameter, &batch).map_err(|fault| {
            let (optimizer, step) = (parameter.optimizer(), self.step);
            let largest = gradients.iter().fold(0f32, |largest, value| largest.max(value.abs()));
            let hint = match (largest * largest).is_infinite() {
                true => format!(" (with a gradient of {largest:e}, whose square overflows)"),
                false => String::new(),
            };
            ApplyError::Fault(format!(
                "optimizer `{optimizer}`, on {parameter} in step {step}{hint}: {fault}"
            ))
        })
    }
}
