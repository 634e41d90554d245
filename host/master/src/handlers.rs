//! Runs the event handlers. Each has its own queue, state and timer, and none can hold up the
//! master or another handler.
//!
//! A call's new state and actions are stored together with the number of its event. So across
//! masters, each event has its effect once, though the call may be made again.

mod runner;

use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use sateen_model::ContainerId;
use sateen_sandbox::handler::{self, Container, ServerView, View};
use sateen_spec::ActivePlugin;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{Sender, channel};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, timeout};

use crate::book::since_1970;
use crate::master::Master;
use crate::planner::{Input, Time};
use crate::{Event, Holding, Recorded, Shortage};
use runner::Runner;

/// A handler that falls this far behind misses events, though never the job's end.
const MAX_QUEUED: usize = 32_768;
/// How long handlers may catch up before the job completes, and again after it has ended.
const CATCH_UP: Duration = Duration::from_secs(5);

pub(crate) type Queue = Sender<Item>;

/// What a handler has come to.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Memory {
    stage: Stage,
    #[serde(with = "hex")]
    state: Vec<u8>,
    timer: Option<Time>,
    /// The number of the last event that it was given.
    seen: u64,
    /// The one that this is of. `None` stands for the job's first.
    plugin: Option<ActivePlugin>,
}

#[derive(Clone, Copy, Default, PartialEq, PartialOrd, Serialize, Deserialize)]
enum Stage {
    #[default]
    New,
    Initialized,
    ToldOfEnd,
    Destroyed,
}

pub(crate) enum Item {
    /// With its time and its number.
    Event(handler::Event, Time, u64),
    /// Dropped when all before it is handled.
    Mark(#[expect(dead_code, reason = "dropping it is the signal")] oneshot::Sender<()>),
}

/// Initializes the handlers, and then lets the job begin. Their task ends after [`finish`].
pub(crate) fn start(master: &Rc<Master>) -> JoinHandle<()> {
    let names = Vec::from_iter(master.book.borrow().plugins.handlers.keys().cloned());
    let (queues, events): (Vec<_>, Vec<_>) = names.iter().map(|_| channel(MAX_QUEUED)).unzip();
    let (book, recent) = (master.book.borrow(), master.recent_events.take());
    for (name, queue) in names.iter().zip(&queues) {
        let seen = book.handlers.get(name).map_or(0, |memory| memory.seen);
        for missed in recent.iter().filter(|event| event.number > seen) {
            let time = humantime::parse_rfc3339(&missed.time).map(since_1970).unwrap_or_default();
            let time = time.saturating_sub(book.tally.began).min(master.now());
            tell(std::slice::from_ref(queue), missed, time);
        }
    }
    master.handlers.replace(queues);
    let master = master.clone();
    spawn_local(async move {
        let names = names.iter();
        let runners = join_all(names.map(|name| Runner::initialize(&master, name))).await;
        master.observe(Input::Begin);
        let runners = runners
            .into_iter()
            .zip(events)
            .filter_map(|(runner, events)| Some(runner?.run(events)));
        join_all(runners).await;
    })
}

/// Queues an event for every handler.
pub(crate) fn tell(queues: &[Queue], recorded: &Recorded, time: Time) {
    let Some(event) = queues.first().and_then(|_| translate(recorded)) else { return };
    for queue in queues {
        if queue.try_send(Item::Event(event.clone(), time, recorded.number)).is_ok()
            && queue.capacity() == 0
        {
            tracing::warn!("a handler is {MAX_QUEUED} events behind, and misses further ones");
        }
    }
}

/// Returns when the handlers have acted on every event so far, or have had their time for that.
pub(crate) async fn catch_up(master: &Master) {
    let mark = |queue: &Queue| {
        let (mark, reached) = oneshot::channel();
        // A full queue drops it at once, and that handler is too far behind to wait for.
        let _ = queue.try_send(Item::Mark(mark));
        reached
    };
    let marks = Vec::from_iter(master.handlers.borrow().iter().map(mark));
    let _ = timeout(CATCH_UP, join_all(marks)).await;
}

/// Tells the handlers how the job has ended, and waits until they are destroyed.
pub(crate) async fn finish(master: &Master, task: JoinHandle<()>, ending: Event) {
    master.ending.set((ending, Instant::now())).expect("a job ends once");
    master.handlers.take();
    if let Err(error) = task.await {
        tracing::error!("the handlers' task has failed: {error}");
    }
}

/// `None` for what handlers learn otherwise, and for faults, which could then cause each other.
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

fn shortages(all: Vec<Shortage>) -> Vec<handler::Shortage> {
    let convert = |Shortage { group, expected, actual, requested_ms }| handler::Shortage {
        group,
        expected,
        actual,
        requested: requested_ms,
    };
    all.into_iter().map(convert).collect()
}

impl Master {
    pub(crate) async fn view(&self) -> View {
        self.refresh_step().await;
        let (planner, book) = (self.planner.borrow(), self.book.borrow());
        let server = |(instance, it): (u32, Holding)| ServerView {
            instance,
            shards: it.copies,
            memory_used: it.used_bytes,
            memory_limit: it.limit_bytes,
            load: it.load,
        };
        View {
            name: self.stored.job.name.clone(),
            now: self.now(),
            step: self.step.get(),
            metrics: book.metrics.clone(),
            groups: planner.group_views(),
            shortages: shortages(planner.shortages()),
            plugins: book.plugins.clone(),
            servers: self.holdings().into_iter().map(server).collect(),
            servers_settled: planner.are_servers_settled() && !planner.is_shifting(),
        }
    }
}
