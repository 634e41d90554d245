//! Reaches the owners of shards while the shard map changes, as `sateen_wire::Router` does.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use sateen_model::{Epoch, Refusal, Reply, Request, ServerId, ShardId, ShardMap};

use crate::network::{CallError, Handler, call};
use crate::runtime::{MS, Process};
use crate::server::Server;
use crate::waiting::{Notify, join_all, timeout, unless};
use crate::world::World;

pub(crate) struct Router {
    world: Rc<World>,
    process: Rc<Process>,
    map: RefCell<Option<Arc<ShardMap>>>,
    changed: Notify,
}

impl Router {
    pub(crate) fn new(world: &Rc<World>, process: &Rc<Process>) -> Self {
        let (map, changed) = Default::default();
        Self { world: world.clone(), process: process.clone(), map, changed }
    }

    pub(crate) fn map(&self) -> Result<Arc<ShardMap>, Refusal> {
        self.map.borrow().clone().ok_or(Refusal::StaleMap)
    }

    pub(crate) fn offer(&self, map: &Arc<ShardMap>) {
        if !self.map().is_ok_and(|own| own.epoch() >= map.epoch()) {
            self.map.replace(Some(map.clone()));
            self.changed.notify();
        }
    }

    pub(crate) async fn later_than(&self, epoch: Epoch) -> Arc<ShardMap> {
        self.changed.until(|| self.map().ok().filter(|map| map.epoch() > epoch)).await
    }

    /// Before a retry: returns a map that is later than `used` at once, and else after a pause.
    pub(crate) async fn recover(&self, used: Arc<ShardMap>, pause: &mut u64) -> Arc<ShardMap> {
        *pause = (*pause * 2).clamp(2 * MS, 500 * MS);
        timeout(*pause, self.later_than(used.epoch())).await.unwrap_or(used)
    }

    /// One attempt. If the server has another map, both have the later one afterwards.
    pub(crate) async fn call<T: 'static>(
        &self,
        server: ServerId,
        handler: impl Handler<T>,
    ) -> Result<T, CallError> {
        self.attempt(server, async || call(&self.world, &self.process, server, handler).await).await
    }

    /// As [`Self::call`], for a caller that judges the answer itself.
    pub(crate) async fn attempt<T>(
        &self,
        server: ServerId,
        work: impl AsyncFnOnce() -> Result<T, CallError>,
    ) -> Result<T, CallError> {
        let is_gone = || !self.map().is_ok_and(|map| map.addresses().contains_key(&server));
        if is_gone() {
            return Err(Refusal::StaleMap.into());
        }
        let attempt = async {
            let outcome = work().await;
            if let Err(CallError::Refused(Refusal::StaleMap)) = outcome {
                let map = self.map()?;
                let exchange = async move |server: &Rc<Server>| server.exchange(&map).await;
                self.offer(&call(&self.world, &self.process, server, exchange).await?);
            }
            outcome
        };
        let cut = self.changed.until(|| is_gone().then_some(()));
        unless(cut, attempt).await.unwrap_or(Err(CallError::Lost))
    }

    /// Has the owner of each of `shards` answer `attempt`, which gets an owner and its shards.
    pub(crate) async fn on_owners<T>(
        &self,
        shards: impl IntoIterator<Item = ShardId>,
        attempt: impl AsyncFn(ServerId, Vec<ShardId>) -> Result<T, CallError>,
    ) -> Result<Vec<T>, Refusal> {
        let (mut map, mut pending) = (self.map()?, Vec::from_iter(shards));
        let (mut answers, mut pause) = (Vec::new(), 0);
        loop {
            let owned = map.by_owner(pending.drain(..));
            let outcomes = join_all(owned.iter().map(|(&to, it)| attempt(to, it.clone()))).await;
            for (outcome, shards) in outcomes.into_iter().zip(owned.into_values()) {
                match outcome {
                    Ok(answer) => answers.push(answer),
                    Err(CallError::Lost | CallError::Refused(Refusal::StaleMap)) => {
                        pending.extend(shards);
                    }
                    Err(CallError::Refused(refusal)) => return Err(refusal),
                }
            }
            if pending.is_empty() {
                return Ok(answers);
            }
            map = self.recover(map, &mut pause).await;
        }
    }

    /// Has the owner of each of `shards` run `handler` on those that it owns.
    pub(crate) async fn scatter<T: 'static>(
        &self,
        shards: impl IntoIterator<Item = ShardId>,
        handler: impl AsyncFn(&Rc<Server>, &[ShardId]) -> Result<T, Refusal> + Clone + 'static,
    ) -> Result<Vec<T>, Refusal> {
        let attempt = async |owner, shards: Vec<ShardId>| {
            let handler = handler.clone();
            self.call(owner, async move |server: &Rc<Server>| handler(server, &shards).await).await
        };
        self.on_owners(shards, attempt).await
    }

    pub(crate) async fn ask(&self, request: Request) -> Result<Reply, Refusal> {
        let ask = async move |server: &Rc<Server>, _: &[ShardId]| server.ask(&request).await;
        Ok(self.scatter([self.world.job.sharding.roster()], ask).await?.remove(0))
    }
}
