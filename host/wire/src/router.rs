//! Routes calls to the owners of shards while the shard map changes. Clients, servers and the
//! master each have a router.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use sateen_credentials::Credentials;
use sateen_model::{Backoff, Epoch, Refusal, Reply, Request, ServerId, ShardId, ShardMap};
use tokio::sync::{Mutex, Notify, Semaphore, watch};
use tokio::time::timeout;

use crate::{CallError, ServerStub};

/// Bulk data travels in messages of about this size, several at a time, so that the client, the
/// network and the server all work at once.
pub const MESSAGE_BYTES: usize = 512 << 10;
/// The most bulk data in flight to one server.
const WINDOW_BYTES: usize = 4 * MESSAGE_BYTES;
/// The least window a message takes, so 128 tables share a round trip within a server's call limit.
const LEAST_MESSAGE_BYTES: usize = WINDOW_BYTES / 128;
const BACKOFF: Backoff = Backoff::from_millis(2, 500);

/// Calls servers by the shard map. No wait has a time limit, but [`Self::abandon`] ends them all.
pub struct Router {
    credentials: Credentials,
    /// The latest map, or why there is none.
    map: watch::Sender<Result<Arc<ShardMap>, Refusal>>,
    links: RefCell<BTreeMap<ServerId, Rc<Link>>>,
}

struct Link {
    stub: Mutex<Option<ServerStub>>,
    window: Semaphore,
    /// Cancels the calls when the server leaves the map, since a paused one would never answer.
    cut: Notify,
}

/// The state of one operation's retries.
#[derive(Default)]
pub struct Attempts {
    pauses: u32,
    pub last_failure: Option<String>,
}

impl Attempts {
    /// Classifies a call's outcome. Returns `None` if the call should be retried.
    pub fn judge<T>(&mut self, outcome: Result<T, CallError>) -> Result<Option<T>, Refusal> {
        match outcome {
            Ok(value) => return Ok(Some(value)),
            Err(CallError::Lost(_) | CallError::Refused(Refusal::StaleMap)) => {}
            Err(CallError::Refused(refusal)) => return Err(refusal),
        }
        self.last_failure = outcome.err().map(|error| error.to_string());
        Ok(None)
    }

    /// The pause before the next retry, which grows each time.
    pub fn pause(&mut self) -> Duration {
        self.pauses = self.pauses.saturating_add(1);
        BACKOFF.after(self.pauses - 1)
    }
}

impl Router {
    /// Makes a router that refuses calls with `why` until it is offered a map.
    pub fn new(credentials: Credentials, why: Refusal) -> Self {
        Self { credentials, map: watch::Sender::new(Err(why)), links: RefCell::default() }
    }

    pub fn map(&self) -> Result<Arc<ShardMap>, Refusal> {
        self.map.borrow().clone()
    }

    /// Installs `map` if it is newer than the router's own.
    pub fn offer(&self, map: ShardMap) {
        if self.map().is_ok_and(|own| own.epoch() >= map.epoch()) {
            return;
        }
        self.cut_links(|server| !map.addresses().contains_key(server));
        drop(self.map.send_replace(Ok(map.into())));
    }

    /// Ends every call, and refuses with `why` until it is offered a map.
    pub fn abandon(&self, why: Refusal) {
        self.cut_links(|_| true);
        drop(self.map.send_replace(Err(why)));
    }

    fn cut_links(&self, is_gone: impl Fn(&ServerId) -> bool) {
        let links = &mut *self.links.borrow_mut();
        links
            .extract_if(.., |server, _| is_gone(server))
            .for_each(|(_, link)| link.cut.notify_waiters());
    }

    /// Waits for a map that is later than `epoch`, even while there is none.
    pub async fn later_than(&self, epoch: Epoch) -> Arc<ShardMap> {
        let mut changes = self.map.subscribe();
        loop {
            match self.map() {
                Ok(map) if map.epoch() > epoch => return map,
                _ => drop(changes.changed().await),
            }
        }
    }

    /// Returns the map for a retry: as soon as there is a newer one than `used`, or after a pause.
    pub async fn recover(
        &self,
        used: &ShardMap,
        attempts: &mut Attempts,
    ) -> Result<Arc<ShardMap>, Refusal> {
        let mut changes = self.map.subscribe();
        let is_other = |map: &Result<Arc<ShardMap>, _>| {
            !map.as_ref().is_ok_and(|it| it.epoch() == used.epoch())
        };
        let _ = timeout(attempts.pause(), changes.wait_for(is_other)).await.map(drop);
        self.map()
    }

