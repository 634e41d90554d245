//! A dense tensor, sliced over the servers.

use std::sync::Arc;

use sateen_model::{Parameter, Precision, Purpose, Reply, Request};
use sateen_protocol::{Keys, Parts, Push};

use crate::handle::{Access, Handle};
use crate::route::{cut_slices, slices};
use crate::timesheet::Task;
use crate::{Error, Gradient, Prefetch, Result};

/// A dense tensor on the servers. Its values travel flattened, in row-major order.
pub struct Dense {
    pub(crate) handle: Arc<Handle>,
    pub(crate) parameter: Arc<Parameter>,
    /// The tensor's slices, grouped by shard.
    keys: Arc<Keys>,
}

impl Dense {
    pub(crate) fn declare(
        handle: &Arc<Handle>,
        parameter: Parameter,
        initial: &[f32],
    ) -> Result<Self> {
        let keys = slices(&parameter, handle.sharding()?);
        let mut dense =
            Self { handle: handle.clone(), parameter: handle.current(parameter)?, keys };
        let initial = dense.cut(initial, "initial values")?;
        let stored = if handle.access == Access::Trainer {
            handle.create(&dense.parameter)?
        } else {
            dense.parameter = handle.find(&dense.parameter)??;
            handle.declare(&dense.parameter)?
        };
        let (parameter, by) = (&dense.parameter, handle.welcome.trainer.map(|trainer| trainer.id));
        let awaited = format!("{parameter} to get its initial values from the first trainer");
        if stored < parameter.slices()
            && handle.ask(awaited, Request::AwaitTurn(parameter.id(), by))? == Reply::Turn(true)
        {
            handle.initialize(parameter, initial)?;
        }
        // The trainer that sent the values may have died before it told the roster.
        handle.ask("the servers".into(), Request::Initialized(parameter.id()))?;
        Ok(dense)
    }

    /// The current values.
    pub fn pull(&self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.parameter.dense_len()];
        self.pull_into(&mut values).map(|()| values)
    }

    /// As [`Self::pull`], into a buffer of the tensor's size.
    pub fn pull_into(&self, values: &mut [f32]) -> Result<()> {
        self.check_len(values)?;
        self.prefetch()?.stream_slices(values)
    }

    /// Starts a pull, and returns without waiting for it.
    pub fn prefetch(&self) -> Result<Prefetch> {
        let _timed = self.handle.timesheet.time(Task::Pull);
        Prefetch::start(&self.handle, &self.parameter, &self.keys, Precision::Float32, None)
    }

    /// Sends a gradient, in the same way as [`Table::push`](crate::Table::push).
    pub fn push(&self, gradient: &[f32]) -> Result<()> {
        self.handle.push(&mut self.gradient(gradient)?.0)
    }

    /// Validates a gradient for [`Job::push_all`](crate::Job::push_all), without sending it.
    pub fn gradient(&self, gradient: &[f32]) -> Result<Gradient> {
        let _timed = self.handle.timesheet.time(Task::Push);
        let (parameter, parts) = (self.parameter.clone(), self.cut(gradient, "gradient")?);
        let (transfer, purpose) = (Precision::Float32, Purpose::default());
        Ok(Gradient(Push { parameter, transfer, purpose, parts }))
    }

    fn check_len(&self, values: &[f32]) -> Result<()> {
        let (tensor, expected, given) = (&self.parameter, self.parameter.dense_len(), values.len());
        if given == expected {
            return Ok(());
        }
        Err(Error::Invalid(format!("{tensor}: expected {expected} values, got {given}")))
    }

    pub(crate) fn cut(&self, values: &[f32], what: &str) -> Result<Parts> {
        self.check_len(values)?;
        cut_slices(&self.parameter, &self.keys, values, what)
    }
}
