//! Routes calls to the owners of shards while the shard map changes. Each thread that calls
//! servers has a router: in a client, a server and the master.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::join_all;
use sateen_model::{Backoff, Epoch, Refusal, Reply, Request, ServerId, ShardId, ShardMap};
use tokio::sync::{Mutex, Semaphore};

use crate::{CallError, Driver, Link, Maps, unless};

/// The most bulk data in flight on one connection. More would leave the cache before it is read.
const WINDOW_BYTES: usize = 1 << 20;
/// The least and the most of the window that a frame takes. The least keeps a connection within
/// the server's limit on calls.
const FRAME_SHARE: (usize, usize) = (WINDOW_BYTES / 128, WINDOW_BYTES / 2);
const BACKOFF: Backoff = Backoff::from_millis(2, 500);

/// Calls servers by the shard map. No wait has a time limit, but [`Maps::abandon`] ends them all.
pub struct Router<D: Driver> {
    driver: D,
    maps: Arc<Maps>,
    lanes: RefCell<Lanes<D::Link>>,
    /// The epoch of the map for which `lanes` was last pruned.
    pruned: Cell<Epoch>,
}

/// Each server's connections, by number.
type Lanes<L> = BTreeMap<(ServerId, usize), Rc<Lane<L>>>;

struct Lane<L> {
    link: Mutex<Option<Rc<L>>>,
    window: Semaphore,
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

    /// The message for an operation that has waited `limit` for `awaited`.
    pub fn timed_out(self, limit: Duration, awaited: &str) -> String {
        let last = self.last_failure.map(|why| format!("; last, {why}")).unwrap_or_default();
        format!("waited {limit:?} (`training.timeout`) for {awaited}{last}")
    }

    /// The pause before the next retry, which grows each time.
    pub fn pause(&mut self) -> Duration {
        self.pauses = self.pauses.saturating_add(1);
        BACKOFF.after(self.pauses - 1)
    }
}

impl<D: Driver> Deref for Router<D> {
    type Target = Maps;

    fn deref(&self) -> &Maps {
        &self.maps
    }
}

impl<D: Driver> Router<D> {
    pub fn new(driver: D, maps: Arc<Maps>) -> Self {
        Self { driver, maps, lanes: RefCell::default(), pruned: Cell::default() }
    }

    pub fn driver(&self) -> &D {
        &self.driver
    }

    /// Returns the map for a retry: as soon as there is a newer one than `used`, or after a pause.
    pub async fn recover(
        &self,
        used: &ShardMap,
        attempts: &mut Attempts,
    ) -> Result<Arc<ShardMap>, Refusal> {
        self.driver.within(attempts.pause(), self.replaced(used)).await;
        self.map()
    }

    /// Calls `server` once. If its shard map differs, both sides have the newer one afterwards.
    pub async fn call<T>(
        &self,
        server: ServerId,
        call: impl AsyncFnOnce(&D::Link) -> Result<T, CallError>,
    ) -> Result<T, CallError> {
        self.call_on((server, 1), None, call).await
    }

    /// As [`Self::call`], on the least busy of the server's first `lanes` connections. A call that
    /// moves `bytes` of bulk data first waits for space in the connection's window.
    pub(crate) async fn call_on<T>(
        &self,
        (server, lanes): (ServerId, usize),
        bytes: Option<usize>,
        call: impl AsyncFnOnce(&D::Link) -> Result<T, CallError>,
    ) -> Result<T, CallError> {
        // A paused server would never answer, so the call ends when the server leaves the map.
        let (gone, map) = (self.gone(server), self.map()?);
        let address = map.addresses().get(&server).ok_or(Refusal::StaleMap)?;
        let lane = self.lane(&map, server, lanes);
        let attempt = async {
            let bytes = bytes.map_or(0, |bytes| bytes.clamp(FRAME_SHARE.0, FRAME_SHARE.1));
            let _turn = lane.window.acquire_many(bytes as u32).await;
            let link = match &mut *lane.link.lock().await {
                Some(link) => link.clone(),
                // A process that refuses the job's token has only reused a dead server's port.
                none => match self.driver.connect(server, address).await {
                    Ok(link) => none.insert(link.into()).clone(),
                    Err(error) => return Err(CallError::Lost(error.to_string())),
                },
            };
            match call(&link).await {
                Err(CallError::Lost(why)) => {
                    lane.link.lock().await.take_if(|current| Rc::ptr_eq(current, &link));
                    Err(CallError::Lost(format!("the server at {address} did not answer: {why}")))
                }
                Err(CallError::Refused(Refusal::StaleMap)) => {
                    let later = link.exchange(&*self.map()?).await?;
                    later.into_iter().for_each(|map| self.offer(map));
                    Err(Refusal::StaleMap.into())
                }
                outcome => outcome,
            }
        };
        let replaced = || Err(CallError::Lost(format!("the server at {address} was replaced")));
        unless(gone, attempt).await.unwrap_or_else(replaced)
    }

    fn lane(&self, map: &ShardMap, server: ServerId, count: usize) -> Rc<Lane<D::Link>> {
        let lanes = &mut *self.lanes.borrow_mut();
        if self.pruned.replace(map.epoch()) != map.epoch() {
            lanes.retain(|(server, _), _| map.addresses().contains_key(server));
        }
        // Each call under way holds its lane.
        let users = |key: &(ServerId, usize)| lanes.get(key).map_or(1, Rc::strong_count);
        let key =
            (0..count).map(|number| (server, number)).min_by_key(users).unwrap_or((server, 0));
        let new = || Lane { link: None.into(), window: Semaphore::new(WINDOW_BYTES) };
        lanes.entry(key).or_insert_with(|| new().into()).clone()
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
        call: impl AsyncFn(&D::Link) -> Result<T, CallError>,
    ) -> Result<T, Refusal> {
        let attempt = async |owner, _: &[ShardId]| self.call(owner, &call).await;
        Ok(self.on_owners(attempts, [self.map()?.sharding().roster()], attempt).await?.remove(0))
    }

    pub async fn ask(&self, attempts: &mut Attempts, request: &Request) -> Result<Reply, Refusal> {
        self.on_roster(attempts, async |server| server.ask(request).await).await
    }
}
