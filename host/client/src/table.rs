//! A table of rows, found by id.

use std::collections::BTreeSet;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use sateen_model::{Distinct, Initial, Mode, Parameter, Precision, Purpose};
use sateen_protocol::{Parts, Push};

use crate::handle::{Access, Handle};
use crate::route::{Route, add_empty, check_finite};
use crate::timesheet::Task;
use crate::{Error, Gradient, Prefetch, Result};

/// A warm start copies only this many values (16 MiB) at a time.
const WARM_START_VALUES: usize = 4 << 20;

/// A table on the servers. Any `u64` is an id, and a row is stored from its first push on.
#[derive(Clone)]
pub struct Table {
    pub(crate) handle: Arc<Handle>,
    pub(crate) parameter: Arc<Parameter>,
    /// The table as its creator declared it. It is unset while a loader's table does not exist.
    stored: OnceLock<Arc<Parameter>>,
    pub(crate) transfer: Precision,
    /// The last two routes, newest first. A push usually has the ids of the last pull, or with a
    /// prefetch those of the pull before.
    routing: Arc<Mutex<[Option<Arc<Route>>; 2]>>,
}

impl Table {
    /// The most ids in one pull, push or warm start.
    pub const MAX_IDS: usize = 1 << 28;
    /// The most values in one pull or push (16 GiB), as in a dense tensor. Without a limit, a few
    /// ids of wide rows could ask for any amount of memory.
    pub const MAX_VALUES: u64 = 1 << 32;

    pub(crate) fn declare(
        handle: &Arc<Handle>,
        parameter: Parameter,
        transfer: Precision,
    ) -> Result<Self> {
        let parameter = handle.current(parameter)?;
        let stored = match handle.access {
            Access::Trainer => Some(handle.create(&parameter).map(|_| parameter.clone())?),
            Access::Loader => handle.find(&parameter)?.ok(),
            Access::Reader | Access::Outsider => Some(handle.find(&parameter)??),
        };
        Ok(Self {
            handle: handle.clone(),
            parameter: stored.clone().unwrap_or(parameter),
            stored: stored.map_or_else(OnceLock::new, OnceLock::from),
            transfer,
            routing: Arc::default(),
        })
    }

    /// A table that exists, as its creator described it.
    pub(crate) fn stored_as(handle: &Arc<Handle>, parameter: Parameter) -> Self {
        let (handle, parameter) = (handle.clone(), Arc::new(parameter));
        let (stored, transfer) = (parameter.clone().into(), Precision::Float32);
        Self { handle, parameter, stored, transfer, routing: Arc::default() }
    }

    /// The table as its creator declared it. The inner error says that it does not exist.
    pub(crate) fn stored(&self) -> Result<Result<&Arc<Parameter>>> {
        match self.stored.get() {
            Some(stored) => Ok(Ok(stored)),
            None => Ok(self.handle.find(&self.parameter)?.map(|it| self.stored.get_or_init(|| it))),
        }
    }

    /// The table's name.
    pub fn name(&self) -> &str {
        self.parameter.name()
    }

    /// The name of its optimizer in the job file.
    pub fn optimizer(&self) -> &str {
        self.parameter.optimizer()
    }

    /// The generator of initial values, which an id without a stored row reads as.
    pub fn initial(&self) -> Initial {
        Initial::of(&self.parameter, self.handle.seed)
    }

    /// The number of values in a row.
    pub fn dim(&self) -> usize {
        self.parameter.width()
    }

    /// The number of rows that are stored.
    pub fn rows(&self) -> Result<u64> {
        self.stored()?.map_or(Ok(0), |stored| self.handle.count(stored))
    }

    /// The rows of `ids`, one after another. An id that was never pushed to gets initial values.
    pub fn pull(&self, ids: &[u64]) -> Result<Vec<f32>> {
        self.check_call(ids, ids.len() * self.dim())?;
        let mut rows = vec![0.0; ids.len() * self.dim()];
        self.pull_into(ids, &mut rows).map(|()| rows)
    }

    /// As [`Self::pull`], into a buffer of `ids.len() * dim` values.
    pub fn pull_into(&self, ids: &[u64], rows: &mut [f32]) -> Result<()> {
        self.check_sizes(ids, rows.len())?;
        self.prefetch(ids)?.wait_into(rows)
    }

    /// Starts a pull, and returns without waiting for it. Pulls that are started together, of any
    /// tables and tensors, share a round trip to each server.
    pub fn prefetch(&self, ids: &[u64]) -> Result<Prefetch> {
        let _timed = self.handle.timesheet.time(Task::Pull);
        let route = self.route(ids, ids.len() * self.dim())?;
        self.stored()??;
        Prefetch::start(
            &self.handle,
            &self.parameter,
            &route.keys.clone(),
            self.transfer,
            Some(route),
        )
    }

    /// Stores a row for each id that has none, with fresh slots. Returns when all are stored.
    ///
    /// Stored rows are kept, so a trainer can repeat this after a restart or a resume. If the
    /// servers run out of memory, the rows stored until then stay.
    pub fn warm_start(&self, ids: &[u64], rows: &[f32]) -> Result<()> {
        self.check_sizes(ids, rows.len())?;
        let (table, dim) = (&self.parameter, self.dim());
        self.check_rows(ids, rows)?;
        if self.stored()?.is_err() {
            self.handle.create(table)?;
        }
        let run = WARM_START_VALUES / dim;
        for (ids, rows) in ids.chunks(run).zip(rows.chunks(run * dim)) {
            let route = Route::new(table, self.handle.sharding()?, ids);
            self.handle.initialize(table, route.place(rows))?;
        }
        Ok(())
    }

