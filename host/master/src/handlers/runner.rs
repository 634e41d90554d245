//! Calls one handler, and carries out what it asks for.

use std::rc::Rc;
use std::time::{Duration, Instant};

use sateen_sandbox::handler::{self, Act, Handler};
use sateen_spec::{ActivePlugin, LONGEST_TIME, Role};
use sateen_wire::{Change, Command, Swap};
use tokio::sync::mpsc::Receiver;
use tokio::time::sleep;

use super::{CATCH_UP, Item, Memory, Stage};
use crate::Event;
use crate::book::Asker;
use crate::master::{Master, off_thread};
use crate::planner::{Input, Time};

/// It keeps a handler from spinning.
const SOONEST_TIMER: Duration = Duration::from_millis(10);
/// For the instances to acknowledge a handler's message.
const MESSAGE_LIMIT: Duration = Duration::from_secs(30);

pub(super) struct Runner<'a> {
    master: &'a Rc<Master>,
    name: &'a str,
    /// It is taken out while it runs.
    handler: Option<Handler>,
    /// The book gets it when a call is over.
    memory: Memory,
}

impl<'a> Runner<'a> {
    /// `None` if it cannot be loaded.
    pub(super) async fn initialize(master: &'a Rc<Master>, name: &'a str) -> Option<Self> {
        let memory = master.book.borrow().handlers.get(name).cloned().unwrap_or_default();
        let mut runner = Self { master, name, handler: None, memory };
        let initialize = async {
            runner.load().await?;
            runner.reach(Stage::Initialized, handler::Event::Initialize).await
        };
        if let Err(fault) = initialize.await {
            master.observe(Input::Abort(format!("handler `{name}` could not initialize: {fault}")));
        }
        runner.handler.is_some().then_some(runner)
    }

    fn active(&self) -> ActivePlugin {
        self.master.book.borrow().plugins.handlers[self.name].clone()
    }

    fn record_fault(&self, reason: String) {
        let (role, name, plugin) = (Some(Role::Handler), self.name.into(), self.active().plugin);
        self.master.record(Event::PluginFault { role, name, plugin, reason });
    }

    /// Returns the plugin that it has loaded, which is the book's.
    async fn load(&mut self) -> Result<ActivePlugin, String> {
        loop {
            let (loader, active) = (self.master.loader.clone(), self.active());
            let wanted = active.clone();
            let loaded = off_thread(move || loader.handler(&wanted)).await;
            if active == self.active() {
                self.handler = Some(loaded?);
                return Ok(active);
            }
        }
    }

    /// After a swap, starts the new plugin as a job would, and returns true.
    async fn follow_swap(&mut self) -> bool {
        let first = &self.master.stored.plugins.handlers[self.name];
        let last = self.memory.plugin.clone().unwrap_or_else(|| first.clone());
        if last == self.active() {
            return false;
        }
        let active = self.load().await.unwrap_or_else(|reason| {
            self.record_fault(reason);
            self.handler = None;
            self.active()
        });
        // Only the plugin that wrote a state can read it.
        if active.digest != last.digest {
            self.memory.state.clear();
        }
        self.memory.timer = None;
        let _ = self.handle(handler::Event::Initialize, self.master.now()).await;
        self.memory.plugin = Some(active);
        let _ = self.handle(handler::Event::Started, self.master.now()).await;
        true
    }

    pub(super) async fn run(mut self, mut events: Receiver<Item>) {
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
            let is_new = self.follow_swap().await;
            let Item::Event(event, time, number) = item else { continue };
            if is_new && matches!(event, handler::Event::Timer | handler::Event::Started) {
                continue;
            }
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
        let (view, mut state) = (master.view().await, self.memory.state.clone());
        let call = move || {
            let began = Instant::now();
            let acts = handler.handle(event, time, view, &mut state);
            Ok::<_, String>((acts, began.elapsed(), handler, state))
        };
        let (acts, spent, handler, state) = off_thread(call).await?;
        master.count_calls(Role::Handler, self.name, 1, spent);
        // Nothing is awaited from here on, so it is all stored together.
        (self.handler, self.memory.state) = (Some(handler), state);
        let outcome = acts.map_err(|fault| fault.to_string()).map(|acts| {
            if !master.planner.borrow().is_ending() {
                acts.into_iter().for_each(|act| self.act(act));
            }
        });
        if let Err(reason) = outcome.clone() {
            self.record_fault(reason);
        }
        master.book.borrow_mut().handlers.insert(self.name.into(), self.memory.clone());
        master.touch();
        outcome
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
            Act::Swap { name, plugin, params, step } => {
                let folder = master.stored.job.folder.clone();
                Command::Swap(Swap { name, plugin, folder, params, step, shadow: None })
            }
            Act::Checkpoint => return master.begin_save(Asker::Handler(name)),
        };
        master.begin(Asker::Handler(name), command);
    }
}
