//! The typed handle on an event handler.

mod view;

use std::time::Duration;

use wasmtime::component::{ComponentType, Lower, Resource};

use crate::fault::Violation;
use crate::guest::one_line;
use crate::linked::{Linked, Renewing, millis};
use crate::{ConfigureError, Fault, Settings};
use view::Call;
pub use view::{Act, FollowerView, ServerView, TableView, TrainerView, View};

/// The limit on a handler's state, so that it fits one entry of the coordination store.
const MAX_STATE_BYTES: usize = 256 << 10;

// These types mirror `wit/handler`, which describes them.

#[derive(Clone, Debug, ComponentType, Lower)]
#[component(record)]
pub struct Container {
    pub group: String,
    pub instance: u32,
    pub node: String,
}

#[derive(Clone, Debug, ComponentType, Lower)]
#[component(record)]
pub struct Exit {
    pub container: Container,
    pub failed: bool,
    pub how: String,
}

#[derive(Clone, Debug, ComponentType, Lower)]
#[component(record)]
pub struct Shortage {
    pub group: String,
    pub expected: u32,
    pub actual: u32,
    pub requested: u64,
}

#[derive(Clone, Debug, ComponentType, Lower)]
#[component(variant)]
pub enum Event {
    #[component(name = "initialize")]
    Initialize,
    #[component(name = "started")]
    Started,
    #[component(name = "container-launched")]
    ContainerLaunched(Container),
    #[component(name = "container-stopped")]
    ContainerStopped(Exit),
    #[component(name = "launch-timeout")]
    LaunchTimeout(Vec<Shortage>),
    #[component(name = "timer")]
    Timer,
    #[component(name = "completed")]
    Completed,
    #[component(name = "killed")]
    Killed,
    #[component(name = "aborted")]
    Aborted(String),
    #[component(name = "destroy")]
    Destroy,
    #[component(name = "other")]
    Other((String, String)),
}

pub struct HandlerPlugin(pub(crate) Linked<Call>);

impl HandlerPlugin {
    /// Parameters that are not given take their defaults.
    pub fn configure(&self, given: &Settings) -> Result<Handler, ConfigureError> {
        Renewing::new(self.0.clone(), given).map(Handler)
    }
}

type Arguments = (Event, u64, Resource<Call>, Vec<u8>);
type Output = (Result<Vec<u8>, String>,);

/// A configured handler plugin. It can be called again after a fault.
pub struct Handler(Renewing<Call, Arguments, Output>);

impl Handler {
    /// Returns the handler's actions, checked against `view`. A fault leaves `state` unchanged.
    pub fn handle(
        &mut self,
        event: Event,
        time: Duration,
        view: View,
        state: &mut Vec<u8>,
    ) -> Result<Vec<Act>, Fault> {
        let arguments = (event, millis(time), Resource::new_borrow(0), state.clone());
        self.0.call(Call { view, acts: Vec::new() }, arguments, |call, (output,)| {
            let new = output.map_err(|why| Violation(format!("failed: {}", one_line(&why))))?;
            if new.len() > MAX_STATE_BYTES {
                let limit = MAX_STATE_BYTES >> 10;
                return Err(Violation(format!("returned more than {limit} KiB of state")).into());
            }
            *state = new;
            Ok(call.acts)
        })
    }
}