    /// Refuses rows that the table cannot store.
    pub(crate) fn check_rows(&self, ids: &[u64], rows: &[f32]) -> Result<()> {
        let (table, dim) = (&self.parameter, self.dim());
        let dtype = table.storage().dtype;
        let is_wrong = |value: &f32| value.is_nan() || value.abs() > dtype.largest();
        if let Some(place) = table.is_trained().then(|| rows.iter().position(is_wrong)).flatten() {
            let beyond = if rows[place].is_finite() {
                format!(" is too large for {dtype}")
            } else {
                String::new()
            };
            let wrong = format!("{} in the row for id {}{beyond}", rows[place], ids[place / dim]);
            return Err(Error::refused(table.invalid(wrong)));
        }
        if let Some(id) = Distinct::default().repeated(ids) {
            return Err(Error::refused(table.invalid(format!("id {id} has two rows"))));
        }
        Ok(())
    }

    /// Sends a row of gradients for each id. The gradients of duplicate ids are summed.
    ///
    /// A wrong length, NaN or infinity is refused here, and nothing is sent. Otherwise this returns
    /// without waiting for the servers, and [`Job::step`](crate::Job::step) reports any failure.
    pub fn push(&self, ids: &[u64], gradients: &[f32]) -> Result<()> {
        self.handle.push(&mut self.gradient(ids, gradients)?.0)
    }

    /// Sums and validates the gradient that [`Self::push`] would send, without sending it.
    pub fn gradient(&self, ids: &[u64], gradients: &[f32]) -> Result<Gradient> {
        let _timed = self.handle.timesheet.time(Task::Push);
        let mut parts = self.summed(ids, gradients)?;
        check_finite(&self.parameter, &parts.keys.all, &parts.values, "gradient")?;
        self.check_range(&parts)?;
        // Outside sync mode, a shard learns the step, which eviction needs, only from pushes.
        if self.handle.welcome.mode != Mode::Sync && self.parameter.storage().evict_after.is_some()
        {
            let mut idle = BTreeSet::from_iter(self.handle.sharding()?.shards());
            parts.keys.spans.iter().for_each(|span| _ = idle.remove(&span.shard));
            if !idle.is_empty() {
                add_empty(Arc::make_mut(&mut parts.keys), idle.into_iter());
            }
        }
        let (parameter, transfer) = (self.parameter.clone(), self.transfer);
        Ok(Gradient(Push { parameter, transfer, purpose: Purpose::default(), parts }))
    }

    fn check_range(&self, Parts { keys, values }: &Parts) -> Result<()> {
        let (transfer, largest) = (self.transfer, self.transfer.largest());
        let is_beyond = |value: &f32| value.abs() > largest;
        if transfer == Precision::Float32
            || !values.iter().fold(false, |any, it| any | is_beyond(it))
        {
            return Ok(());
        }
        let place = values.iter().position(is_beyond).unwrap_or(0);
        let (value, id) = (values[place], keys.all[place / self.dim()]);
        let wrong =
            format!("{value} in the gradient for id {id} is too large to send as {transfer}");
        Err(Error::refused(self.parameter.invalid(wrong)))
    }

    fn check_sizes(&self, ids: &[u64], values: usize) -> Result<()> {
        let (table, count, dim) = (&self.parameter, ids.len(), self.dim());
        self.check_ids(count)?;
        if values != count * dim {
            let expected = count * dim;
            return Err(Error::Invalid(format!(
                "{table}: expected {expected} values ({count} ids of dim {dim}), got {values}"
            )));
        }
        Ok(())
    }

    /// Checks the size of a pull or a push. A warm start is chunked, so it can have more values.
    pub(crate) fn check_call(&self, ids: &[u64], values: usize) -> Result<()> {
        self.check_count(ids.len())?;
        self.check_sizes(ids, values)
    }

    /// Refuses a pull or a push of so many ids if it would be past a limit, so that a caller need
    /// not gather them first.
    pub fn check_count(&self, ids: usize) -> Result<()> {
        self.check_ids(ids)?;
        let (table, values, most) =
            (&self.parameter, ids as u64 * self.dim() as u64, Self::MAX_VALUES);
        if values > most {
            return Err(Error::Invalid(format!(
                "{table}: one call can take at most {most} values, not {values}"
            )));
        }
        Ok(())
    }

    pub(crate) fn check_ids(&self, ids: usize) -> Result<()> {
        let (table, most) = (&self.parameter, Self::MAX_IDS);
        if ids > most {
            return Err(Error::Invalid(format!("{table}: one call can take at most {most} ids")));
        }
        Ok(())
    }

    fn summed(&self, ids: &[u64], gradients: &[f32]) -> Result<Parts> {
        self.check_call(ids, gradients.len())?;
        let kept = self.routing.lock().clone();
        match kept.iter().flatten().find(|route| route.keys.all == ids) {
            Some(route) => Ok(Parts { keys: route.keys.clone(), values: gradients.to_vec() }),
            None => Ok(self.route(ids, gradients.len())?.sum(gradients)),
        }
    }

    pub(crate) fn route(&self, ids: &[u64], values: usize) -> Result<Arc<Route>> {
        self.check_call(ids, values)?;
        let kept = &mut *self.routing.lock();
        if let Some(route) = kept.iter().flatten().find(|route| route.ids == ids) {
            return Ok(route.clone());
        }
        let route = Arc::new(Route::new(&self.parameter, self.handle.sharding()?, ids));
        *kept = [Some(route.clone()), kept[0].take()];
        Ok(route)
    }
}
