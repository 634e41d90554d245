//! The network thread's state: connections, time limits and retries.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use sateen_job_folder::JobDir;
use sateen_model::{ContainerId, LaunchId, Refusal};
use sateen_wire::{Attempts, CallError, Maps, MasterStub, Welcome};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use crate::{Error, Result};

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
    maps: Arc<Maps>,
    master: RefCell<Option<Rc<MasterStub>>>,
}

impl Session {
    pub(crate) async fn join(
        dir: JobDir,
        job: sateen_spec::Job,
        instance: Option<(&str, u32)>,
        maps: Arc<Maps>,
    ) -> Result<(Self, Welcome)> {
        let mut session = Self {
            dir,
            job,
            owner: Default::default(),
            store: Default::default(),
            metrics: Default::default(),
            maps,
            master: Default::default(),
        };
        let welcome = session.ask_master(async |master| master.join(instance).await).await?;
        if let Some((group, instance)) = instance {
            session.owner =
                LaunchId { id: ContainerId::new(group, instance), launch: welcome.launch };
        }
        welcome.map.iter().for_each(|map| session.maps.offer(map.clone()));
        Ok((session, welcome))
    }

    /// Calls the master until it answers.
    pub(crate) async fn ask_master<T>(
        &self,
        call: impl AsyncFn(&MasterStub) -> std::result::Result<T, CallError>,
    ) -> Result<T> {
        let (mut attempts, limit) = (Attempts::default(), self.job.timeout);
        match timeout(limit, self.retry_master(&mut attempts, call)).await {
            Ok(outcome) => outcome.map_err(Error::refused),
            Err(_) => Err(Error::TimedOut(attempts.timed_out(limit, "the master"))),
        }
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
        while let Ok(known) = self.maps.map() {
            let later = async |master: &MasterStub| master.shard_map(known.epoch()).await;
            match self.retry_master(&mut Attempts::default(), later).await {
                Ok(map) => self.maps.offer(map),
                Err(refusal) => self.maps.abandon(refusal),
            }
        }
    }
}
