//! The network thread's side: connections, routing by the shard map, and retries.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::StreamExt;
use futures::stream::FuturesUnordered;
use sateen_model::{
    ContainerId, Epoch, LaunchId, Parameter, Part, Progress, Refusal, ServerId, ShardMap, Trainer,
};
use sateen_spec::{Coordination, JobDir, Token};
use sateen_wire::{CallError, MasterStub, Parcel, ServerStub, Welcome};
use tokio::sync::{Mutex, Semaphore};
use tokio::time::{sleep, timeout};

use crate::handle::ALL_SERVERS;
use crate::metrics::Metrics;
use crate::pushes::Push;
use crate::{Error, Result};

/// Bulk data travels in messages of about this size, several at a time, so that the client, the
/// network and the server all work at once.
const MESSAGE_BYTES: usize = 512 << 10;
/// In flight to one server.
const WINDOW_BYTES: usize = 4 * MESSAGE_BYTES;
/// What a smaller message counts as. So 128 tables share a round trip, within a server's limit.
const LEAST_MESSAGE_BYTES: usize = WINDOW_BYTES / 128;
const FIRST_PAUSE: Duration = Duration::from_millis(2);
const LONGEST_PAUSE: Duration = Duration::from_millis(500);
/// The master is off the data path, so a silent one must not hold up a retry.
const REFRESH_LIMIT: Duration = Duration::from_secs(2);

pub(crate) struct Session {
    pub(crate) dir: JobDir,
    token: Token,
    pub(crate) timeout: Duration,
    pub(crate) coordination: Coordination,
    /// Its group is empty outside the job.
    pub(crate) owner: LaunchId,
    pub(crate) store: OnceCell<Result<Rc<sateen_coord::Client>>>,
    pub(crate) metrics: Metrics,
    map: RefCell<Option<Rc<ShardMap>>>,
    /// Of the map when this step's pushes began to be staged.
    step_epoch: Cell<Epoch>,
    /// By address.
    links: RefCell<HashMap<String, Rc<Link>>>,
    master: RefCell<Option<Rc<MasterStub>>>,
}

struct Link {
    stub: Mutex<Option<ServerStub>>,
    window: Semaphore,
}

/// The state of one operation's retries.
#[derive(Default)]
struct Attempts {
    pause: Duration,
    last_failure: Option<String>,
}

impl Attempts {
    /// `None` if the call should be made again.
    fn judge<T>(&mut self, outcome: std::result::Result<T, CallError>) -> Result<Option<T>> {
        match outcome {
            Ok(value) => return Ok(Some(value)),
            Err(CallError::Lost(_) | CallError::Refused(Refusal::StaleMap)) => {}
            Err(CallError::Refused(refusal)) => return Err(Error::refused(refusal)),
        }
        self.last_failure = outcome.err().map(|error| error.to_string());
        Ok(None)
    }

    async fn pause(&mut self) {
        self.pause = (self.pause * 2).clamp(FIRST_PAUSE, LONGEST_PAUSE);
        sleep(self.pause).await;
    }
}

impl Session {
    pub(crate) async fn join(
        dir: JobDir,
        instance: Option<(&str, u32)>,
    ) -> Result<(Self, Welcome)> {
        let (token, stored) =
            (dir.token().map_err(Error::io)?, dir.stored_job().map_err(Error::io)?);
        let (map, step_epoch, links, master, owner, store, metrics) = Default::default();
        let (timeout, coordination) = (stored.job.timeout, stored.job.coordination);
        let mut session = Self {
            dir,
            token,
            timeout,
            coordination,
            owner,
            store,
            metrics,
            map,
            step_epoch,
            links,
            master,
        };
        let welcome = session.ask_master(async |master| master.join(instance).await).await?;
        if let Some((group, instance)) = instance {
            session.owner =
                LaunchId { id: ContainerId::new(group, instance), launch: welcome.launch };
        }
        session.map.replace(welcome.map.clone().map(Rc::new));
        session.step_epoch.set(welcome.map.as_ref().map(ShardMap::epoch).unwrap_or_default());
        Ok((session, welcome))
    }

