//! The master's use of the coordination store's shared tree: it finds the servers there, lists the
//! services, and removes the entries of containers that have ended.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use sateen_coord::Endpoint;
use sateen_model::store::StoreError;
use sateen_planner::Input;
use sateen_spec::{MAX_CONTAINERS, SERVERS};
use sateen_status::EndpointStatus;
use tokio::sync::Notify;
use tokio::time::sleep;

use crate::core::Core;

/// The pause between sweeps, so that a burst of exits shares one sweep.
const SWEEP_PAUSE: Duration = Duration::from_millis(20);

pub(crate) struct Registry {
    core: Rc<Core>,
    services: RefCell<BTreeMap<String, Vec<Endpoint>>>,
    /// Fires when a container has ended, and may have left entries in the store.
    pub(crate) has_leftovers: Notify,
}

impl Registry {
    pub(crate) fn new(core: Rc<Core>) -> Self {
        Self { core, services: RefCell::default(), has_leftovers: Notify::new() }
    }

    pub(crate) async fn keep(&self) {
        let Err(error) = tokio::try_join!(self.find_servers(), self.keep_sweeping()) else {
            unreachable!("sweeping never ends")
        };
        self.core.observe(Input::Abort(format!("the coordination store has failed: {error}")));
        std::future::pending().await
    }

    async fn find_servers(&self) -> Result<(), StoreError> {
        let mut seen = None;
        while self.core.stored.job.servers.is_some() {
            let now = self.core.tenure.stores.shared.discover(SERVERS, seen.as_ref()).await?;
            for Endpoint { owner, address, .. } in &now.value {
                if owner.id.group == SERVERS
                    && self.core.planner.borrow().is_stopping(owner).is_ok()
                {
                    self.core.observe(Input::Announced(owner.id.clone(), address.clone()));
                }
            }
            seen = Some(now);
        }
        Ok(())
    }

    /// Removes dead containers' entries, or others would wait a session time-out for their locks.
    async fn keep_sweeping(&self) -> Result<(), StoreError> {
        let store = &self.core.tenure.stores.shared;
        loop {
            self.has_leftovers.notified().await;
            let mut left = store.owned().await?;
            left.retain(|entry| self.core.planner.borrow().has_ended(&entry.owner));
            if !left.is_empty() {
                self.core.durable().await;
            }
            for entry in left {
                store.discard(&entry.path).await?;
            }
            sleep(SWEEP_PAUSE).await;
        }
    }

    pub(crate) async fn refresh_services(&self) -> Result<(), StoreError> {
        let (store, mut all) = (&self.core.tenure.stores.shared, BTreeMap::new());
        for service in store.services().await? {
            let known = self.services.borrow().get(&service).cloned().unwrap_or_default();
            all.insert(service.clone(), store.endpoints(&service, &known).await?);
        }
        self.services.replace(all);
        Ok(())
    }

    /// The services as of the last refresh, capped so that a status fits in one message.
    pub(crate) fn services(&self) -> BTreeMap<String, Vec<EndpointStatus>> {
        let (services, planner) = (self.services.borrow(), self.core.planner.borrow());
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
