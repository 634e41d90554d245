//! The master's use of the shared tree: it finds the servers there, lists the services, and clears
//! away what ended containers have left.

use std::collections::BTreeMap;
use std::time::Duration;

use sateen_cluster::Cluster;
use sateen_coord::Endpoint;
use sateen_model::store::StoreError;
use sateen_model::{Epoch, ShardMap, Sharding};
use sateen_spec::{MAX_CONTAINERS, Readiness, SERVERS};
use tokio::time::sleep;

use crate::EndpointStatus;
use crate::master::Master;
use crate::planner::Input;

const FIRST_MAP: Epoch = Epoch(1);
/// So that a burst of exits shares one look.
const SWEEP_PAUSE: Duration = Duration::from_millis(20);

impl<C: Cluster> Master<C> {
    pub(crate) async fn keep_registry(&self) {
        let Err(error) = tokio::try_join!(self.find_servers(), self.keep_sweeping()) else {
            unreachable!("sweeping never ends")
        };
        self.observe(Input::Abort(format!("the coordination store has failed: {error}")));
        std::future::pending().await
    }

    /// Returns the addresses of all servers, once they are announced.
    async fn find_servers(&self) -> Result<Vec<String>, StoreError> {
        let wanted = self.stored.job.servers.as_ref().map_or(0, |servers| servers.instances);
        let (mut seen, mut addresses) = (None, BTreeMap::new());
        while addresses.len() < wanted as usize && self.book.borrow().map.is_none() {
            let now = self.tenure.stores.shared.discover(SERVERS, seen.as_ref()).await?;
            for Endpoint { owner, address, .. } in &now.value {
                if owner.id.group == SERVERS && self.planner.borrow().is_stopping(owner).is_ok() {
                    addresses.insert(owner.id.instance, address.clone());
                    self.observe(Input::Reached(owner.id.clone(), Readiness::Signalled));
                }
            }
            seen = Some(now);
        }
        Ok(addresses.into_values().collect())
    }

    /// The one that an earlier master has stored, or else a new one.
    pub(crate) async fn shard_map(&self) -> Result<ShardMap, String> {
        let addresses = self.find_servers().await.map_err(|error| error.to_string())?;
        let map = &mut self.book.borrow_mut().map;
        if map.is_none() {
            let shards = Sharding::new(self.stored.shards).into_iter().flat_map(Sharding::shards);
            let owners = shards.map(|shard| ShardMap::first_owner(shard, addresses.len() as u32));
            *map = ShardMap::new(FIRST_MAP, owners.collect(), addresses);
        }
        map.clone().ok_or_else(|| "the stored job has no valid number of shards".into())
    }

    /// Without this, others would wait a session's time-out for a dead container's locks.
    async fn keep_sweeping(&self) -> Result<(), StoreError> {
        let store = &self.tenure.stores.shared;
        loop {
            self.has_leftovers.notified().await;
            let mut left = store.owned().await?;
            left.retain(|entry| self.planner.borrow().has_ended(&entry.owner));
            if !left.is_empty() {
                self.durable().await;
            }
            for entry in left {
                store.discard(&entry.path).await?;
            }
            sleep(SWEEP_PAUSE).await;
        }
    }

    pub(crate) async fn refresh_services(&self) -> Result<(), StoreError> {
        let (store, mut all) = (&self.tenure.stores.shared, BTreeMap::new());
        for service in store.services().await? {
            let known = self.services.borrow().get(&service).cloned().unwrap_or_default();
            all.insert(service.clone(), store.endpoints(&service, &known).await?);
        }
        self.services.replace(all);
        Ok(())
    }

    /// As of the last refresh, and no more than keeps a status within one message.
    pub(crate) fn services(&self) -> BTreeMap<String, Vec<EndpointStatus>> {
        let (services, planner) = (self.services.borrow(), self.planner.borrow());
        let all = services.iter().flat_map(|(name, all)| all.iter().map(move |it| (name, it)));
        let mut listed = BTreeMap::<_, Vec<_>>::new();
        for (name, Endpoint { owner, address, .. }) in
            all.filter(|(_, it)| !planner.has_ended(&it.owner)).take(MAX_CONTAINERS as usize)
        {
            let container = Some(owner.id.to_string()).filter(|_| !owner.id.group.is_empty());
            listed
                .entry(name.clone())
                .or_default()
                .push(EndpointStatus { container, address: address.clone() });
        }
        listed
    }
}
