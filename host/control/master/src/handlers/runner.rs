//! Calls one handler, and carries out what it asks for.

use std::time::{Duration, Instant};

use sateen_model::{ActivePlugin, Change, Command, Role, Swap};
use sateen_planner::{Asker, HandlerStage, HandlerState, Input, Time};
use sateen_sandbox::handler::{self, Act, Handler};
use sateen_spec::LONGEST_TIME;
use sateen_status::Event;
use sateen_wire::off_thread;
use tokio::sync::mpsc::Receiver;
use tokio::time::sleep;

use super::{CATCH_UP, Handlers, Item};
use crate::core::Core;

/// The shortest timer that a handler can set, which keeps it from spinning.
const SOONEST_TIMER: Duration = Duration::from_millis(10);
/// How long the instances have to acknowledge a handler's message.
const MESSAGE_LIMIT: Duration = Duration::from_secs(30);

pub(super) struct Runner<'a> {
    core: &'a Core,
    all: &'a Handlers,
    name: &'a str,
    /// The loaded plugin, which is taken out while a call runs.
    handler: Option<Handler>,
    /// A working copy of the handler's state, copied into the stored state after each call.
    saved: HandlerState,
}

impl<'a> Runner<'a> {
    /// Loads and initializes a handler. `None` if it cannot be loaded.
    pub(super) async fn initialize(all: &'a Handlers, name: &'a str) -> Option<Self> {
        let core = &all.core;
        let saved = core.state.borrow().handlers.get(name).cloned().unwrap_or_default();
        let mut runner = Self { core, all, name, handler: None, saved };
        let initialize = async {
            runner.load().await?;
            runner.reach(HandlerStage::Initialized, handler::Event::Initialize).await
        };
        if let Err(fault) = initialize.await {
            core.observe(Input::Abort(format!("handler `{name}` could not initialize: {fault}")));
        }
        runner.handler.is_some().then_some(runner)
    }

    fn active(&self) -> ActivePlugin {
        self.core.state.borrow().plugins.handlers[self.name].clone()
    }

    fn record_fault(&self, reason: String) {
        let (role, name, plugin) = (Role::Handler, self.name.into(), self.active().plugin);
        self.core.record(Event::PluginFault { role, name, plugin, reason });
    }

    /// Loads the plugin that the stored state names, again if a swap intervenes, and returns it.
    async fn load(&mut self) -> Result<ActivePlugin, String> {
        loop {
            let (loader, active) = (self.all.loader.clone(), self.active());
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
        let first = &self.core.stored.plugins.handlers[self.name];
        let last = self.saved.plugin.clone().unwrap_or_else(|| first.clone());
        if last == self.active() {
            return false;
        }
        let active = self.load().await.unwrap_or_else(|reason| {
            self.record_fault(reason);
            self.handler = None;
            self.active()
        });
        self.saved.reset(&last, &active);
        let _ = self.handle(handler::Event::Initialize, self.core.now()).await;
        self.saved.plugin = Some(active);
        let _ = self.handle(handler::Event::Started, self.core.now()).await;
        true
    }

    pub(super) async fn run(mut self, mut events: Receiver<Item>) {
        let core = self.core;
        while self.saved.stage < HandlerStage::ToldOfEnd {
            let timer = self.saved.timer.filter(|_| !core.planner.borrow().is_ending());
            let next = tokio::select! {
                next = events.recv() => next,
                () = sleep(timer.unwrap_or_default().saturating_sub(core.now())), if timer.is_some() => {
                    self.saved.timer = None;
                    Some(Item::Event(handler::Event::Timer, core.now(), self.saved.seen))
                }
            };
            let overdue =
                self.all.ending.get().is_some_and(|(_, since)| since.elapsed() > CATCH_UP);
            let Some(item) = next.filter(|_| !overdue) else { break };
            let is_new = self.follow_swap().await;
            let Item::Event(event, time, number) = item else { continue };
            if is_new && matches!(event, handler::Event::Timer | handler::Event::Started) {
                continue;
            }
            self.saved.seen = number;
            // A fault is recorded, and costs only that call.
            let _ = self.handle(event, time).await;
        }
        let ending = match self.all.ending.get() {
            Some((Event::JobCompleted, _)) => handler::Event::Completed,
            Some((Event::JobFailed { reason }, _)) => handler::Event::Aborted(reason.clone()),
            _ => handler::Event::Killed,
        };
        let _ = self.reach(HandlerStage::ToldOfEnd, ending).await;
        let _ = self.reach(HandlerStage::Destroyed, handler::Event::Destroy).await;
    }

    /// Gives the handler an event that comes once in a job, unless an earlier master has.
    async fn reach(&mut self, stage: HandlerStage, event: handler::Event) -> Result<(), String> {
        if !self.saved.reach(stage) {
            return Ok(());
        }
        self.handle(event, self.core.now()).await
    }

    async fn handle(&mut self, event: handler::Event, time: Time) -> Result<(), String> {
        let core = self.core;
        let mut handler = self.handler.take().ok_or("it has crashed the sandbox")?;
        let (view, mut state) = (core.view().await, self.saved.state.clone());
        let call = move || {
            let began = Instant::now();
            let acts = handler.handle(event, time, view, &mut state);
            Ok::<_, String>((acts, began.elapsed(), handler, state))
        };
        let (acts, spent, handler, state) = off_thread(call).await?;
        core.count_calls(Role::Handler, self.name, 1, spent);
        // Nothing is awaited from here on, so the state and the actions are stored together.
        (self.handler, self.saved.state) = (Some(handler), state);
        let outcome = acts.map_err(|fault| fault.to_string()).map(|acts| {
            if !core.planner.borrow().is_ending() {
                acts.into_iter().for_each(|act| self.act(act));
            }
        });
        if let Err(reason) = outcome.clone() {
            self.record_fault(reason);
        }
        core.state.borrow_mut().handlers.insert(self.name.into(), self.saved.clone());
        core.touch();
        outcome
    }

    fn act(&mut self, act: Act) {
        let (core, name) = (self.core, self.name.to_owned());
        let change = |change| Command::Change { change, limit: None };
        let command = match act {
            Act::Abort(why) => {
                return core.observe(Input::Abort(format!("handler `{name}` aborted it: {why}")));
            }
            Act::CheckAgain(after) => {
                return self.saved.timer =
                    Some(core.now() + after.clamp(SOONEST_TIMER, LONGEST_TIME));
            }
            Act::Scale { group, instances } => change(Change::Scale { group, instances }),
            Act::Restart { group, instance } => change(Change::Restart(vec![(group, instance)])),
            Act::Send { group, message } => Command::Send { group, message, limit: MESSAGE_LIMIT },
            Act::Swap { name, plugin, params, step } => {
                let folder = core.stored.job.folder.clone();
                Command::Swap(Swap { name, plugin, folder, params, step, shadow: None })
            }
            Act::Checkpoint => return self.all.commands.begin_save(Asker::Handler(name)),
        };
        self.all.commands.begin(Asker::Handler(name), command);
    }
}
