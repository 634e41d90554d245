//! The network thread's state: connections, time limits and retries.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Instant;

use sateen_job_folder::JobDir;
use sateen_model::{ContainerId, LaunchId, Parameter, Refusal, Reply, Request, ServerId, ShardId};
use sateen_wire::{Attempts, CallError, MasterStub, Router, Welcome};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::{Error, Result};

/// The bytes that each server takes in a push without a reservation, and when it said so.
pub(crate) type Allowances = RefCell<BTreeMap<ServerId, (u64, Instant)>>;

#[derive(Default)]
pub(crate) struct Metrics {
    /// Values not yet stored durably, which a new master might not have.
    pub(crate) unstored: RefCell<BTreeMap<String, f64>>,
    pub(crate) has_unstored: Notify,
    /// Whether the master left a report unanswered. Later reports then do not wait for it.
    pub(crate) is_silent: Cell<bool>,
}

pub(crate) struct Session {
    pub(crate) dir: JobDir,
    pub(crate) job: sateen_spec::Job,
    /// This container's launch. Its group is empty outside the job.
    pub(crate) owner: LaunchId,
    pub(crate) store: OnceCell<Result<Rc<sateen_coord::Client>>>,
    pub(crate) metrics: Metrics,
    pub(crate) router: Router,
    pub(crate) allowances: Allowances,
    master: RefCell<Option<Rc<MasterStub>>>,
}

impl Session {
    pub(crate) async fn join(
        dir: JobDir,
        job: sateen_spec::Job,
        instance: Option<(&str, u32)>,
    ) -> Result<(Self, Welcome)> {
        let credentials = dir.credentials().map_err(Error::io)?;
        let router = Router::new(credentials, Refusal::Invalid(Error::no_servers().to_string()));
        let mut session = Self {
            dir,
            job,
            owner: Default::default(),
            store: Default::default(),
            metrics: Default::default(),
            router,
            allowances: Default::default(),
            master: Default::default(),
        };
        let welcome = session.ask_master(async |master| master.join(instance).await).await?;
        if let Some((group, instance)) = instance {
            session.owner =
                LaunchId { id: ContainerId::new(group, instance), launch: welcome.launch };
        }
        welcome.map.iter().for_each(|map| session.router.offer(map.clone()));
        Ok((session, welcome))
    }

    pub(crate) async fn limited<T>(
        &self,
        awaited: &str,
        work: impl AsyncFnOnce(&mut Attempts) -> std::result::Result<T, Refusal>,
    ) -> Result<T> {
        let mut attempts = Attempts::default();
        let outcome = timeout(self.job.timeout, work(&mut attempts)).await;
        outcome.map(|outcome| outcome.map_err(Error::refused)).unwrap_or_else(|_| {
            let last = attempts
                .last_failure
                .map(|failure| format!("; last, {failure}"))
                .unwrap_or_default();
            let limit = self.job.timeout;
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
        self.retry_master(&mut Attempts::default(), call).await.map_err(Error::refused)
    }

    async fn retry_master<T>(
        &self,
        attempts: &mut Attempts,
        call: impl AsyncFn(&MasterStub) -> std::result::Result<T, CallError>,
    ) -> std::result::Result<T, Refusal> {
        loop {
            match attempts.judge(self.on_master(&call).await)? {
                Some(answer) => return Ok(answer),
                None => sleep(attempts.pause()).await,
            }
        }
    }

    /// Calls the master once, connecting first if necessary.
    pub(crate) async fn on_master<T>(
        &self,
        call: impl AsyncFnOnce(&MasterStub) -> std::result::Result<T, CallError>,
    ) -> std::result::Result<T, CallError> {
        let known = self.master.borrow().clone();
        let master = match known {
            Some(master) => master,
            None => {
                let new = Rc::new(MasterStub::connect(&self.dir).await?);
                // Another call may have connected meanwhile. Share one, to keep calls in order.
                self.master.borrow_mut().get_or_insert(new).clone()
            }
        };
        let outcome = call(&master).await;
        if let Err(CallError::Lost(_)) = outcome {
            self.master.borrow_mut().take_if(|current| Rc::ptr_eq(current, &master));
        }
        outcome
    }

    /// Follows the master's shard maps, as a paused server never says that it has been replaced.
    pub(crate) async fn follow_maps(&self) {
        while let Ok(known) = self.router.map() {
            let later = async |master: &MasterStub| master.shard_map(known.epoch()).await;
            match self.retry_master(&mut Attempts::default(), later).await {
                Ok(map) => self.router.offer(map),
                Err(refusal) => self.router.abandon(refusal),
            }
        }
    }

    pub(crate) async fn ask(&self, awaited: &str, request: &Request) -> Result<Reply> {
        self.limited(awaited, async |attempts| self.router.ask(attempts, request).await).await
    }

    /// Declares the parameter on every shard. Returns the number of its stored rows or slices.
    pub(crate) async fn declare(&self, parameter: &Parameter) -> Result<u64> {
        let declare = async |owner, shards: &[ShardId]| {
            self.router.call(owner, async |server| server.declare(parameter, shards).await).await
        };
        self.limited("the servers", async |attempts| {
            let mut shards = self.router.map()?.sharding().shards();
            // One shard first, so that of two clashing declarations, one wins on all.
            let first = self.router.on_owners(attempts, shards.next(), &declare).await?;
            let others = self.router.on_owners(attempts, shards, &declare).await?;
            Ok(first.iter().chain(&others).sum())
        })
        .await
    }
}
