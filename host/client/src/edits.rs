//! Edits: assigning and deleting rows, and assigning dense tensors, without an optimizer.

use std::collections::VecDeque;
use std::sync::Arc;

use sateen_model::{Action, Columns, Moment, Parameter, Precision, Purpose};
use sateen_protocol::{Parts, Push};

use crate::handle::Handle;
use crate::route::Route;
use crate::{Dense, Error, Job, Result, Table};

/// A change that is checked, but not yet sent. [`Job::amend`] and [`Job::edit_first`] send it.
#[must_use = "it does nothing until it is sent"]
pub struct Edit {
    action: Action,
    push: Push,
}

impl Edit {
    pub(crate) fn new(parameter: &Arc<Parameter>, action: Action, parts: Parts) -> Self {
        let (parameter, transfer) = (parameter.clone(), Precision::Float32);
        Self { action, push: Push { parameter, transfer, purpose: Purpose::default(), parts } }
    }

    fn send(&mut self, handle: &Handle, moment: Moment) -> Result<()> {
        self.push.purpose =
            Purpose::Edit(sateen_model::Edit { action: self.action.clone(), moment });
        handle.push(&mut self.push)
    }
}

impl Table {
    /// Gives each id this row once the step has ended, whatever gradients it gets in that step.
    /// A stored row keeps its slots, and a new one needs no admission.
    ///
    /// Of several trainers that edit a row in one sync step, the first wins. Outside sync mode, the
    /// rows are assigned on arrival. As [`Self::push`], this returns without waiting.
    pub fn assign(&self, ids: &[u64], rows: &[f32]) -> Result<()> {
        self.assignment(ids, rows)?.send(&self.handle, Moment::AfterGradients)
    }

    /// Removes the ids' rows and slots, in the same way as [`Self::assign`] sets them. An id then
    /// reads as its initial values. Deleting an id that has no row is no error.
    pub fn delete(&self, ids: &[u64]) -> Result<()> {
        self.deletion(ids)?.send(&self.handle, Moment::AfterGradients)
    }

    /// Validates and returns the edit that [`Self::assign`] would send.
    pub fn assignment(&self, ids: &[u64], rows: &[f32]) -> Result<Edit> {
        self.check_call(ids, rows.len())?;
        self.check_rows(ids, rows)?;
        Ok(Edit::new(&self.parameter, Action::Assign, self.route_once(ids)?.place(rows)))
    }

    /// Validates and returns the edit that [`Self::delete`] would send.
    pub fn deletion(&self, ids: &[u64]) -> Result<Edit> {
        self.check_ids(ids.len())?;
        let parts = Parts { keys: self.route_once(ids)?.keys, values: Vec::new() };
        Ok(Edit::new(&self.parameter, Action::Delete, parts))
    }

    /// Returns the edits that assign these rows, and delete the table's other stored rows.
    pub fn replacement(&self, ids: &[u64], rows: &[f32]) -> Result<Vec<Edit>> {
        let assignment = self.assignment(ids, rows)?;
        let others = self.handle.keys_except(&self.parameter, ids)?;
        Ok(vec![self.deletion(&others)?, assignment])
    }

    fn route_once(&self, ids: &[u64]) -> Result<Route> {
        Ok(Route::new(&self.parameter, self.handle.sharding()?, ids))
    }
}

impl Dense {
    /// Gives the tensor these values, in the same way as [`Table::assign`].
    pub fn assign(&self, values: &[f32]) -> Result<()> {
        self.assignment(values)?.send(&self.handle, Moment::AfterGradients)
    }

    /// Validates and returns the edit that [`Self::assign`] would send.
    pub fn assignment(&self, values: &[f32]) -> Result<Edit> {
        Ok(Edit::new(&self.parameter, Action::Assign, self.cut(values, "values")?))
    }
}

impl Job {
    /// Sends edits that are applied with this step, before its gradients. After an error, `edits`
    /// holds those that were not sent.
    pub fn edit_first(&self, edits: &mut VecDeque<Edit>) -> Result<()> {
        while let Some(edit) = edits.front_mut() {
            edit.send(&self.handle, Moment::BeforeGradients)?;
            edits.pop_front();
        }
        Ok(())
    }

    /// Applies edits without ending the step, and returns when every reader sees them.
    ///
    /// In sync mode the edits apply on all shards or none, and no checkpoint holds only some. This
    /// waits until each other trainer has ended the step or amends too, so runs stay reproducible.
    pub fn amend(&self, edits: Vec<Edit>) -> Result<()> {
        self.handle.amend(edits, None)
    }
}

impl Handle {
    pub(crate) fn amend(&self, edits: Vec<Edit>, dropped: Option<Parameter>) -> Result<()> {
        let pushes = self.trainer()?;
        let busy = || Error::Invalid("another thread is changing the model as a whole".into());
        let (_alone, first) = (self.amending.try_lock().ok_or_else(busy)?, pushes.next_sequence());
        edits.into_iter().try_for_each(|mut edit| edit.send(self, Moment::Amendment))?;
        self.rewrite(self.client.amend(first, dropped))
    }

    /// The stored keys that are not among `kept`.
    pub(crate) fn keys_except(&self, parameter: &Parameter, kept: &[u64]) -> Result<Vec<u64>> {
        let (mut kept, mut others) = (kept.to_vec(), Vec::new());
        kept.sort_unstable();
        self.each_page(parameter, Columns::None, |page| {
            others.extend(page.keys.into_iter().filter(|key| kept.binary_search(key).is_err()));
        })?;
        Ok(others)
    }
}
