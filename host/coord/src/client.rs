//! One process's use of the store: a session that is renewed, and replaced when it expires.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use sateen_model::LaunchId;
use sateen_model::store::{
    Aspect, Conflict, Creation, Found, Mark, Op, StoreError, check_commit, check_path, split_path,
};
use tokio::sync::{Semaphore, watch};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use crate::line::Locks;
use crate::{Backend, Result, Session};

/// Within one time-out, so that a few can be late.
const RENEWALS: u32 = 4;
/// Before a call that was lost is made again.
const PAUSE: Duration = Duration::from_millis(50);
/// Announcements, candidacies and locks of one client. Each keeps a call waiting.
const MAX_HELD: usize = 128;

/// A value, and the state of the store that it was read in.
#[derive(Clone, Debug)]
pub struct Seen<T> {
    pub value: T,
    pub(crate) mark: Mark,
}

/// Reads wait for the store to be reached, and are repeated until they are answered. The caller
/// limits that.
pub struct Client {
    pub(crate) owner: LaunchId,
    pub(crate) locks: Locks,
    pub(crate) room: Arc<Semaphore>,
    /// `None` between sessions. An error is final.
    current: watch::Sender<Option<Result<Rc<Lease>>>>,
    trouble: RefCell<Option<String>>,
}

impl Client {
    /// Opens its first session in the background. The entries of its recipes name `owner`.
    pub fn start(backend: impl Backend, owner: LaunchId) -> Rc<Self> {
        let (locks, current, trouble) = Default::default();
        let room = Arc::new(Semaphore::new(MAX_HELD));
        let client = Rc::new(Self { owner, locks, room, current, trouble });
        let this = client.clone();
        spawn_local(async move {
            let mut current = this.current.subscribe();
            tokio::select! {
                biased;
                _ = current.wait_for(|current| matches!(current, Some(Err(_)))) => {}
                error = this.keep_a_session(backend) => drop(this.current.send_replace(Some(Err(error)))),
            }
        });
        client
    }

    async fn keep_a_session(&self, backend: impl Backend) -> StoreError {
        loop {
            let asked = Instant::now();
            match backend.open().await {
                Ok(session) => {
                    let lease = Rc::new(Lease::new(session, asked));
                    self.trouble.take();
                    self.current.send_replace(Some(Ok(lease.clone())));
                    lease.renew_until_expired().await;
                    tracing::warn!("the session with the store has expired; opening another");
                    self.current.send_replace(None);
                }
                Err(StoreError::Lost(why)) => {
                    if self.trouble.replace(Some(why.clone())).is_none() {
                        tracing::warn!("waiting for the store: {why}");
                    }
                    sleep(PAUSE).await;
                }
                Err(error) => return error,
            }
        }
    }

    /// Why there is no session, if there was an attempt.
    pub fn trouble(&self) -> Option<String> {
        self.trouble.borrow().clone()
    }

    /// Gives up all that it holds, and fails every call from now on with `why`.
    pub async fn close(&self, why: &str) {
        let closed = Some(Err(StoreError::Failed(why.into())));
        if let Some(Ok(lease)) = self.current.send_replace(closed) {
            lease.end();
            lease.session.close().await;
        }
    }

    pub(crate) async fn lease(&self) -> Result<Rc<Lease>> {
        let mut current = self.current.subscribe();
        loop {
            match &*current.borrow_and_update() {
                Some(Ok(lease)) if *lease.ended.borrow() => {}
                Some(known) => return known.clone(),
                None => {}
            }
            current.changed().await.map_err(|_| StoreError::Expired)?;
        }
    }

    pub(crate) fn make_room(&self) -> Result<tokio::sync::OwnedSemaphorePermit> {
        self.room.clone().try_acquire_owned().map_err(|_| {
            StoreError::Invalid(format!(
                "a connection can have {MAX_HELD} announcements, candidacies and locks at a time"
            ))
        })
    }

    /// With `seen`, it first waits for a change since then.
    pub async fn read(
        &self,
        path: &str,
        aspect: Aspect,
        seen: Option<&Seen<Option<Found>>>,
    ) -> Result<Seen<Option<Found>>> {
        self.look(path, aspect, seen.map(|seen| seen.mark)).await
    }

    pub(crate) async fn look(
        &self,
        path: &str,
        aspect: Aspect,
        seen: Option<Mark>,
    ) -> Result<Seen<Option<Found>>> {
        check_path(path)?;
        loop {
            match self.lease().await?.read(path, aspect, seen).await {
                Err(StoreError::Expired) => {}
                read => return read,
            }
        }
    }

    pub async fn get(&self, path: &str) -> Result<Option<Found>> {
        Ok(self.look(path, Aspect::Data, None).await?.value)
    }

    /// A missing entry has none.
    pub async fn children(&self, path: &str) -> Result<Vec<String>> {
        Ok(self.look(path, Aspect::Children, None).await?.into_children())
    }

