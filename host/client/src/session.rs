//! The network thread's state: connections, time limits and retries.

use std::cell::{Cell, OnceCell, RefCell};
use std::collections::BTreeMap;
use std::rc::Rc;
use std::sync::Arc;

use sateen_coord::Presence;
use sateen_model::{Applicant, ContainerId, LaunchId, Reading, Refusal};
use sateen_spec::Terms;
use sateen_wire::{Attempts, CallError, Maps, MasterStub, Way, Welcome};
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

/// As whom a process joins.
pub(crate) enum Role {
    Outsider,
    Container(ContainerId),
    Attached(ContainerId, Applicant),
}

impl Role {
    pub(crate) fn id(&self) -> Option<&ContainerId> {
        match self {
            Self::Outsider => None,
            Self::Container(id) | Self::Attached(id, _) => Some(id),
        }
    }
}

/// All that joining a job takes.
pub(crate) struct Entry {
    pub(crate) way: Way,
    pub(crate) terms: Terms,
    pub(crate) role: Role,
    pub(crate) maps: Arc<Maps>,
}

pub(crate) struct Session {
    pub(crate) way: Way,
    pub(crate) job: Terms,
    /// This container's launch. Its group is empty outside the job.
    pub(crate) owner: LaunchId,
    pub(crate) is_attached: bool,
    /// The store's client, with this container's live entry.
    pub(crate) store: OnceCell<Result<(Rc<sateen_coord::Client>, Option<Presence>)>>,
    pub(crate) metrics: Metrics,
    pub(crate) maps: Arc<Maps>,
    master: RefCell<Option<Rc<MasterStub>>>,
}

impl Session {
    pub(crate) async fn join(Entry { way, terms, role, maps }: Entry) -> Result<(Self, Welcome)> {
        let mut session = Self {
            way,
            job: terms,
            owner: Default::default(),
            is_attached: matches!(role, Role::Attached(..)),
            store: Default::default(),
            metrics: Default::default(),
            maps,
            master: Default::default(),
        };
        let join = async |master: &MasterStub| match &role {
            Role::Attached(id, applicant) => master.attach(id, applicant).await,
            _ => master.join(role.id().map(|id| (id.group.as_str(), id.instance))).await,
        };
        let welcome = session.ask_master(join).await?;
        if let Some(id) = role.id() {
            session.owner = LaunchId { id: id.clone(), launch: welcome.launch };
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
                let new = Rc::new(MasterStub::connect_by(&self.way).await?);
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

    /// A reading that no master hears is left out.
    pub(crate) async fn tell_reading(&self, reading: Reading) {
        let _ = self.on_master(async |master| master.read(&self.owner, reading).await).await;
    }

    /// Follows the master's shard maps, as a paused server never says that it has been replaced.
    pub(crate) async fn follow_maps(&self) {
        while let Ok(known) = self.maps.map() {
            let later =
                async |master: &MasterStub| master.shard_map(&self.owner, known.epoch()).await;
            match self.retry_master(&mut Attempts::default(), later).await {
                Ok(map) => self.maps.offer(map),
                Err(refusal) => self.maps.abandon(refusal),
            }
        }
    }
}
