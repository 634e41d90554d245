//! Service discovery, leader election and locks. docs/coordination.md says what each promises.

use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use sateen_coord::{Claim, Client, Fence, Presence};
use sateen_model::ContainerId;
use sateen_model::store::StoreError;
use sateen_spec::SERVERS;
use tokio::time::{Instant, timeout};

use crate::handle::Handle;
use crate::membership::CLOSE_LIMIT;
use crate::{Error, Job, Result, Watch};

/// Where one instance of a service can be reached.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Endpoint {
    /// The group of the container that announced it. It is empty for a program outside the job.
    pub group: String,
    /// That container's number in its group.
    pub instance: u32,
    /// The address, as it was announced.
    pub address: String,
}

/// The winner of an election.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Leader {
    /// The group of the leader's container. It is empty for a program outside the job.
    pub group: String,
    /// That container's number in its group.
    pub instance: u32,
    /// The fencing token of the leader's tenure, as in [`Fence::number`].
    pub fence: u64,
}

impl Job {
    /// Lets others discover `address` under the name `service`, until the result is dropped.
    pub fn announce(&self, service: &str, address: &str) -> Result<Announcement> {
        if service == SERVERS && !self.handle.caller().is_ok_and(|own| own.id.group == SERVERS) {
            return Err(Error::Invalid(format!(
                "the service `{SERVERS}` is the parameter servers'"
            )));
        }
        let (service, address) = (service.to_owned(), address.to_owned());
        let presence = self.handle.call(async move |session| {
            session
                .in_store("the store", async |store| {
                    store.announce(&service, &address).await.map_err(Error::store)
                })
                .await
        })?;
        Ok(Announcement { presence: Some(presence), handle: self.handle.clone() })
    }

    /// Watches the announcements of a service, sorted by container.
    pub fn discover(&self, service: &str) -> Result<Watch<Vec<Endpoint>>> {
        fn endpoint(found: sateen_coord::Endpoint) -> Endpoint {
            let ContainerId { group, instance } = found.owner.id;
            Endpoint { group, instance, address: found.address }
        }
        Watch::open(
            &self.handle,
            service,
            |store, service, seen| Box::pin(store.discover(service, seen)),
            |found| found.into_iter().map(endpoint).collect(),
        )
    }

    /// Stands in an election until the result is dropped. Candidates lead in order of arrival.
    pub fn campaign(&self, election: &str) -> Result<Candidacy> {
        let election = election.to_owned();
        Place::enter(&self.handle, move |store| store.campaign(&election).map(Arc::new))
            .map(Candidacy)
    }

    /// Watches who leads an election, without standing in it.
    pub fn leader(&self, election: &str) -> Result<Watch<Option<Leader>>> {
        fn leader(sateen_coord::Leader { owner, fence }: sateen_coord::Leader) -> Leader {
            Leader { group: owner.id.group, instance: owner.id.instance, fence }
        }
        Watch::open(
            &self.handle,
            election,
            |store, election, seen| Box::pin(store.leader(election, seen)),
            |found| found.map(leader),
        )
    }

    /// Takes a lock, and waits for it for up to the job's `training.timeout`.
    ///
    /// The lock is reentrant: a thread that holds it on this connection gets the same fence again.
    pub fn lock(&self, name: &str) -> Result<Lock> {
        let limit = self.handle.call(async |session| Ok(session.job.timeout))?;
        self.try_lock(name, limit)?.ok_or_else(|| {
            Error::TimedOut(format!("waited {limit:?} (`training.timeout`) for the lock `{name}`"))
        })
    }

    /// As [`Self::lock`], but returns `None` if the lock is not free within `limit`. That can be 0.
    pub fn try_lock(&self, name: &str, limit: Duration) -> Result<Option<Lock>> {
        let (name, thread, began) = (name.to_owned(), thread::current().id(), Instant::now());
        let place = Place::enter(&self.handle, move |store| store.lock(&name, thread))?;
        let fence = place.wait_for(limit.saturating_sub(began.elapsed()))?;
        Ok(fence.map(|fence| Lock { place, fence, _stays_on_its_thread: PhantomData }))
    }
}

/// An address announced by [`Job::announce`]. Dropping this withdraws it.
#[must_use = "dropping an announcement withdraws it"]
pub struct Announcement {
    presence: Option<Presence>,
    handle: Arc<Handle>,
}

impl Drop for Announcement {
    fn drop(&mut self) {
        if let Some(presence) = self.presence.take() {
            await_briefly(&self.handle, presence.withdraw());
        }
    }
}

/// Waits a short time for cleanup that continues in the background anyway.
fn await_briefly(handle: &Handle, work: impl Future<Output = ()> + Send + 'static) {
    drop(handle.call(async |_| Ok(timeout(CLOSE_LIMIT, work).await)));
}

/// A place in the queue of an election or a lock.
struct Place {
    /// The queue entry. It is `None` only during `drop`.
    claim: Option<Arc<Claim>>,
    handle: Arc<Handle>,
}

impl Place {
    fn enter(
        handle: &Arc<Handle>,
        claim: impl FnOnce(&Rc<Client>) -> std::result::Result<Arc<Claim>, StoreError> + Send + 'static,
    ) -> Result<Self> {
        let claim = handle.call(async move |session| {
            let claim = claim(session.store()?).map_err(Error::store)?;
            session
                .in_store("the store", async |_| claim.entered().await.map_err(Error::store))
                .await?;
            Ok(claim)
        })?;
        Ok(Self { claim: Some(claim), handle: handle.clone() })
    }

    fn fence(&self) -> Option<Fence> {
        self.claim.as_ref()?.fence()
    }

    fn wait_for(&self, limit: Duration) -> Result<Option<Fence>> {
        let Some(claim) = self.claim.clone() else { return Ok(None) };
        self.handle.call(async move |_| {
            timeout(limit, claim.won()).await.ok().transpose().map_err(Error::store)
        })
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        if let Some(claim) = self.claim.take().and_then(Arc::into_inner) {
            await_briefly(&self.handle, claim.leave());
        }
    }
}

/// A candidate in an election. It stands again if its store session expires. Dropping it resigns.
#[must_use = "dropping a candidacy resigns"]
pub struct Candidacy(Place);

impl Candidacy {
    /// This candidate's fence, while it is certain to be the only leader. The check is local.
    pub fn leads(&self) -> Option<Fence> {
        self.0.fence()
    }

    /// Waits until this candidate leads. Returns `None` if it does not within `limit`.
    pub fn wait_to_lead(&self, limit: Duration) -> Result<Option<Fence>> {
        self.0.wait_for(limit)
    }
}

/// The guard of a held lock. The lock is released when its thread has dropped its last guard.
#[must_use = "dropping a lock releases it"]
pub struct Lock {
    place: Place,
    fence: Fence,
    /// Makes the guard `!Send`. Otherwise the locking thread could re-enter while another has it.
    _stays_on_its_thread: PhantomData<*const ()>,
}

impl Lock {
    /// The fencing token, which tells this tenure of the lock from all others.
    pub fn fence(&self) -> &Fence {
        &self.fence
    }

    /// Whether the lock is certain to be still held. The check is local.
    ///
    /// It is false while the store has been silent for most of a session's time-out, and
    /// permanently once the session has expired.
    pub fn is_held(&self) -> bool {
        self.place.fence().is_some()
    }
}
