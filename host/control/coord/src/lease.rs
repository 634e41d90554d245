//! The lease on one session with the store: the time until which the session cannot have expired.

use std::sync::{Arc, Mutex, PoisonError};
use std::time::Duration;

use sateen_model::store::{Aspect, Conflict, Creation, Found, Mark, Op, StoreError, split_path};
use tokio::sync::watch;
use tokio::time::{Instant, sleep};

use crate::{Result, Session};

/// The number of renewals within one time-out, so that a few can be late.
const RENEWALS: u32 = 4;
/// The pause before a lost call is retried.
pub(crate) const PAUSE: Duration = Duration::from_millis(50);

/// A value, and the state of the store that it was read in.
#[derive(Clone, Debug)]
pub struct Seen<T> {
    pub value: T,
    pub(crate) mark: Mark,
}

/// Whether a commit's outcome is known. A conflict counts as known, and is not an error here.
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

/// The time until which a session cannot have expired. Any thread can read it.
#[derive(Clone, Debug)]
pub(crate) struct Deadline(Arc<Mutex<Instant>>);

impl Deadline {
    pub(crate) fn is_running(&self) -> bool {
        Instant::now() < *self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn set(&self, end: Instant) {
        *self.0.lock().unwrap_or_else(PoisonError::into_inner) = end;
    }
}

/// One session and its term. Once it has ended, all calls fail with [`StoreError::Expired`].
pub(crate) struct Lease {
    pub(crate) session: Box<dyn Session>,
    pub(crate) deadline: Deadline,
    pub(crate) ended: watch::Sender<bool>,
}

impl Lease {
    pub(crate) fn new(session: Box<dyn Session>, asked: Instant) -> Self {
        let deadline = Deadline(Arc::new(Mutex::new(Self::deadline_from(asked, &*session))));
        Self { session, deadline, ended: watch::Sender::new(false) }
    }

    /// The end of a term, which is shorter than the time-out, because a partitioned ZooKeeper
    /// follower may not have told its leader of the last renewal.
    fn deadline_from(asked: Instant, session: &dyn Session) -> Instant {
        asked + session.timeout() * 2 / 3
    }

    pub(crate) fn owns(&self, found: &Found) -> bool {
        found.stat.session == Some(self.session.id())
    }

    pub(crate) fn end(&self) {
        self.deadline.set(Instant::now());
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

    pub(crate) async fn renew(&self) -> Result<()> {
        let asked = Instant::now();
        self.call(self.session.renew()).await?;
        self.deadline.set(Self::deadline_from(asked, &*self.session));
        Ok(())
    }

    pub(crate) async fn renew_until_expired(&self) {
        let interval = self.session.timeout() / RENEWALS;
        let mut pause = if self.deadline.is_running() { interval } else { Duration::ZERO };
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

    /// Tries to create an entry, or else the first of its parent folders that is missing. The
    /// caller must read to learn whether the entry exists, which covers a lost answer too.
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
