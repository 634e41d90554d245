//! Opens parameters: creates them, or finds them by name.

use std::sync::Arc;

use sateen_model::{Parameter, Reply, Request};

use crate::handle::{Access, Handle};
use crate::{Error, Result};

impl Handle {
    /// The generation that a parameter of this name has, or would get.
    pub(crate) fn generation(&self, name: &str) -> Result<u64> {
        self.ask("the servers".into(), Request::Generation(name.into())).map(|reply| reply.step())
    }

    /// Gives `parameter` the generation that its name has in the job, or would get.
    pub(crate) fn current(&self, parameter: Parameter) -> Result<Arc<Parameter>> {
        let generation = self.generation(parameter.name())?;
        Ok(parameter.of_generation(generation).into())
    }

    /// The parameter of this name. The inner error says that there is none.
    pub(crate) fn look_up(&self, name: &str) -> Result<Result<Arc<Parameter>>> {
        Parameter::check_name(name).map_err(Error::refused)?;
        match self.ask("the servers".into(), Request::Find { name: name.into(), waits: false })? {
            Reply::Found(found) => Ok(found.map(Arc::from).map_err(Error::Invalid)),
            other => Err(Error::unexpected(&other)),
        }
    }

    /// Creates a parameter, or checks it against the existing one. Returns its stored key count.
    pub(crate) fn create(&self, parameter: &Arc<Parameter>) -> Result<u64> {
        self.ask("the servers".into(), Request::Claim(Parameter::clone(parameter)))?;
        let stored = self.declare(parameter)?;
        self.ask("the servers".into(), Request::Open(Parameter::clone(parameter)))?;
        Ok(stored)
    }

    /// The parameter with the name and the shape of `wanted`, as its creator described it. The
    /// inner error says that there is none of that name.
    pub(crate) fn find(&self, wanted: &Parameter) -> Result<Result<Arc<Parameter>>> {
        let find =
            Request::Find { name: wanted.name().into(), waits: self.access == Access::Reader };
        match self.ask(format!("a trainer to open {wanted}"), find)? {
            Reply::Found(Ok(found))
                if (found.shape(), found.element()) == (wanted.shape(), wanted.element()) =>
            {
                Ok(Ok(found.into()))
            }
            Reply::Found(Ok(found)) if found.shape() == wanted.shape() => {
                let (own, asked) = (found.element().name(), wanted.element().name());
                Err(Error::refused(found.invalid(format!("it holds {own}, not {asked}"))))
            }
            Reply::Found(Ok(found)) => Err(Error::Invalid(format!(
                "`{}` is already {}, so it cannot be {}",
                found.name(),
                found.kind(),
                wanted.kind()
            ))),
            Reply::Found(Err(unknown)) => Ok(Err(Error::Invalid(unknown))),
            other => Err(Error::unexpected(&other)),
        }
    }
}
