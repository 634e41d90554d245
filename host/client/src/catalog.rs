//! The job's parameters as a whole.

use std::collections::BTreeMap;

use sateen_model::{Content, Element, Kind, Parameter, Reply, Request};
use sateen_spec::choices;

use crate::{Dense, Error, Job, Result, Table};

impl Job {
    /// Opens every table that the job has, in the order of their names.
    pub fn tables(&self) -> Result<Vec<Table>> {
        let tables = self.parameters()?.into_iter().filter(Parameter::is_table);
        Ok(tables.map(|table| Table::stored_as(&self.handle, table)).collect())
    }

    /// The name of every dense tensor and buffer that the job has, with the type of each buffer.
    pub fn tensors(&self) -> Result<BTreeMap<String, Option<Element>>> {
        let tensors = self.parameters()?.into_iter().filter(|it| !it.is_table());
        Ok(tensors
            .map(|it| (it.name().to_owned(), (!it.is_trained()).then(|| it.element())))
            .collect())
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
    pub fn drop(&self, name: &str) -> Result<()> {
        self.handle.trainer()?;
        match self.handle.look_up(name)? {
            Ok(parameter) => {
                self.handle.amend(Vec::new(), Some(Parameter::clone(&parameter)))?;
                self.handle.dropped.lock().insert(parameter.id(), parameter.generation());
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

    /// A number that changes whenever a step or an amendment changes the model. A pull that begins
    /// after this returns is at least as new, and in sync mode one that ended before is no newer.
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