    async fn limited<T>(
        &self,
        awaited: &str,
        work: impl AsyncFnOnce(&mut Attempts) -> Result<T>,
    ) -> Result<T> {
        let mut attempts = Attempts::default();
        timeout(self.timeout, work(&mut attempts)).await.unwrap_or_else(|_| {
            let last = attempts
                .last_failure
                .map(|failure| format!("; last, {failure}"))
                .unwrap_or_default();
            let limit = self.timeout;
            Err(Error::TimedOut(format!(
                "waited {limit:?} (`training.timeout`) for {awaited}{last}"
            )))
        })
    }

    /// Calls the master until it answers.
    pub(crate) async fn ask_master<T>(
        &self,
        call: impl AsyncFn(&MasterStub) -> std::result::Result<T, CallError>,
    ) -> Result<T> {
        self.limited("the master", async |attempts| self.retry_master(attempts, call).await).await
    }

    /// As [`Self::ask_master`], without a time limit.
    pub(crate) async fn await_master<T>(
        &self,
        call: impl AsyncFn(&MasterStub) -> std::result::Result<T, CallError>,
    ) -> Result<T> {
        self.retry_master(&mut Attempts::default(), call).await
    }

    async fn retry_master<T>(
        &self,
        attempts: &mut Attempts,
        call: impl AsyncFn(&MasterStub) -> std::result::Result<T, CallError>,
    ) -> Result<T> {
        loop {
            match attempts.judge(self.on_master(&call).await)? {
                Some(answer) => return Ok(answer),
                None => attempts.pause().await,
            }
        }
    }

    /// One attempt.
    pub(crate) async fn on_master<T>(
        &self,
        call: impl AsyncFnOnce(&MasterStub) -> std::result::Result<T, CallError>,
    ) -> std::result::Result<T, CallError> {
        let known = self.master.borrow().clone();
        let master = match known {
            Some(master) => master,
            None => {
                let new = Rc::new(MasterStub::connect(&self.dir).await?);
                // Another call may have connected meanwhile, and calls keep their order on one.
                self.master.borrow_mut().get_or_insert(new).clone()
            }
        };
        let outcome = call(&master).await;
        if let Err(CallError::Lost(_)) = outcome {
            self.master.borrow_mut().take_if(|current| Rc::ptr_eq(current, &master));
        }
        outcome
    }

    fn map(&self) -> Result<Rc<ShardMap>> {
        self.map.borrow().clone().ok_or_else(Error::no_servers)
    }

    /// Before a retry: the servers may have changed, or the job may have ended.
    async fn recover(&self, attempts: &mut Attempts) -> Result<()> {
        attempts.pause().await;
        let refresh = self.on_master(async |master| master.shard_map().await);
        match timeout(REFRESH_LIMIT, refresh).await {
            Ok(Ok(map)) if map.epoch() >= self.map()?.epoch() => {
                self.links.borrow_mut().retain(|address, _| map.addresses().contains(address));
                self.map.replace(Some(Rc::new(map)));
            }
            Ok(Err(CallError::Refused(refusal))) => return Err(Error::refused(refusal)),
            _ => {}
        }
        Ok(())
    }

    fn link(&self, address: &str) -> Rc<Link> {
        let new = || Rc::new(Link { stub: Mutex::new(None), window: Semaphore::new(WINDOW_BYTES) });
        self.links.borrow_mut().entry(address.to_owned()).or_insert_with(new).clone()
    }

    /// One attempt.
    async fn on_server<T>(
        &self,
        address: &str,
        call: impl AsyncFnOnce(&ServerStub) -> std::result::Result<T, CallError>,
    ) -> std::result::Result<T, CallError> {
        let link = self.link(address);
        let stub = match &mut *link.stub.lock().await {
            Some(stub) => stub.clone(),
            none => none.insert(ServerStub::connect(address, &self.token).await?).clone(),
        };
        let outcome = call(&stub).await;
        if let Err(CallError::Lost(reason)) = outcome {
            link.stub.lock().await.take_if(|current| current.shares_connection_with(&stub));
            return Err(CallError::Lost(format!(
                "the server at {address} did not answer: {reason}"
            )));
        }
        outcome
    }