    /// Calls `server` once. If its shard map differs, both sides have the newer one afterwards.
    pub async fn call<T>(
        &self,
        server: ServerId,
        call: impl AsyncFnOnce(&ServerStub) -> Result<T, CallError>,
    ) -> Result<T, CallError> {
        self.call_with(server, None, call).await
    }

    /// As [`Self::call`]. A call that moves `bytes` of bulk data first waits for window space.
    pub async fn call_with<T>(
        &self,
        server: ServerId,
        bytes: Option<usize>,
        call: impl AsyncFnOnce(&ServerStub) -> Result<T, CallError>,
    ) -> Result<T, CallError> {
        let map = self.map()?;
        let address = map.addresses().get(&server).ok_or(Refusal::StaleMap)?;
        let new =
            || Link { stub: None.into(), window: Semaphore::new(WINDOW_BYTES), cut: Notify::new() };
        let link = self.links.borrow_mut().entry(server).or_insert_with(|| new().into()).clone();
        let cut = link.cut.notified();
        let attempt = async {
            let bytes = bytes.map_or(0, |bytes| bytes.clamp(LEAST_MESSAGE_BYTES, MESSAGE_BYTES));
            let _turn = link.window.acquire_many(bytes as u32).await;
            let stub = match &mut *link.stub.lock().await {
                Some(stub) => stub.clone(),
                // A process that refuses the job's token has only reused a dead server's port.
                none => match ServerStub::connect(address, &self.credentials).await {
                    Ok(stub) => none.insert(stub).clone(),
                    Err(error) => return Err(CallError::Lost(error.to_string())),
                },
            };
            match call(&stub).await {
                Err(CallError::Lost(why)) => {
                    link.stub.lock().await.take_if(|current| current.shares_connection_with(&stub));
                    Err(CallError::Lost(format!("the server at {address} did not answer: {why}")))
                }
                Err(CallError::Refused(Refusal::StaleMap)) => {
                    let later = stub.exchange(&*self.map()?).await?;
                    later.into_iter().for_each(|map| self.offer(map));
                    Err(Refusal::StaleMap.into())
                }
                outcome => outcome,
            }
        };
        tokio::select! {
            biased;
            outcome = attempt => outcome,
            () = cut => Err(CallError::Lost(format!("the server at {address} was replaced"))),
        }
    }

    /// Has the owner of each of `shards` answer `attempt`, which gets an owner and its shards.
    pub async fn on_owners<T>(
        &self,
        attempts: &mut Attempts,
        shards: impl IntoIterator<Item = ShardId>,
        attempt: impl AsyncFn(ServerId, &[ShardId]) -> Result<T, CallError>,
    ) -> Result<Vec<T>, Refusal> {
        let (mut map, mut pending, mut answers) = (self.map()?, Vec::from_iter(shards), Vec::new());
        loop {
            let owned = map.by_owner(pending.drain(..));
            let outcomes =
                join_all(owned.iter().map(|(&owner, shards)| attempt(owner, shards))).await;
            for (outcome, shards) in outcomes.into_iter().zip(owned.into_values()) {
                match attempts.judge(outcome)? {
                    Some(answer) => answers.push(answer),
                    None => pending.extend(shards),
                }
            }
            if pending.is_empty() {
                return Ok(answers);
            }
            map = self.recover(&map, attempts).await?;
        }
    }

    /// Has the owner of the roster answer `call`.
    pub async fn on_roster<T>(
        &self,
        attempts: &mut Attempts,
        call: impl AsyncFn(&ServerStub) -> Result<T, CallError>,
    ) -> Result<T, Refusal> {
        let attempt = async |owner, _: &[ShardId]| self.call(owner, &call).await;
        Ok(self.on_owners(attempts, [self.map()?.sharding().roster()], attempt).await?.remove(0))
    }

    pub async fn ask(&self, attempts: &mut Attempts, request: &Request) -> Result<Reply, Refusal> {
        self.on_roster(attempts, async |server| server.ask(request).await).await
    }
}
