//! Lists and drops the job's parameters, opens buffers, and reads the model's revision.

use std::collections::BTreeMap;

use sateen_model::{Content, Element, Kind, Parameter, ParameterId, Reply, Request, choices};

use crate::{Dense, Error, Job, Result, Table};

/// The shape and type of a dense tensor or a buffer, from [`Job::tensors`].
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct TensorInfo {
    /// The length of each dimension.
    pub shape: Vec<u64>,
    /// A buffer's element type. It is `None` for a tensor that an optimizer trains.
    pub buffer: Option<Element>,
}

impl Job {
    /// Opens every table that the job has, in the order of their names.
    pub fn tables(&self) -> Result<Vec<Table>> {
        let tables = self.parameters()?.into_iter().filter(Parameter::is_table);
        Ok(tables.map(|table| Table::stored_as(&self.handle, table)).collect())
    }

    /// Every dense tensor and buffer that the job has, by name.
    pub fn tensors(&self) -> Result<BTreeMap<String, TensorInfo>> {
        let describe = |it: Parameter| {
            let Kind::Dense { shape } = it.kind() else { return None };
            let buffer = (!it.is_trained()).then(|| it.element());
            Some((it.name().to_owned(), TensorInfo { shape: shape.clone(), buffer }))
        };
        Ok(self.parameters()?.into_iter().filter_map(describe).collect())
    }

    /// Opens a dense tensor that no optimizer trains, such as a running mean, in the same way as
    /// [`Self::dense`]. Trainers [assign](Dense::assign) it, and checkpoints and exports hold it.
    ///
    /// Its values are the bytes of its elements, four to a value, with zeros after the last.
    pub fn buffer(
        &self,
        name: &str,
        shape: &[usize],
        element: Element,
        initial: &[f32],
    ) -> Result<Dense> {
        let kind = Kind::Dense { shape: shape.iter().map(|&side| side as u64).collect() };
        let buffer =
            Parameter::new(name, "", kind).and_then(|it| it.holding(Content::Buffer(element)));
        Dense::declare(&self.handle, buffer.map_err(Error::refused)?, initial)
    }

    /// Removes a table, a dense tensor or a buffer with its slots, and frees its name. It waits as
    /// [`Self::amend`] does, and for any checkpoint that is being written.
    ///
    /// It does nothing if another trainer, or this one before a restart, has dropped the name in
    /// this step. So every trainer can drop a table and then open a new one of the same name.
    pub fn drop(&self, name: &str) -> Result<()> {
        let (pushes, id) = (self.handle.trainer()?, ParameterId::of(name));
        Parameter::check_name(name).map_err(Error::refused)?;
        // A restarted or late trainer repeats a drop, when a new parameter may have the name.
        let next = self.handle.ask("the servers".into(), Request::JustDropped(name.into()))?.step();
        if let Some(last) = next.checked_sub(1)
            && self.handle.dropped.lock().insert(id, last) != Some(last)
        {
            return Ok(());
        }
        match self.handle.look_up(name)? {
            Ok(parameter) => {
                self.handle.amend(Vec::new(), Some(Parameter::clone(&parameter)))?;
                self.handle.dropped.lock().insert(id, parameter.generation());
                pushes.forget(id);
                Ok(())
            }
            // Another trainer, or this one before a restart, has dropped it already.
            Err(_) if self.handle.generation(name)? > 0 => Ok(()),
            Err(_) => {
                let all = self.parameters()?;
                let hint = choices(name, all.iter().map(Parameter::name));
                Err(Error::Invalid(format!("the job has no parameter `{name}` to drop; {hint}")))
            }
        }
    }

    /// A number that changes whenever a step or an amendment changes the model. A pull begun after
    /// this call sees at least that revision. In sync mode, one that ended before saw no newer.
    pub fn revision(&self) -> Result<u64> {
        self.handle.ask("the servers".into(), Request::Revision).map(|reply| reply.step())
    }

    fn parameters(&self) -> Result<Vec<Parameter>> {
        match self.handle.ask("the servers".into(), Request::Parameters)? {
            Reply::Parameters(all) => Ok(all),
            other => Err(Error::unexpected(&other)),
        }
    }
}
