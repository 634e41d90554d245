//! The master's part in taking the servers from one version of an optimizer to another.

use sateen_model::{ActivePlugin, Request, Role, Slot};
use sateen_planner::swaps::describe_slots;
use sateen_planner::{Input, Ticket};
use sateen_status::Event;
use sateen_wire::Link;

use super::{Result, Swaps};

impl Swaps {
    pub(crate) fn running(&self, optimizer: &str) -> ActivePlugin {
        self.core.state.borrow().fleet.optimizers().by_name[optimizer].running().plugin.clone()
    }

    /// Offers the plugin to the fleet, whose outcome answers `ticket`, unless this call fails.
    pub(crate) async fn swap_optimizer(
        &self,
        ticket: Ticket,
        name: &str,
        plugin: impl AsyncFn() -> Result<ActivePlugin>,
    ) -> Result {
        let _alone = self.core.switching.lock().await;
        let is_answered = || !self.core.state.borrow().commands.swaps.0.contains_key(&ticket);
        while !is_answered() {
            // Check the plugin anew each time, since it inherits the running plugin's parameters.
            let (revision, plugin) = (self.core.steady().await?, plugin().await?);
            if self.core.steady().await? == revision
                && self.core.state.borrow_mut().fleet.offer(ticket.0, name, plugin)
            {
                self.core.touch();
                self.core
                    .while_serving(|| {
                        (is_answered() || self.overtaken.take() == Some(ticket)).then_some(())
                    })
                    .await?;
            }
        }
        Ok(())
    }

    /// Has the roster pick the step of each switch that the fleet has decided on.
    pub(crate) async fn keep_switching(&self) {
        while let Ok(switch) =
            self.core.while_serving(|| self.core.state.borrow().fleet.switch()).await
        {
            self.core.durable().await;
            let (number, request) = (switch.number, Request::Switch(switch));
            match self.core.on_roster(async |server| server.ask(&request).await).await {
                Ok(reply) => self.core.state.borrow_mut().fleet.switched(number, reply.step()),
                Err(why) => return self.core.observe(Input::Broken(why.to_string())),
            }
            self.core.touch();
        }
    }

    pub(crate) fn swapped(&self, ticket: Ticket, name: &str, step: u64, slots: &[Vec<Slot>; 2]) {
        let told = self.put_in_place(Role::Optimizer, name, self.running(name), Some(step));
        self.core.answer(ticket, Ok(format!("{told}\n{}", describe_slots(slots))));
    }

    pub(crate) fn rolled_back(&self, name: String, from: String, step: u64, reason: String) {
        self.core.record(Event::PluginFault {
            role: Role::Optimizer,
            name: name.clone(),
            plugin: from.clone(),
            reason: reason.clone(),
        });
        let active = self.running(&name);
        let ActivePlugin { plugin, digest, .. } = active.clone();
        self.core.state.borrow_mut().plugins.set(Role::Optimizer, &name, active);
        self.core.record(Event::PluginRolledBack { name, from, plugin, digest, step, reason });
    }
}
