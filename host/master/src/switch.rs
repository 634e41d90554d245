//! The master's part in taking the servers from one version of an optimizer to another.

use sateen_model::{Refusal, Request, Slot};
use sateen_spec::{ActivePlugin, Role};

use crate::Event;
use crate::master::Master;
use crate::planner::{Input, Ticket};

type Result<T = ()> = std::result::Result<T, Refusal>;

impl Master {
    pub(crate) fn running(&self, optimizer: &str) -> ActivePlugin {
        self.book.borrow().fleet.optimizers().lines[optimizer].running().plugin.clone()
    }

    /// Waits until all servers have the optimizers that the book has. Returns their plan's revision.
    pub(crate) async fn steady(&self) -> Result<u64> {
        self.while_serving(|| {
            let fleet = &self.book.borrow().fleet;
            fleet.is_steady().then(|| fleet.optimizers().revision)
        })
        .await
    }

    /// The fleet's outcome answers `ticket`, unless this fails.
    pub(crate) async fn swap_optimizer(
        &self,
        ticket: Ticket,
        name: &str,
        plugin: impl AsyncFn() -> Result<ActivePlugin>,
    ) -> Result {
        let _alone = self.switching.lock().await;
        let is_answered = || !self.book.borrow().commands.swaps.contains_key(&ticket);
        while !is_answered() {
            // Its parameters go on from those of the plugin that runs.
            let (revision, plugin) = (self.steady().await?, plugin().await?);
            if self.steady().await? == revision
                && self.book.borrow_mut().fleet.offer(ticket.0, name, plugin)
            {
                self.touch();
                self.while_serving(|| {
                    (is_answered() || self.overtaken.take() == Some(ticket)).then_some(())
                })
                .await?;
            }
        }
        Ok(())
    }

    /// Has the roster pick the step of each switch that the fleet has decided on.
    pub(crate) async fn keep_switching(&self) {
        while let Ok(switch) = self.while_serving(|| self.book.borrow().fleet.switch()).await {
            self.durable().await;
            let (number, request) = (switch.number, Request::Switch(switch));
            match self.on_roster(async |server| server.ask(&request).await).await {
                Ok(reply) => self.book.borrow_mut().fleet.switched(number, reply.step()),
                Err(why) => return self.observe(Input::Broken(why.to_string())),
            }
            self.touch();
        }
    }

    pub(crate) fn swapped(&self, ticket: Ticket, name: &str, step: u64, slots: &[Vec<Slot>; 2]) {
        let told = self.put_in_place(Role::Optimizer, name, self.running(name), Some(step));
        self.answer(ticket, Ok(format!("{told}\n{}", describe_slots(slots))));
    }

    pub(crate) fn rolled_back(&self, name: String, from: String, step: u64, reason: String) {
        self.record(Event::PluginFault {
            role: Some(Role::Optimizer),
            name: name.clone(),
            plugin: from.clone(),
            reason: reason.clone(),
        });
        let active = self.running(&name);
        let ActivePlugin { plugin, digest, .. } = active.clone();
        self.book.borrow_mut().plugins.set(Role::Optimizer, &name, active);
        self.record(Event::PluginRolledBack { name, from, plugin, digest, step, reason });
    }
}

fn describe_slots([old, new]: &[Vec<Slot>; 2]) -> String {
    let names = |of: &[Slot], other: &[Slot], shared: bool| {
        let slots = of.iter().filter(|slot| other.iter().any(|it| it.is_like(slot)) == shared);
        let names = Vec::from_iter(slots.map(|slot| slot.name.as_str())).join(", ");
        if names.is_empty() { "none".into() } else { names }
    };
    let is_whole = new.iter().all(|slot| old.iter().any(|it| it.is_like(slot)));
    let count = if is_whole { "goes on" } else { "starts again" };
    let [kept, fresh, dropped] =
        [names(new, old, true), names(new, old, false), names(old, new, false)];
    format!(
        "slots kept: {kept}\nslots fresh: {fresh}\nslots dropped after the probation: {dropped}\nupdate count: {count}"
    )
}
