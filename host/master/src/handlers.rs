//! Runs the event handlers. Each has its own queue, state and timer, and none can hold up the
//! master or another handler.
//!
//! A call's new state and actions are stored together with the number of its event. So across
//! masters, each event has its effect once, though the call may be made again.

use std::rc::Rc;
use std::time::Duration;

use futures::future::join_all;
use sateen_cluster::Cluster;
use sateen_model::ContainerId;
use sateen_sandbox::handler::{self, Act, Container, Handler, View};
use sateen_spec::LONGEST_TIME;
use sateen_wire::{Change, Command};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::sync::oneshot;
use tokio::task::{JoinHandle, spawn_local};
use tokio::time::{Instant, sleep, timeout};

use crate::book::{Asker, since_1970};
use crate::master::{Master, off_thread};
use crate::planner::{Input, Time};
use crate::{Event, Recorded, Shortage};

/// A handler that falls this far behind misses events, though never the job's end.
const MAX_QUEUED: usize = 32_768;
/// How long handlers may catch up before the job completes, and again after it has ended.
const CATCH_UP: Duration = Duration::from_secs(5);
/// It keeps a handler from spinning.
const SOONEST_TIMER: Duration = Duration::from_millis(10);
/// For the instances to acknowledge a handler's message.
const MESSAGE_LIMIT: Duration = Duration::from_secs(30);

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
pub(crate) fn start<C: Cluster>(master: &Rc<Master<C>>) -> JoinHandle<()> {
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
pub(crate) async fn catch_up<C: Cluster>(master: &Master<C>) {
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
pub(crate) async fn finish<C: Cluster>(master: &Master<C>, task: JoinHandle<()>, ending: Event) {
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

struct Runner<'a, C> {
    master: &'a Rc<Master<C>>,
    name: &'a str,
    /// It is taken out while it runs.
    handler: Option<Handler>,
    /// The book gets it when a call is over.
    memory: Memory,
}

impl<'a, C: Cluster> Runner<'a, C> {
    /// `None` if it cannot be loaded.
    async fn initialize(master: &'a Rc<Master<C>>, name: &'a str) -> Option<Self> {
        let (loader, active) =
            (master.loader.clone(), master.book.borrow().plugins.handlers[name].clone());
        let load = move || {
            let plugin = loader
                .sandbox
                .load_handler(&loader.read(&active)?)
                .map_err(|error| error.to_string())?;
            plugin.configure(&active.params).map_err(|error| error.to_string())
        };
        let memory = master.book.borrow().handlers.get(name).cloned().unwrap_or_default();
        let mut runner = Self { master, name, handler: None, memory };
        let initialize = async {
            runner.handler = Some(off_thread(load).await?);
            runner.reach(Stage::Initialized, handler::Event::Initialize).await
        };
        if let Err(fault) = initialize.await {
            master.observe(Input::Abort(format!("handler `{name}` could not initialize: {fault}")));
        }
        runner.handler.is_some().then_some(runner)
    }

    async fn run(mut self, mut events: Receiver<Item>) {
        let master = self.master;
        while self.memory.stage < Stage::ToldOfEnd {
            let timer = self.memory.timer.filter(|_| !master.planner.borrow().is_ending());
            let next = tokio::select! {
                next = events.recv() => next,
                () = sleep(timer.unwrap_or_default().saturating_sub(master.now())), if timer.is_some() => {
                    self.memory.timer = None;
                    Some(Item::Event(handler::Event::Timer, master.now(), self.memory.seen))
                }
            };
            let overdue = master.ending.get().is_some_and(|(_, since)| since.elapsed() > CATCH_UP);
            let Some(item) = next.filter(|_| !overdue) else { break };
            let Item::Event(event, time, number) = item else { continue };
            self.memory.seen = number;
            // A fault is recorded, and costs only that call.
            let _ = self.handle(event, time).await;
        }
        let ending = match master.ending.get() {
            Some((Event::JobCompleted, _)) => handler::Event::Completed,
            Some((Event::JobFailed { reason }, _)) => handler::Event::Aborted(reason.clone()),
            _ => handler::Event::Killed,
        };
        let _ = self.reach(Stage::ToldOfEnd, ending).await;
        let _ = self.reach(Stage::Destroyed, handler::Event::Destroy).await;
    }

    /// Tells it of an event that comes once in a job, unless an earlier master has.
    async fn reach(&mut self, stage: Stage, event: handler::Event) -> Result<(), String> {
        if self.memory.stage >= stage {
            return Ok(());
        }
        self.memory.stage = stage;
        self.handle(event, self.master.now()).await
    }

    async fn handle(&mut self, event: handler::Event, time: Time) -> Result<(), String> {
        let master = self.master;
        let mut handler = self.handler.take().ok_or("it has crashed the sandbox")?;
        let (view, mut state) = (self.view().await, self.memory.state.clone());
        let call = move || {
            Ok::<_, String>((handler.handle(event, time, view, &mut state), handler, state))
        };
        let (acts, handler, state) = off_thread(call).await?;
        // Nothing is awaited from here on, so it is all stored together.
        (self.handler, self.memory.state) = (Some(handler), state);
        let outcome = acts.map_err(|fault| fault.to_string()).map(|acts| {
            if !master.planner.borrow().is_ending() {
                acts.into_iter().for_each(|act| self.act(act));
            }
        });
        if let Err(reason) = outcome.clone() {
            let plugin = master.book.borrow().plugins.handlers[self.name].plugin.clone();
            master.record(Event::PluginFault { name: self.name.into(), plugin, reason });
        }
        master.book.borrow_mut().handlers.insert(self.name.into(), self.memory.clone());
        master.touch();
        outcome
    }

    async fn view(&self) -> View {
        let master = self.master;
        master.refresh_step().await;
        let planner = master.planner.borrow();
        View {
            name: master.stored.job.name.clone(),
            now: master.now(),
            step: master.step.get(),
            metrics: master.book.borrow().metrics.clone(),
            groups: planner.group_views(),
            shortages: shortages(planner.shortages()),
        }
    }

    fn act(&mut self, act: Act) {
        let (master, name) = (self.master, self.name.to_owned());
        let change = |change| Command::Change { change, limit: None };
        let command = match act {
            Act::Abort(why) => {
                return master.observe(Input::Abort(format!("handler `{name}` aborted it: {why}")));
            }
            Act::CheckAgain(after) => {
                return self.memory.timer =
                    Some(master.now() + after.clamp(SOONEST_TIMER, LONGEST_TIME));
            }
            Act::Scale { group, instances } => change(Change::Scale { group, instances }),
            Act::Restart { group, instance } => change(Change::Restart(vec![(group, instance)])),
            Act::Send { group, message } => Command::Send { group, message, limit: MESSAGE_LIMIT },
        };
        master.begin(Asker::Handler(name), command);
    }
}
