//! Gradients that leave before their step ends, and count only if they have not changed by then.

use sateen_model::Parameter;
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::handle::Handle;
use crate::{Dense, Gradient, Result, Table};

fn mark(ids: &[u64], values: &[f32]) -> u64 {
    xxh3_64_with_seed(bytemuck::cast_slice(values), xxh3_64(bytemuck::cast_slice(ids)))
}

/// A gradient that was offered, and has not changed since.
#[must_use = "it does not count until it is confirmed"]
pub struct Offered<'a> {
    handle: &'a Handle,
    parameter: &'a Parameter,
    mark: u64,
}

impl Offered<'_> {
    /// Has it count as a push in this step. If this returns false, push the gradient instead.
    pub fn confirm(self) -> bool {
        let Self { handle, parameter, mark } = self;
        let pushes = handle.client.pushes().filter(|_| handle.check_kept(parameter).is_ok());
        pushes.is_some_and(|pushes| pushes.confirm(parameter.id(), mark))
    }
}

impl Handle {
    fn offer(
        &self,
        parameter: &Parameter,
        (ids, values): (&[u64], &[f32]),
        gradient: impl FnOnce() -> Result<Gradient>,
    ) {
        if self.client.pushes().is_some_and(|pushes| pushes.takes_offer(parameter.id()))
            && let Ok(Gradient(push)) = gradient()
        {
            self.client.offer(push, mark(ids, values));
            self.engine.hand_over();
        }
    }

    fn offered<'a>(
        &'a self,
        parameter: &'a Parameter,
        ids: &[u64],
        values: &[f32],
    ) -> Option<Offered<'a>> {
        let mark =
            self.client.pushes()?.offered(parameter.id()).filter(|&it| it == mark(ids, values))?;
        Some(Offered { handle: self, parameter, mark })
    }
}

impl Table {
    /// In sync mode, starts to send a gradient that this step will probably push. It never waits,
    /// and has no effect on the model unless the offer is [confirmed](Offered::confirm).
    pub fn offer(&self, ids: &[u64], gradients: &[f32]) {
        self.handle.offer(&self.parameter, (ids, gradients), || self.gradient(ids, gradients));
    }

    /// This step's offer, if it is of just this gradient.
    pub fn offered(&self, ids: &[u64], gradients: &[f32]) -> Option<Offered<'_>> {
        self.handle.offered(&self.parameter, ids, gradients)
    }
}

impl Dense {
    /// As [`Table::offer`].
    pub fn offer(&self, gradient: &[f32]) {
        self.handle.offer(&self.parameter, (&[], gradient), || self.gradient(gradient));
    }

    /// As [`Table::offered`].
    pub fn offered(&self, gradient: &[f32]) -> Option<Offered<'_>> {
        self.handle.offered(&self.parameter, &[], gradient)
    }
}
