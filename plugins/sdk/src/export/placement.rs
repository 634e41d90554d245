//! The placement world.

use bindings::exports::sateen::placement::placement::Guest;
use bindings::sateen::placement::{host, types};

use super::{Exported, configure, parameters, with_plugin};
use crate::params::{Invalid, Parameter, Value};
use crate::{Placement, Request};

#[allow(missing_docs, clippy::all)]
#[rustfmt::skip]
#[path = "../generated/placement.rs"]
pub mod bindings;

/// Makes a type that implements [`Placement`](crate::Placement) this component's plugin.
#[macro_export]
macro_rules! export_placement {
    ($plugin:ty) => {
        $crate::export_as!(placement, Placement, $plugin);
    };
}

impl<T: Placement> Guest for Exported<T> {
    fn parameters() -> Vec<Parameter> {
        parameters(host::log, T::new)
    }

    fn configure(values: Vec<Value>) -> Result<(), Invalid> {
        configure(host::log, T::new, values)
    }

    fn place(request: &host::Request) -> Vec<types::Verdict> {
        with_plugin(|policy: &T| policy.place(&Request(request)))
    }
}