    /// Calls the first `most` servers, all at once, until all have answered in one round.
    pub(crate) async fn broadcast<T>(
        &self,
        awaited: &str,
        most: usize,
        call: impl AsyncFn(&ServerStub, Epoch) -> std::result::Result<T, CallError>,
    ) -> Result<Vec<T>> {
        self.limited(awaited, async |attempts| loop {
            let map = self.map()?;
            let ask = |address: &'_ String| {
                let (address, call, epoch) = (address.clone(), &call, map.epoch());
                async move { self.on_server(&address, async |stub| call(stub, epoch).await).await }
            };
            // The first failure ends the round: a server that holds an `end` may be waiting for a
            // trainer that is itself waiting on the server which this one failed to reach.
            let round = futures::future::try_join_all(map.addresses().iter().take(most).map(ask)).await;
            match attempts.judge(round)? {
                Some(answers) => return Ok(answers),
                None => self.recover(attempts).await?,
            }
        })
        .await
    }

    pub(crate) async fn push(&self, Push { parameter, parts, stamp }: &Push) -> Result<()> {
        let call =
            async |server: &ServerStub, parcel: &Parcel<&Part>| server.push(parcel, *stamp).await;
        self.scatter(parameter, parts, call, |_, ()| ()).await
    }

    /// Ends a step on all servers. If the shard map has changed since the step began, its pushes
    /// are first staged again, because a shard's new owner may lack them.
    pub(crate) async fn end(
        &self,
        trainer: Trainer,
        progress: &Progress,
        staged: &[Arc<Push>],
    ) -> Result<()> {
        loop {
            let began = self.step_epoch.get();
            let call = async |server: &ServerStub, epoch| match epoch == began {
                true => server.end(epoch, trainer, progress).await.map(|()| true),
                false => Ok(false),
            };
            let ended = self.broadcast("the other trainers to end their step", ALL_SERVERS, call);
            if !ended.await?.contains(&false) {
                return Ok(());
            }
            self.step_epoch.set(self.map()?.epoch());
            for push in staged {
                self.push(push).await?;
            }
        }
    }

    /// Sends each of `parts` to its shard's owner until it is answered. `done` gets each message's
    /// answer, with the places in `parts` that it is for.
    pub(crate) async fn scatter<T>(
        &self,
        parameter: &Parameter,
        parts: &[Part],
        call: impl AsyncFn(&ServerStub, &Parcel<&Part>) -> std::result::Result<T, CallError>,
        mut done: impl FnMut(Vec<usize>, T),
    ) -> Result<()> {
        let mut pending: Vec<usize> = (0..parts.len()).collect();
        self.limited("the servers", async |attempts| {
            loop {
                let map = self.map()?;
                let send = async |Message { owner, places, bytes }| {
                    let address = &map.addresses()[owner.0 as usize];
                    let link = self.link(address);
                    let bytes = bytes.clamp(LEAST_MESSAGE_BYTES, MESSAGE_BYTES);
                    let _turn = link.window.acquire_many(bytes as u32).await;
                    let parts = places.iter().map(|&place| &parts[place]).collect();
                    let parcel = Parcel { epoch: map.epoch(), parameter: parameter.id(), parts };
                    (self.on_server(address, async |stub| call(stub, &parcel).await).await, places)
                };
                let messages = messages(&map, parameter, parts, pending.drain(..));
                let mut answers: FuturesUnordered<_> = messages.into_iter().map(send).collect();
                while let Some((outcome, places)) = answers.next().await {
                    match attempts.judge(outcome)? {
                        Some(answer) => done(places, answer),
                        None => pending.extend(places),
                    }
                }
                if pending.is_empty() {
                    return Ok(());
                }
                self.recover(attempts).await?;
            }
        })
        .await
    }
}

struct Message {
    owner: ServerId,
    /// Of its parts.
    places: Vec<usize>,
    bytes: usize,
}

/// Packs the parts at `places` into messages, each for one server.
fn messages(
    map: &ShardMap,
    parameter: &Parameter,
    parts: &[Part],
    places: impl Iterator<Item = usize>,
) -> Vec<Message> {
    let mut messages: Vec<Message> = Vec::new();
    // The place of each server's latest message.
    let mut open: BTreeMap<ServerId, usize> = BTreeMap::new();
    for place in places {
        let Part { shard, keys, .. } = &parts[place];
        let owner = map.owners()[shard.0 as usize];
        let bytes = size_of_val(&keys[..]) + parameter.values_of(keys) * size_of::<f32>();
        match open.get(&owner).map(|&at| &mut messages[at]).filter(|it| it.bytes < MESSAGE_BYTES) {
            Some(message) => {
                message.places.push(place);
                message.bytes += bytes;
            }
            None => {
                open.insert(owner, messages.len());
                messages.push(Message { owner, places: vec![place], bytes });
            }
        }
    }
    messages
}
