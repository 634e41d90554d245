//! Tells the fleet what the planner and the servers know, and acts on what comes of it.

use std::time::Duration;

use futures::future::try_join_all;
use sateen_fleet::{Outcome, TICKS, View};
use sateen_model::{Refusal, Report, Request, ServerId, ShardId};
use sateen_spec::Role;
use sateen_wire::{Attempts, CallError, ServerStub};
use tokio::time::{sleep, timeout};

use crate::Event;
use crate::master::Master;
use crate::planner::{Input, Shards, Ticket};

/// `status` would rather show an old step than wait.
const STEP_LIMIT: Duration = Duration::from_secs(1);
/// A successor that finds the servers dead still knows about how far they had come.
const STORE_STEP_EVERY: Duration = Duration::from_secs(2);

impl Master {
    /// Part of each plan.
    pub(crate) fn plan_fleet(&self, view: View) {
        self.share_memory(&view);
        if !self.planner.borrow().is_serving() {
            return;
        }
        let outcomes = self.book.borrow_mut().fleet.plan(&view, self.now());
        outcomes.into_iter().for_each(|outcome| self.conclude(outcome));
        let fleet = &self.book.borrow().fleet;
        if let Some(map) = fleet.map() {
            let (census, holders) =
                (fleet.census().clone(), map.addresses().keys().copied().collect());
            self.planner
                .borrow_mut()
                .observe(Input::Shards(Shards { view, census, holders }), self.now());
        }
    }

    fn conclude(&self, outcome: Outcome) {
        match outcome {
            Outcome::TakenOver { from, shards, is_silent } => {
                let Some(container) = self.planner.borrow().server(from) else { return };
                // While it has the last copy of any shard, it is worth waiting for.
                let is_needed = self
                    .book
                    .borrow()
                    .fleet
                    .map()
                    .is_some_and(|map| map.addresses().contains_key(&from));
                if is_silent && !is_needed {
                    self.observe(Input::Superseded(container.clone()));
                }
                self.record(Event::Failover { container, shards, silent: is_silent });
            }
            Outcome::Whole => self.record(Event::CopiesRestored),
            Outcome::Lost(servers) => self.lose(&servers),
            Outcome::Swapped { ticket, name, step, slots } => {
                self.swapped(Ticket(ticket), &name, step, &slots)
            }
            Outcome::NotSwapped { ticket, reason: Some(why) } => {
                self.answer(
                    Ticket(ticket),
                    Err(Refusal::Failed(format!("nothing was swapped: {why}"))),
                );
            }
            Outcome::NotSwapped { ticket, reason: None } => {
                self.overtaken.set(Some(Ticket(ticket)))
            }
            Outcome::RolledBack { name, from, step, reason } => {
                self.rolled_back(name, from.plugin, step, reason)
            }
            Outcome::Passed(name) => tracing::info!("optimizer `{name}` has passed its probation"),
        }
    }

    pub(crate) fn heard(&self, from: ServerId, report: Report) {
        for (name, &(calls, time)) in &report.calls {
            self.count_calls(Role::Optimizer, name, calls, time);
        }
        let has_stepped = report.step.is_some_and(|step| self.note_step(step));
        if let Some(failure) = &report.standing.failure {
            self.meet_failure(failure);
        }
        let last = self.book.borrow().fleet.report(from).map(|it| it.standing.clone());
        let (known, known_overflow) = last.map(|it| (it.full, it.overflow)).unzip();
        if let (Some(known), Some((_, reason))) = (known_overflow, &report.standing.overflow)
            && known != report.standing.overflow
        {
            self.record(Event::UpdateLeftOut { reason: reason.clone() });
        }
        let container = self.planner.borrow().server(from);
        // What a server says first can be older than this master.
        if let (Some(known), Some((_, reason)), Some(container)) =
            (known, &report.standing.full, container)
            && known != report.standing.full
        {
            self.record(Event::MemoryFull { container, reason: reason.clone() });
        }
        let fleet = &mut self.book.borrow_mut().fleet;
        let is_on_probation = fleet.optimizers().lines.values().any(|line| line.stack.len() > 1);
        let has_freed =
            fleet.report(from).is_some_and(|last| last.memory_used > report.memory_used);
        // Most reports only show that a server lives, and are not worth a plan.
        if fleet.report(from).is_none_or(|last| last.standing != report.standing)
            || !fleet.census().is_settled
            || (is_on_probation && has_stepped)
            || (has_freed && self.links.limits.borrow().is_uneven)
        {
            self.touch();
        }
        fleet.heard(from, report);
    }

