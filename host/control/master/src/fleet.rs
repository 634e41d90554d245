//! Feeds the fleet with what the planner and the servers know, and acts on the fleet's outcomes.

use std::time::Duration;

use sateen_fleet::{Outcome, TICKS, View};
use sateen_model::Refusal;
use sateen_planner::{Input, Shards, Ticket};
use sateen_status::Event;
use tokio::time::sleep;

use crate::master::Master;

/// How often the step is stored, so that a successor that finds the servers dead knows it roughly.
const STORE_STEP_EVERY: Duration = Duration::from_secs(2);

impl Master {
    /// Plans the fleet and gives the planner the result, as part of each plan.
    pub(crate) fn plan_fleet(&self, view: View) {
        self.core.share_memory(&view);
        if !self.core.planner.borrow().is_serving() {
            return;
        }
        let outcomes = self.core.state.borrow_mut().fleet.plan(&view, self.core.now());
        outcomes.into_iter().for_each(|outcome| self.conclude(outcome));
        let fleet = &self.core.state.borrow().fleet;
        if let Some(map) = fleet.map() {
            let (census, holders) =
                (fleet.census().clone(), map.addresses().keys().copied().collect());
            self.core
                .planner
                .borrow_mut()
                .observe(Input::Shards(Shards { view, census, holders }), self.core.now());
        }
    }

    fn conclude(&self, outcome: Outcome) {
        match outcome {
            Outcome::TakenOver { from, shards, is_silent } => {
                let Some(container) = self.core.planner.borrow().server(from) else { return };
                // A silent server is worth waiting for while it has the last copy of any shard.
                let is_needed = self
                    .core
                    .state
                    .borrow()
                    .fleet
                    .map()
                    .is_some_and(|map| map.addresses().contains_key(&from));
                if is_silent && !is_needed {
                    self.core.observe(Input::Superseded(container.clone()));
                }
                self.core.record(Event::Failover { container, shards, silent: is_silent });
            }
            Outcome::FullyReplicated => self.core.record(Event::CopiesRestored),
            Outcome::Lost(servers) => self.rewinds.lose(&servers),
            Outcome::Swapped { ticket, name, step, slots } => {
                self.swaps.swapped(Ticket(ticket), &name, step, &slots)
            }
            Outcome::NotSwapped { ticket, reason: Some(why) } => {
                self.core.answer(
                    Ticket(ticket),
                    Err(Refusal::Failed(format!("nothing was swapped: {why}"))),
                );
            }
            Outcome::NotSwapped { ticket, reason: None } => {
                self.swaps.overtaken.set(Some(Ticket(ticket)))
            }
            Outcome::RolledBack { name, from, step, reason } => {
                self.swaps.rolled_back(name, from.plugin, step, reason)
            }
            Outcome::Passed(name) => tracing::info!("optimizer `{name}` has passed its probation"),
        }
    }

    pub(crate) async fn keep_storing_step(&self) {
        while self.core.stored.job.servers.is_some() {
            sleep(STORE_STEP_EVERY).await;
            if std::mem::replace(&mut self.core.state.borrow_mut().run.step, self.core.step.get())
                != self.core.step.get()
            {
                self.core.touch();
            }
        }
    }

    pub(crate) async fn find_silent_servers(&self) {
        while let Some(servers) = &self.core.stored.job.servers {
            sleep(servers.failover_timeout / TICKS).await;
            if self.core.state.borrow_mut().fleet.tick() {
                self.core.touch();
            }
        }
    }
}
