//! Takes all servers from one version of an optimizer to another, and watches over its probation.

use std::time::Duration;

use futures::stream::{FuturesUnordered, StreamExt};
use sateen_cluster::Cluster;
use sateen_model::{Refusal, VersionId};
use sateen_spec::{ActivePlugin, Role};
use sateen_wire::{Order, Pinned, Slots, Standing};
use serde::de::DeserializeOwned;
use tokio::sync::MutexGuard;
use tokio::time::sleep;

use crate::Event;
use crate::lines::{Cause, Switch, Version};
use crate::master::Master;
use crate::planner::Ticket;
use crate::servers::{ANSWER_LIMIT, each};
use crate::swap::describe_slots;

/// After a failure that has not ended the job.
const RETRY: Duration = Duration::from_secs(1);

type Result<T = ()> = std::result::Result<T, Refusal>;

impl<C: Cluster> Master<C> {
    /// Each server's answer.
    pub(crate) async fn order<T: DeserializeOwned>(&self, order: Order) -> Result<Vec<T>> {
        let limit = match order {
            Order::Pin { .. } | Order::Pass { .. } | Order::Await { .. } => ANSWER_LIMIT,
            Order::Shadow { limit, .. } => limit + self.stored.job.timeout,
            _ => self.stored.job.timeout,
        };
        let stubs = self.stubs().await?.iter();
        Ok(each(limit, stubs.map(|stub| stub.order(self.tenure.epoch, &order))).await?)
    }

    /// Higher than any that this master or an earlier one has given.
    fn next_number(&self) -> u64 {
        self.numbers.update(|numbers| numbers + 1);
        (self.tenure.epoch.0 << 32) + self.numbers.get()
    }

