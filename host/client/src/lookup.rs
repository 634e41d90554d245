//! Pulls that give each distinct row once, and that can begin before the step that needs them.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::thread;

use sateen_model::Mode;
use sateen_protocol::Pull;

use crate::route::Route;
use crate::timesheet::Task;
use crate::waiting::until;
use crate::{Error, Result, Table};

/// A batch's ids in one table, from [`Table::look_up`]. Dropping it cancels its pull.
pub struct Lookup {
    table: Table,
    route: Arc<Route>,
    pull: Option<(Pull, Begun)>,
}

/// The state of the connection just before a pull began.
#[derive(Clone, Copy, PartialEq)]
struct Begun {
    rewrites: u64,
    moment: Option<(u64, u64)>,
}

impl Table {
    /// Removes the duplicates among `ids`, and sends nothing yet.
    pub fn look_up(&self, ids: &[u64]) -> Result<Lookup> {
        let route = self.route(ids, ids.len() * self.dim())?;
        Ok(Lookup { table: self.clone(), route, pull: None })
    }
}

impl Lookup {
    /// The ids, as they were given.
    pub fn ids(&self) -> &[u64] {
        &self.route.ids
    }

    /// The distinct ids, in the order of their rows. A push with just these needs no sorting.
    pub fn distinct(&self) -> &[u64] {
        &self.route.keys.all
    }

    /// For each id, its place among the distinct ones.
    pub fn places(&self) -> &[u32] {
        &self.route.places
    }

    /// Starts to fetch what a pull would give now, unless it has that or is fetching it. If a sync
    /// trainer last called this in the step before, only the rows that have changed are sent.
    pub fn start(&mut self) -> Result<()> {
        let timesheet = self.table.handle.timesheet.clone();
        let _timed = timesheet.time(Task::Pull);
        self.start_untimed()
    }

    /// For a thread that works while the trainer computes.
    fn start_untimed(&mut self) -> Result<()> {
        let Table { handle, parameter, transfer, .. } = &self.table;
        handle.check_kept(parameter)?;
        let moment = handle.client.pushes().and_then(|pushes| pushes.moment());
        let now = Begun { rewrites: handle.rewrites.load(SeqCst), moment };
        let pull = match &self.pull {
            Some((pull, then)) if then.rewrites == now.rewrites && !pull.has_failed() => {
                if *then == now && moment.is_some() {
                    return Ok(());
                }
                handle.engine.wait(handle.client.refresh(pull))?
            }
            _ => {
                self.table.stored()??;
                handle.engine.wait(handle.client.pull(parameter, &self.route.keys, *transfer))?
            }
        };
        self.pull = Some((pull, now));
        handle.engine.send_full_frames();
        Ok(())
    }

    /// Waits for the distinct ids' rows as of the last [`Self::start`], and takes them.
    pub fn wait(&mut self) -> Result<Vec<f32>> {
        if self.pull.is_none() {
            self.start()?;
        }
        let handle = &self.table.handle;
        let _timed = handle.timesheet.time(Task::Pull);
        self.pull.iter().try_for_each(|(pull, _)| handle.wait(pull.arrived()))?;
        Ok(self.pull.take().map(|(pull, _)| pull.take_rows()).unwrap_or_default())
    }
}

/// Lookups for a later batch, which a thread of their own makes while the caller computes.
pub struct Ahead {
    coming: Option<Receiver<Result<Vec<Lookup>>>>,
    lookups: Result<Vec<Lookup>>,
}

impl Ahead {
    /// Only a sync trainer's are [started](Lookup::start) too, since only there can the servers
    /// tell later what has changed.
    pub fn new(batch: Vec<(Table, Vec<u64>)>) -> Result<Self> {
        let look_up = |(table, ids): (Table, Vec<u64>)| {
            let (mut lookup, handle) = (table.look_up(&ids)?, &table.handle);
            if handle.welcome.mode == Mode::Sync && handle.client.pushes().is_some() {
                lookup.start_untimed()?;
            }
            Ok(lookup)
        };
        let (made, coming) = channel();
        let make = move || drop(made.send(batch.into_iter().map(look_up).collect()));
        thread::Builder::new().name("sateen-ahead".into()).spawn(make).map_err(Error::io)?;
        Ok(Self { coming: Some(coming), lookups: Err(Error::closed()) })
    }

    /// Waits until they are made.
    pub fn lookups(&mut self) -> Result<&mut [Lookup]> {
        if let Some(coming) = &self.coming {
            self.lookups = until(|limit| match coming.recv_timeout(limit) {
                Err(RecvTimeoutError::Timeout) => None,
                made => Some(made.unwrap_or_else(|_| Err(Error::closed()))),
            })?;
            self.coming = None;
        }
        self.lookups.as_deref_mut().map_err(|error| error.clone())
    }
}

impl From<Vec<Lookup>> for Ahead {
    fn from(lookups: Vec<Lookup>) -> Self {
        Self { coming: None, lookups: Ok(lookups) }
    }
}
