//! A pull in flight, and how its answers are put back into the caller's order.

use std::sync::Arc;

use sateen_model::{Parameter, Precision};
use sateen_protocol::{Keys, Pull};

use crate::handle::Handle;
use crate::route::Route;
use crate::timesheet::Task;
use crate::{Error, Result};

/// Values that are being fetched, from [`Table::prefetch`](crate::Table::prefetch) or
/// [`Dense::prefetch`](crate::Dense::prefetch). Dropping it cancels the pull.
///
/// In a sync trainer, the values are those of the step in which the pull began, whenever they are
/// read. Otherwise they reflect at least the pushes that this connection had made by then.
#[must_use = "dropping a prefetch cancels it"]
pub struct Prefetch {
    pull: Pull,
    handle: Arc<Handle>,
    parameter: Arc<Parameter>,
    /// Where each id's row is among the keys. `None` for a dense tensor.
    route: Option<Arc<Route>>,
}

impl Prefetch {
    pub(crate) fn start(
        handle: &Arc<Handle>,
        parameter: &Arc<Parameter>,
        keys: &Arc<Keys>,
        transfer: Precision,
        route: Option<Arc<Route>>,
    ) -> Result<Self> {
        handle.check_kept(parameter)?;
        let pull = handle.engine.wait(handle.client.pull(parameter, keys, transfer))?;
        handle.engine.send_full_frames();
        Ok(Self { pull, handle: handle.clone(), parameter: parameter.clone(), route })
    }

    fn len(&self) -> usize {
        let of_rows = |route: &Arc<Route>| route.ids.len() * self.parameter.width();
        self.route.as_ref().map_or(self.parameter.dense_len(), of_rows)
    }

    /// Waits for the values, and returns them as `pull` would.
    pub fn wait(&mut self) -> Result<Vec<f32>> {
        let mut values = vec![0.0; self.len()];
        self.wait_into(&mut values).map(|()| values)
    }

    /// As [`Self::wait`], into a buffer of the values' size.
    pub fn wait_into(&mut self, to: &mut [f32]) -> Result<()> {
        let _timed = self.handle.timesheet.time(Task::Pull);
        let (expected, given) = (self.len(), to.len());
        if given != expected {
            let wrong = format!("expected {expected} values, got {given}");
            return Err(Error::refused(self.parameter.invalid(wrong)));
        }
        self.handle.wait(self.pull.arrived())?;
        match &self.route {
            Some(route) => self.pull.with_rows(|rows| route.spread(rows, to)),
            None => self.pull.copy_slices(to),
        }
        Ok(())
    }

    /// Copies a dense tensor's parts as they arrive, and keeps none.
    pub(crate) fn stream_slices(self, to: &mut [f32]) -> Result<()> {
        let _timed = self.handle.timesheet.time(Task::Pull);
        self.handle.wait(self.pull.stream_slices(to))
    }
}
