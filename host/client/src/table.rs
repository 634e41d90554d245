//! A table of rows, found by id.

use std::sync::Arc;

use parking_lot::Mutex;
use sateen_model::{Distinct, Parameter};
use sateen_wire::ServerStub;

use crate::handle::{ALL_SERVERS, Handle};
use crate::route::{Route, check_finite};
use crate::{Error, Result};

/// In one pull or push.
const MAX_IDS: usize = 1 << 28;

/// A table on the servers. Any `u64` is an id, and a row is stored from its first push on.
pub struct Table {
    handle: Arc<Handle>,
    parameter: Arc<Parameter>,
    /// A push usually has the ids of the pull before it, so the last route is kept.
    routing: Mutex<(Distinct, Option<Arc<Route>>)>,
}

impl Table {
    pub(crate) fn declare(handle: &Arc<Handle>, parameter: Parameter) -> Result<Self> {
        let parameter = Arc::new(parameter);
        handle.declare(&parameter)?;
        Ok(Self { handle: handle.clone(), parameter, routing: Mutex::default() })
    }

    /// The values in a row.
    pub fn dim(&self) -> usize {
        self.parameter.width()
    }

    /// The number of rows that are stored.
    pub fn rows(&self) -> Result<u64> {
        self.handle.before_read(&self.parameter);
        let id = self.parameter.id();
        self.handle.call(async move |session| {
            let call = async |server: &ServerStub, epoch| server.rows(epoch, id).await;
            Ok(session.broadcast("the servers", ALL_SERVERS, call).await?.into_iter().sum())
        })
    }

    /// The rows of `ids`, one after another. An id that was never pushed to gets initial values.
    pub fn pull(&self, ids: &[u64]) -> Result<Vec<f32>> {
        let mut rows = vec![0.0; ids.len() * self.dim()];
        self.pull_into(ids, &mut rows).map(|()| rows)
    }

    /// As [`Self::pull`], into a buffer of `ids.len() * dim` values.
    pub fn pull_into(&self, ids: &[u64], rows: &mut [f32]) -> Result<()> {
        let route = self.route(ids, rows.len())?;
        let mut values = vec![Vec::new(); route.parts.len()];
        self.handle.pull(&self.parameter, &route.parts, |place, pulled| values[place] = pulled)?;
        route.spread(&values, self.dim(), rows);
        Ok(())
    }

    /// Sends a row of gradients for each id. Those of equal ids are summed.
    ///
    /// A wrong length, NaN or infinity is refused here, and nothing is sent. Otherwise this returns
    /// without waiting for the servers, and [`Job::step`](crate::Job::step) reports any failure.
    pub fn push(&self, ids: &[u64], gradients: &[f32]) -> Result<()> {
        let parts = self.route(ids, gradients.len())?.sum(gradients, self.dim());
        parts.iter().try_for_each(|part| check_finite(&self.parameter, part, "gradient"))?;
        self.handle.push(&self.parameter, parts)
    }

    fn route(&self, ids: &[u64], values: usize) -> Result<Arc<Route>> {
        let (table, count, dim) = (&self.parameter, ids.len(), self.dim());
        if count > MAX_IDS {
            return Err(Error::Invalid(format!(
                "{table}: one call can take at most {MAX_IDS} ids"
            )));
        }
        if values != count * dim {
            let expected = count * dim;
            return Err(Error::Invalid(format!(
                "{table}: expected {expected} values ({count} ids of dim {dim}), got {values}"
            )));
        }
        let (distinct, last) = &mut *self.routing.lock();
        let route = match last.take().filter(|route| route.ids == ids) {
            Some(route) => route,
            None => Arc::new(Route::new(table, self.handle.sharding()?, ids, distinct)),
        };
        Ok(last.insert(route).clone())
    }
}