    /// Carries out all of `ops` or none, and returns the paths that it created. It is sent once.
    pub async fn commit(&self, ops: &[Op]) -> Result<Vec<String>> {
        check_commit(ops)?;
        if ops.is_empty() {
            return Ok(Vec::new());
        }
        loop {
            let lease = self.lease().await?;
            // After a pause, it is better to learn of an expiry before the outcome is in doubt.
            if lease.term.is_running() || lease.renew().await.is_ok() {
                return lease.commit(ops).await;
            }
            sleep(PAUSE).await;
        }
    }

    /// Deletes an entry of a recipe, and then its folder, unless others are in that.
    pub async fn discard(&self, path: &str) -> Result<()> {
        for path in [path].into_iter().chain(split_path(path).map(|(folder, _)| folder)) {
            while !is_known(self.commit(&[Op::delete(path, None)]).await)? {}
        }
        Ok(())
    }
}

/// Whether a commit's outcome is known, for a caller whom a conflict does not concern.
pub(crate) fn is_known(outcome: Result<Vec<String>>) -> Result<bool> {
    match outcome {
        Ok(_) | Err(StoreError::Conflict(..)) => Ok(true),
        Err(StoreError::Lost(_) | StoreError::Expired) => Ok(false),
        Err(error) => Err(error),
    }
}

impl Seen<Option<Found>> {
    pub(crate) fn into_children(self) -> Vec<String> {
        self.value.map(|found| found.children).unwrap_or_default()
    }
}

/// Until when a session cannot have expired. Any thread can read it.
#[derive(Clone, Debug)]
pub(crate) struct Term(Arc<Mutex<Instant>>);

impl Term {
    pub(crate) fn is_running(&self) -> bool {
        Instant::now() < *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn set(&self, end: Instant) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = end;
    }
}

/// One session. Once that has ended, all its calls are [`StoreError::Expired`].
pub(crate) struct Lease {
    session: Box<dyn Session>,
    pub(crate) term: Term,
    ended: watch::Sender<bool>,
}

impl Lease {
    fn new(session: Box<dyn Session>, asked: Instant) -> Self {
        let term = Term(Arc::new(Mutex::new(Self::term_from(asked, &*session))));
        Self { session, term, ended: watch::Sender::new(false) }
    }

    /// Less than the time-out, because a ZooKeeper follower that is cut off may not have told its
    /// leader of the last renewal.
    fn term_from(asked: Instant, session: &dyn Session) -> Instant {
        asked + session.timeout() * 2 / 3
    }

    pub(crate) fn owns(&self, found: &Found) -> bool {
        found.stat.session == Some(self.session.id())
    }

    fn end(&self) {
        self.term.set(Instant::now());
        self.ended.send_replace(true);
    }

    async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let mut ended = self.ended.subscribe();
        let outcome = tokio::select! {
            biased;
            _ = ended.wait_for(|&ended| ended) => Err(StoreError::Expired),
            outcome = call => outcome,
        };
        if let Err(StoreError::Expired) = outcome {
            self.end();
        }
        outcome
    }

    async fn renew(&self) -> Result<()> {
        let asked = Instant::now();
        self.call(self.session.renew()).await?;
        self.term.set(Self::term_from(asked, &*self.session));
        Ok(())
    }

    async fn renew_until_expired(&self) {
        let interval = self.session.timeout() / RENEWALS;
        let mut pause = if self.term.is_running() { interval } else { Duration::ZERO };
        while self
            .call(async {
                sleep(pause).await;
                Ok(())
            })
            .await
            .is_ok()
        {
            pause = match self.renew().await {
                Err(StoreError::Lost(_)) => PAUSE,
                Err(_) => return self.end(),
                Ok(()) => interval,
            };
        }
    }

    pub(crate) async fn read(
        &self,
        path: &str,
        aspect: Aspect,
        seen: Option<Mark>,
    ) -> Result<Seen<Option<Found>>> {
        loop {
            match self.call(self.session.read(path, aspect, seen)).await {
                Err(StoreError::Lost(_)) => sleep(PAUSE).await,
                read => {
                    let value = read?;
                    return Ok(Seen {
                        mark: Mark::of(value.as_ref().map(|it| it.stat), aspect),
                        value,
                    });
                }
            }
        }
    }

    pub(crate) async fn commit(&self, ops: &[Op]) -> Result<Vec<String>> {
        self.call(self.session.commit(ops)).await
    }

    /// Tries to create an entry, or else the first of its folders that is missing. Only a read can
    /// tell whether it is there now, which covers a lost answer too.
    pub(crate) async fn try_create(&self, path: &str, data: &[u8], how: Creation) -> Result<()> {
        let (mut path, mut data, mut how) = (path, data, how);
        loop {
            let outcome = self.commit(&[Op::create(path, data, how)]).await;
            match (outcome, split_path(path)) {
                (Err(StoreError::Conflict(_, Conflict::Missing)), Some(("/", _))) => {
                    return Err(StoreError::Failed("the job's tree is gone from the store".into()));
                }
                (Err(StoreError::Conflict(_, Conflict::Missing)), Some((folder, _))) => {
                    (path, data, how) = (folder, &[], Creation::Persistent);
                }
                (outcome, _) => return is_known(outcome).map(drop),
            }
        }
    }
}
