//! What a handler implements, sees and can do. Times count from the job's beginning.

use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::Params;
pub use crate::export::handler::bindings::sateen::handler::host::{
    Follower, Server, Table, Trainer,
};
pub use crate::export::handler::bindings::sateen::handler::types::Container;
use crate::export::handler::bindings::sateen::handler::{host, types};

/// Reacts to a job's events.
///
/// ```
/// use std::time::Duration;
/// use sateen_sdk::{Event, Handler, Job, Params};
///
/// struct Deadline(Duration);
///
/// impl Handler for Deadline {
///     type State = ();
///
///     fn new(params: &mut Params) -> Self {
///         Self(params.duration("limit", "1h", "How long the job may run"))
///     }
///
///     fn handle(&self, event: &Event, _: Duration, job: &Job, _: &mut ()) -> Result<(), String> {
///         match event {
///             Event::Started => job.check_again(self.0),
///             Event::Timer => job.abort("it ran too long"),
///             _ => {}
///         }
///         Ok(())
///     }
/// }
///
/// sateen_sdk::export_handler!(Deadline);
/// ```
pub trait Handler: Sized + 'static {
    /// What the host keeps from one event to the next.
    type State: Default + Serialize + DeserializeOwned;

    /// Reads the handler's parameters, as [`Optimizer::new`](crate::Optimizer::new) does.
    fn new(params: &mut Params) -> Self;

    /// After an error or a panic, its actions and its changes to `state` are dropped.
    fn handle(
        &self,
        event: &Event,
        time: Duration,
        job: &Job,
        state: &mut Self::State,
    ) -> Result<(), String>;
}

/// What has happened.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The first event, before any container starts. A failure here fails the job.
    Initialize,
    /// Every handler has been initialized.
    Started,
    /// A container runs.
    ContainerLaunched(Container),
    /// A container has ended.
    ContainerStopped {
        /// Which one.
        container: Container,
        /// False if it exited with status 0, or was told to stop.
        failed: bool,
        /// Such as "exited with status 3".
        how: String,
    },
    /// A group has been short for `cluster.launch_timeout`. All short groups are listed.
    LaunchTimeout(Vec<Shortage>),
    /// The time given to [`Job::check_again`] has come.
    Timer,
    /// The job has completed.
    Completed,
    /// The job was stopped.
    Killed,
    /// The job has failed, for this reason.
    Aborted(String),
    /// The last event.
    Destroy,
    /// Any other event of `sateen events`.
    Other {
        /// Such as "scale-finished".
        kind: String,
        /// The whole event, as an object.
        json: String,
    },
}

impl Event {
    pub(crate) fn of(event: types::Event) -> Self {
        match event {
            types::Event::Initialize => Self::Initialize,
            types::Event::Started => Self::Started,
            types::Event::ContainerLaunched(container) => Self::ContainerLaunched(container),
            types::Event::ContainerStopped(types::Exit { container, failed, how }) => {
                Self::ContainerStopped { container, failed, how }
            }
            types::Event::LaunchTimeout(short) => Self::LaunchTimeout(Shortage::all(short)),
            types::Event::Timer => Self::Timer,
            types::Event::Completed => Self::Completed,
            types::Event::Killed => Self::Killed,
            types::Event::Aborted(reason) => Self::Aborted(reason),
            types::Event::Destroy => Self::Destroy,
            types::Event::Other((kind, json)) => Self::Other { kind, json },
        }
    }
}

/// A group with instances that should be ready and are not.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Shortage {
    /// Its name.
    pub group: String,
    /// Its size.
    pub expected: u32,
    /// The instances that are ready or have finished.
    pub actual: u32,
    /// When the earliest of the missing instances was requested.
    pub requested: Duration,
}

impl Shortage {
    fn all(shortages: Vec<types::Shortage>) -> Vec<Self> {
        let convert = |types::Shortage { group, expected, actual, requested }| Self {
            group,
            expected,
            actual,
            requested: Duration::from_millis(requested),
        };
        shortages.into_iter().map(convert).collect()
    }
}

/// The job as it is now. Naming a group, an instance or a plugin's use that it lacks is a fault.
pub struct Job<'a>(pub(crate) &'a host::Job);

