//! Service discovery: each announcement is a [`Presence`] that holds an address.

use std::collections::HashMap;
use std::rc::Rc;

use futures::future::try_join_all;
use sateen_model::LaunchId;
use sateen_model::store::{Aspect, Mark, StoreError};

use crate::names::{SERVICES, folder, owner_of};
use crate::{Client, Presence, Result, Seen};

const MAX_ADDRESS_BYTES: usize = 512;
const READS_AT_ONCE: usize = 32;

/// One announcement of a service.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Endpoint {
    pub owner: LaunchId,
    pub address: String,
    /// The name of the announcement's entry, whose address never changes.
    name: String,
}

impl Client {
    /// Announces `address` under `service`, and returns once others can discover it.
    pub async fn announce(self: &Rc<Self>, service: &str, address: &str) -> Result<Presence> {
        if !(1..=MAX_ADDRESS_BYTES).contains(&address.len()) || address.contains(char::is_control) {
            return Err(StoreError::Invalid(format!(
                "the address of `{service}` must be one line of 1 to {MAX_ADDRESS_BYTES} bytes"
            )));
        }
        self.keep(&folder(SERVICES, service)?, address.into())?.made().await
    }

    /// The names of the services that have been announced.
    pub async fn services(&self) -> Result<Vec<String>> {
        self.children(SERVICES).await
    }

    /// A service's endpoints, sorted by owner. With `seen`, waits until they differ from it.
    pub async fn discover(
        &self,
        service: &str,
        seen: Option<&Seen<Vec<Endpoint>>>,
    ) -> Result<Seen<Vec<Endpoint>>> {
        let (known, mut mark) = seen.map(|seen| (&seen.value[..], seen.mark)).unzip();
        loop {
            let now = self.list(service, known.unwrap_or_default(), mark).await?;
            if known != Some(&now.value) {
                return Ok(now);
            }
            mark = Some(now.mark);
        }
    }

    /// As [`Self::discover`], without waiting. Addresses that are `known` are not read again.
    pub async fn endpoints(&self, service: &str, known: &[Endpoint]) -> Result<Vec<Endpoint>> {
        Ok(self.list(service, known, None).await?.value)
    }

    async fn list(
        &self,
        service: &str,
        known: &[Endpoint],
        seen: Option<Mark>,
    ) -> Result<Seen<Vec<Endpoint>>> {
        let folder = folder(SERVICES, service)?;
        let known: HashMap<_, _> = known.iter().map(|it| (&it.name, it)).collect();
        let describe = async |name: &String| {
            if let Some(&known) = known.get(name) {
                return Ok(Some(known.clone()));
            }
            let found = self.get(&format!("{folder}/{name}")).await?;
            Ok(owner_of(name).zip(found).map(|(owner, found)| {
                let address = String::from_utf8_lossy(&found.data).into();
                Endpoint { owner, address, name: name.clone() }
            }))
        };
        let listed = self.look(&folder, Aspect::Children, seen).await?;
        let (mark, mut value) = (listed.mark, Vec::new());
        for names in listed.into_children().chunks(READS_AT_ONCE) {
            value.extend(try_join_all(names.iter().map(&describe)).await?.into_iter().flatten());
        }
        value.sort();
        Ok(Seen { value, mark })
    }
}
