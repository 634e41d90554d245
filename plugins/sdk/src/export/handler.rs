//! The handler world.

use bindings::exports::sateen::handler::handler::Guest;
use bindings::sateen::handler::{host, types};

use super::{Exported, configure, parameters, with_plugin};
use crate::params::{Invalid, Parameter, Value};
use crate::{Event, Handler, Job};

#[allow(missing_docs, clippy::all)]
#[rustfmt::skip]
#[path = "../generated/handler.rs"]
pub mod bindings;

/// Makes a type that implements [`Handler`](crate::Handler) this component's plugin.
#[macro_export]
macro_rules! export_handler {
    ($plugin:ty) => {
        $crate::export_as!(handler, Handler, $plugin);
    };
}

impl<T: Handler> Guest for Exported<T> {
    fn parameters() -> Vec<Parameter> {
        parameters(host::log, T::new)
    }

    fn configure(values: Vec<Value>) -> Result<(), Invalid> {
        configure(host::log, T::new, values)
    }

    fn handle(
        event: types::Event,
        time: u64,
        job: &host::Job,
        state: Vec<u8>,
    ) -> Result<Vec<u8>, String> {
        let mut state = match &state[..] {
            [] => T::State::default(),
            saved => postcard::from_bytes(saved).map_err(|error| format!("its state: {error}"))?,
        };
        let (event, time) = (Event::of(event), std::time::Duration::from_millis(time));
        with_plugin(|handler: &T| handler.handle(&event, time, &Job(job), &mut state))?;
        postcard::to_allocvec(&state).map_err(|error| format!("its state: {error}"))
    }
}
