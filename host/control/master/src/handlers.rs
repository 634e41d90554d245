//! Runs the event handlers. Each has its own queue, state and timer, and none can hold up the
//! master or another handler.
//!
//! A call's new state and actions are stored together with the number of its event. So across
//! masters, each event has its effect once, though the call may be made again.

mod runner;

use std::cell::{OnceCell, RefCell};
use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use sateen_model::ContainerId;
use sateen_planner::{Input, Time, since_1970};
use sateen_sandbox::handler::{self, Container};
use sateen_status::{Event, Recorded};
use tokio::sync::mpsc::{Sender, channel};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, timeout};

use crate::commands::Commands;
use crate::core::Core;
use crate::loader::Loader;
use crate::view::shortages;
use runner::Runner;

/// A handler that falls this far behind misses events, though never the job's end.
const MAX_QUEUED: usize = 32_768;
/// How long handlers may catch up before the job completes, and again after it has ended.
const CATCH_UP: Duration = Duration::from_secs(5);

pub(crate) struct Handlers {
    core: Rc<Core>,
    commands: Rc<Commands>,
    loader: Loader,
    queues: RefCell<Vec<Sender<Item>>>,
    /// How and when the job has ended.
    ending: OnceCell<(Event, Instant)>,
}

enum Item {
    /// An event, with its time and its number.
    Event(handler::Event, Time, u64),
    /// A marker, which is dropped once all items before it are handled.
    Mark(#[expect(dead_code, reason = "dropping it is the signal")] oneshot::Sender<()>),
}

impl Handlers {
    pub(crate) fn new(commands: Rc<Commands>, loader: Loader) -> Self {
        Self {
            core: commands.core.clone(),
            commands,
            loader,
            queues: Default::default(),
            ending: Default::default(),
        }
    }

    /// Initializes the handlers, and then lets the job begin. They catch up with the `recent`
    /// events that they have missed. Their task ends after [`Self::finish`].
    pub(crate) fn start(self: &Rc<Self>, recent: Vec<Recorded>) -> JoinHandle<()> {
        let (this, state) = (self.clone(), self.core.state.borrow());
        let names = Vec::from_iter(state.plugins.handlers.keys().cloned());
        let (queues, events): (Vec<_>, Vec<_>) = names.iter().map(|_| channel(MAX_QUEUED)).unzip();
        for (name, queue) in names.iter().zip(&queues) {
            let seen = state.handlers.get(name).map_or(0, |it| it.seen);
            for missed in recent.iter().filter(|event| event.number > seen) {
                let time =
                    humantime::parse_rfc3339(&missed.time).map(since_1970).unwrap_or_default();
                let time = time.saturating_sub(state.run.began).min(self.core.now());
                enqueue(std::slice::from_ref(queue), missed, time);
            }
        }
        self.queues.replace(queues);
        spawn_local(async move {
            let runners = join_all(names.iter().map(|name| Runner::initialize(&this, name))).await;
            this.core.observe(Input::Begin);
            let runners = runners.into_iter().zip(events);
            join_all(runners.filter_map(|(runner, events)| Some(runner?.run(events)))).await;
        })
    }

    pub(crate) fn tell(&self, recorded: &Recorded) {
        enqueue(&self.queues.borrow(), recorded, self.core.now());
    }

    /// Returns when the handlers have acted on every event so far, or after `CATCH_UP`.
    pub(crate) async fn catch_up(&self) {
        let mark = |queue: &Sender<Item>| {
            let (mark, reached) = oneshot::channel();
            // A full queue drops the mark at once, and that handler is too far behind to wait for.
            let _ = queue.try_send(Item::Mark(mark));
            reached
        };
        let marks = Vec::from_iter(self.queues.borrow().iter().map(mark));
        let _ = timeout(CATCH_UP, join_all(marks)).await;
    }

    /// Tells the handlers how the job has ended, and waits until they are destroyed.
    pub(crate) async fn finish(&self, task: JoinHandle<()>, ending: Event) {
        self.ending.set((ending, Instant::now())).expect("a job ends once");
        self.queues.take();
        if let Err(error) = task.await {
            tracing::error!("the handlers' task has failed: {error}");
        }
    }
}

fn enqueue(queues: &[Sender<Item>], recorded: &Recorded, time: Time) {
    let Some(event) = queues.first().and_then(|_| translate(recorded)) else { return };
    for queue in queues {
        if queue.try_send(Item::Event(event.clone(), time, recorded.number)).is_ok()
            && queue.capacity() == 0
        {
            tracing::warn!("a handler is {MAX_QUEUED} events behind, and misses further ones");
        }
    }
}

/// Converts an event. `None` for endings, told separately, and for faults, which could cascade.
fn translate(recorded: &Recorded) -> Option<handler::Event> {
    let container = |id: &ContainerId, node: &str| Container {
        group: id.group.clone(),
        instance: id.instance,
        node: node.into(),
    };
    Some(match &recorded.event {
        Event::PluginFault { .. }
        | Event::ActionFailed { .. }
        | Event::JobCompleted
        | Event::JobStopped
        | Event::JobFailed { .. } => return None,
        Event::JobStarted => handler::Event::Started,
        Event::ContainerLaunched { container: id, node, .. } => {
            handler::Event::ContainerLaunched(container(id, node))
        }
        Event::ContainerStopped { container: id, node, failed, reason } => {
            let (container, failed, how) = (container(id, node), *failed, reason.clone());
            handler::Event::ContainerStopped(handler::Exit { container, failed, how })
        }
        Event::LaunchTimeout { groups } => handler::Event::LaunchTimeout(shortages(groups.clone())),
        _ => {
            let json = serde_json::to_value(recorded).ok()?;
            handler::Event::Other((json["kind"].as_str()?.to_owned(), json.to_string()))
        }
    })
}