    /// Returns whether it is new. What servers say after a loss is of a history that was given up.
    pub(crate) fn note_step(&self, step: u64) -> bool {
        self.planner.borrow().is_ready() && self.step.replace(self.step.get().max(step)) < step
    }

    pub(crate) async fn refresh_step(&self) {
        let attempts = &mut Attempts::default();
        if let Ok(Ok(reply)) =
            timeout(STEP_LIMIT, self.router.ask(attempts, &Request::AwaitStep(0))).await
            && self.note_step(reply.step())
        {
            self.touch();
        }
    }

    pub(crate) async fn keep_storing_step(&self) {
        while self.stored.job.servers.is_some() {
            sleep(STORE_STEP_EVERY).await;
            if std::mem::replace(&mut self.book.borrow_mut().tally.step, self.step.get())
                != self.step.get()
            {
                self.touch();
            }
        }
    }

    pub(crate) async fn find_silent_servers(&self) {
        while let Some(servers) = &self.stored.job.servers {
            sleep(servers.failover_timeout / TICKS).await;
            if self.book.borrow_mut().fleet.tick() {
                self.touch();
            }
        }
    }

    /// Waits until the router has a map, which the planner limits.
    pub(crate) async fn await_servers(&self) -> Result<(), Refusal> {
        if self.stored.job.servers.is_none() {
            return Err(Refusal::Invalid("this job has no servers".into()));
        }
        loop {
            self.while_serving(|| Some(())).await?;
            if self.router.map().is_ok() {
                return Ok(());
            }
            self.durable().await;
        }
    }

    /// Asks `probe` after each plan in which the servers have their shards, until it has an answer
    /// or they never will again.
    pub(crate) async fn while_serving<T>(
        &self,
        probe: impl Fn() -> Option<T>,
    ) -> Result<T, Refusal> {
        self.until(|planner| match planner.is_serving() {
            false if planner.is_ending() => Err(planner.ending_refusal()),
            is_serving => Ok(is_serving.then(&probe).flatten()),
        })
        .await
    }

    /// Has the owner of the roster answer `call`, whichever server that is by then. One that hangs is
    /// replaced, or else ends the job, which limits this.
    pub(crate) async fn on_roster<T>(
        &self,
        call: impl AsyncFn(&ServerStub) -> Result<T, CallError>,
    ) -> Result<T, Refusal> {
        loop {
            self.await_servers().await?;
            let outcome = self.router.on_roster(&mut Attempts::default(), &call).await;
            if outcome.is_ok() || self.router.map().is_ok() {
                return outcome;
            }
        }
    }

    /// Makes `attempt` again whenever a server that it needed has died or lost a shard, unless the
    /// job goes back to a checkpoint.
    pub(crate) async fn persist<T>(
        &self,
        limit: Duration,
        attempt: impl AsyncFn() -> Result<T, CallError>,
    ) -> Result<T, Refusal> {
        let mut attempts = Attempts::default();
        let setbacks = || self.book.borrow().tally.setbacks;
        let before = setbacks();
        let persist = async {
            loop {
                match attempts.judge(attempt().await) {
                    _ if setbacks() != before => {
                        return Err(Refusal::Failed(
                            "the servers' shards were lost, and the job has gone back to a checkpoint".into(),
                        ));
                    }
                    Ok(None) => sleep(attempts.pause()).await,
                    Ok(Some(done)) => return Ok(done),
                    Err(refusal) => return Err(refusal),
                }
            }
        };
        let late =
            |_| Err(Refusal::Failed(format!("it took longer than {limit:?} (`training.timeout`)")));
        timeout(limit, persist).await.unwrap_or_else(late)
    }

    /// One attempt on each server that owns shards, which `call` gets.
    pub(crate) async fn on_each_owner<T>(
        &self,
        call: impl AsyncFn(&ServerStub, &[ShardId]) -> Result<T, CallError>,
    ) -> Result<Vec<(ServerId, T)>, CallError> {
        let (map, call) = (self.router.map()?, &call);
        let attempt = async |(owner, shards): (ServerId, Vec<ShardId>)| {
            Ok((owner, self.router.call(owner, async |server| call(server, &shards).await).await?))
        };
        try_join_all(map.by_owner(map.sharding().shards()).into_iter().map(attempt)).await
    }
}