impl Job<'_> {
    /// Its name.
    pub fn name(&self) -> String {
        self.0.name()
    }

    /// It can be later than the event's time.
    pub fn now(&self) -> Duration {
        Duration::from_millis(self.0.now())
    }

    /// The steps that all trainers have ended.
    pub fn step(&self) -> u64 {
        self.0.step()
    }

    /// The last value that a container reported under this name, if it was finite.
    pub fn metric(&self, name: &str) -> Option<f64> {
        self.0.metric(name)
    }

    /// The current value of a numeric parameter, of the plugin that [`Self::swap`] would call `name`.
    pub fn plugin_number(&self, name: &str, parameter: &str) -> Option<f64> {
        self.0.plugin_number(name, parameter)
    }

    /// The names of its groups, `servers` included.
    pub fn groups(&self) -> Vec<String> {
        self.0.groups()
    }

    /// A group's size.
    pub fn expected(&self, group: &str) -> u32 {
        self.0.expected(group)
    }

    /// A group's instances that are ready or have finished.
    pub fn actual(&self, group: &str) -> u32 {
        self.0.actual(group)
    }

    /// The groups that are short now.
    pub fn shortages(&self) -> Vec<Shortage> {
        Shortage::all(self.0.shortages())
    }

    /// The largest size that [`Self::scale`] takes. `None` if the group cannot be scaled.
    pub fn most(&self, group: &str) -> Option<u32> {
        self.0.most(group)
    }

    /// The servers that are running, with their memory and load.
    pub fn servers(&self) -> Vec<Server> {
        self.0.servers()
    }

    /// False while servers are starting, shards are moving or copies are short.
    pub fn servers_settled(&self) -> bool {
        self.0.servers_settled()
    }

    /// The tables, with their sizes and their growth.
    pub fn tables(&self) -> Vec<Table> {
        self.0.tables()
    }

    /// The running trainers, with where their time goes.
    pub fn trainers(&self) -> Vec<Trainer> {
        self.0.trainers()
    }

    /// The processes that follow the job, with their ages in milliseconds.
    pub fn followers(&self) -> Vec<Follower> {
        self.0.followers()
    }

    /// "compute", "straggler", "servers" or "memory", and the sentence of `sateen status`.
    pub fn bottleneck(&self) -> Option<(String, String)> {
        self.0.bottleneck()
    }

    /// Fails the job.
    pub fn abort(&self, reason: &str) {
        self.0.abort(reason);
    }

    /// Sets this handler's one timer.
    pub fn check_again(&self, after: Duration) {
        self.0.check_again(after.as_millis().try_into().unwrap_or(u64::MAX));
    }

    /// As `sateen scale`.
    pub fn scale(&self, group: &str, instances: u32) {
        self.0.scale(group, instances);
    }

    /// As `sateen restart`. Without an instance, the whole group.
    pub fn restart(&self, group: &str, instance: Option<u32>) {
        self.0.restart(group, instance);
    }

    /// As `sateen send`. Without a group, to all.
    pub fn send(&self, group: Option<&str>, name: &str, values: &[(&str, &str)]) {
        self.0.send(group, name, &owned(values));
    }

    /// As `sateen swap`, with each parameter's value as `--param` takes it. A plugin's path is
    /// relative to the job file. A `plugin-swapped` event tells when it is done.
    pub fn swap(&self, name: &str, plugin: &str, params: &[(&str, &str)]) {
        self.0.swap(name, plugin, &owned(params), None);
    }

    /// As [`Self::swap`], once the job has ended `step` steps, or at once if it has. In sync mode
    /// training waits there, so the plugin begins with exactly that step. A job that was resumed
    /// from a later step has made this swap, and does not repeat it.
    pub fn swap_at(&self, step: u64, name: &str, plugin: &str, params: &[(&str, &str)]) {
        self.0.swap(name, plugin, &owned(params), Some(step));
    }

    /// Adds a checkpoint to the job's own folder of them.
    pub fn checkpoint(&self) {
        self.0.checkpoint();
    }
}

fn owned(pairs: &[(&str, &str)]) -> Vec<(String, String)> {
    pairs.iter().map(|&(key, value)| (key.into(), value.into())).collect()
}