    /// Until the result is dropped, all servers have the optimizers that the book has.
    pub(crate) async fn steady(&self) -> Result<MutexGuard<'_, ()>> {
        let alone = self.switching.lock().await;
        self.catch_up().await.map(|_| alone)
    }

    /// Completes the switch under way, and the rollbacks that are due. Returns whether it did any.
    pub(crate) async fn catch_up(&self) -> Result<bool> {
        let mut has_switched = false;
        loop {
            if self.book.borrow().lines.could_roll_back() {
                let standings: Vec<Standing> =
                    self.order(Order::Await { step: 0, versions: vec![] }).await?;
                let faults = standings.into_iter().flat_map(|standing| standing.faults).collect();
                self.book.borrow_mut().lines.roll_back(self.next_number(), &faults);
            }
            let Some(switch) = self.book.borrow().lines.switch.clone() else {
                return Ok(has_switched);
            };
            self.switch(switch).await?;
            has_switched = true;
        }
    }

    async fn switch(&self, Switch { number, name, stack, cause }: Switch) -> Result {
        // A pin outlasts this master, so a successor must know of the switch that ends it.
        self.durable().await;
        let pins: Vec<Pinned> = self.order(Order::Pin { switch: number }).await?;
        let step =
            pins.iter().max_by_key(|pin| (pin.has_switched, pin.step)).map_or(0, |pin| pin.step);
        let (optimizer, stack) = (name.clone(), stack.iter().map(|version| version.id).collect());
        self.order::<()>(Order::Switch { switch: number, step, optimizer, stack }).await?;

        // Nothing is awaited in here, so it is all stored together.
        let from = self.book.borrow().lines.running(&name).plugin.plugin.clone();
        self.book.borrow_mut().lines.switched(step);
        let active = self.book.borrow().lines.running(&name).plugin.clone();
        match cause {
            Cause::Swap(ticket, slots) => {
                let told = self.put_in_place(Role::Optimizer, &name, active, Some(step));
                self.answer(ticket, Ok(format!("{told}\n{slots}")));
            }
            Cause::Rollback(reason) => {
                self.record(Event::PluginFault {
                    name: name.clone(),
                    plugin: from.clone(),
                    reason: reason.clone(),
                });
                let ActivePlugin { plugin, digest, .. } = active.clone();
                self.book.borrow_mut().plugins.set(Role::Optimizer, &name, active);
                self.record(Event::PluginRolledBack { name, from, plugin, digest, step, reason });
            }
        }
        self.switched.notify_waiters();
        self.drop_unused().await
    }

    async fn drop_unused(&self) -> Result {
        self.durable().await;
        let versions = self.book.borrow().lines.versions().map(|version| version.id).collect();
        self.order::<()>(Order::Keep(versions)).await.map(drop)
    }

    /// It answers `ticket` itself, unless it fails.
    pub(crate) async fn swap_optimizer(
        &self,
        ticket: Ticket,
        name: &str,
        plugin: impl AsyncFn() -> Result<ActivePlugin>,
    ) -> Result {
        let _alone = self.steady().await?;
        loop {
            let (plugin, id) = (plugin().await?, VersionId(self.next_number()));
            let (optimizer, after) = (name.to_owned(), self.book.borrow().lines.running(name).id);
            let prepare = Order::Prepare { optimizer, version: id, after, plugin: plugin.clone() };
            let prepared = self.order::<Slots>(prepare).await.and_then(|all| {
                match all.windows(2).all(|pair| pair[0] == pair[1]) {
                    true => Ok(all.first().map(describe_slots).unwrap_or_default()),
                    false => Err(Refusal::Failed(
                        "it declares different slots on different servers".into(),
                    )),
                }
            });
            let slots = match prepared {
                Ok(slots) => slots,
                Err(why) => {
                    self.drop_unused().await?;
                    return Err(Refusal::Failed(format!("nothing was swapped: {why}")));
                }
            };
            // If it was rolled back meanwhile, the slots that the new version builds on are gone.
            if !self.catch_up().await? {
                let cause = Cause::Swap(ticket, slots);
                self.book.borrow_mut().lines.swap(
                    self.next_number(),
                    name,
                    Version { id, plugin },
                    cause,
                );
                return self.catch_up().await.map(drop);
            }
        }
    }

    /// Takes up what an earlier master left, and then ends each probation as it is due.
    pub(crate) async fn watch_probations(&self) {
        if self.await_servers().await.is_ok() {
            while !self.planner.borrow().is_broken() && self.planner.borrow().outcome().is_none() {
                let switched = self.switched.notified();
                let watch = async {
                    self.review().await?;
                    tokio::select! {
                        () = switched => Ok(()),
                        due = self.await_verdict() => due,
                    }
                };
                if let Err(why) = watch.await {
                    tracing::debug!("cannot watch the optimizers: {why}");
                    sleep(RETRY).await;
                }
            }
        }
        std::future::pending().await
    }

    async fn review(&self) -> Result {
        let _alone = self.steady().await?;
        self.refresh_step().await;
        let due = Vec::from_iter(
            self.book
                .borrow()
                .lines
                .probations()
                .filter(|&(_, end)| end <= self.step.get())
                .map(|(name, _)| name.to_owned()),
        );
        for name in &due {
            let version = self.book.borrow().lines.running(name).id;
            let standings: Vec<Standing> =
                self.order(Order::Pass { optimizer: name.clone(), version }).await?;
            if standings.iter().all(|standing| !standing.faults.contains_key(&version)) {
                tracing::info!("optimizer `{name}` has passed its probation");
                self.book.borrow_mut().lines.passed(name);
            }
        }
        self.drop_unused().await
    }

    /// Returns when a version on probation has faulted on some server, or is due on all.
    async fn await_verdict(&self) -> Result {
        let (versions, ends): (Vec<_>, Vec<_>) = {
            let lines = &self.book.borrow().lines;
            lines.probations().map(|(name, end)| (lines.running(name).id, end)).unzip()
        };
        let Some(&step) = ends.iter().min() else { return std::future::pending().await };
        let order = Order::Await { step, versions: versions.clone() };
        let waits = self
            .stubs()
            .await?
            .iter()
            .map(|stub| stub.order::<Standing>(self.tenure.epoch, &order));
        let mut waits = FuturesUnordered::from_iter(waits);
        while let Some(standing) = waits.next().await {
            let standing = standing.map_err(|error| Refusal::Failed(error.to_string()))?;
            if versions.iter().any(|version| standing.faults.contains_key(version)) {
                break;
            }
        }
        Ok(())
    }
}
