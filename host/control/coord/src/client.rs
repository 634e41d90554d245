//! One process's use of the store: a session that is renewed, and replaced when it expires.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use sateen_model::LaunchId;
use sateen_model::store::{
    Aspect, Found, Mark, Op, StoreError, check_commit, check_path, split_path,
};
use tokio::sync::{Semaphore, watch};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use crate::claim::Claim;
use crate::lease::{Lease, PAUSE, is_known};
use crate::{Backend, Result, Seen};

/// The most announcements, candidacies and locks of one client. Each keeps one call waiting.
const MAX_HELD: usize = 128;

/// A client of the store. Reads wait for the store to be reached, and are retried until they are
/// answered, so the caller must set a time limit.
pub struct Client {
    pub(crate) owner: LaunchId,
    /// The locks that each thread holds or waits for.
    pub(crate) locks: RefCell<HashMap<(String, ThreadId), Weak<Claim>>>,
    pub(crate) room: Arc<Semaphore>,
    /// The current session's lease, or `None` between sessions. An error is final.
    current: watch::Sender<Option<Result<Rc<Lease>>>>,
    trouble: RefCell<Option<String>>,
}

impl Client {
    /// Starts a client, whose session opens in the background. Its recipes' entries name `owner`.
    pub fn start(backend: impl Backend, owner: LaunchId) -> Rc<Self> {
        let room = Arc::new(Semaphore::new(MAX_HELD));
        let client = Rc::new(Self {
            owner,
            locks: Default::default(),
            room,
            current: Default::default(),
            trouble: Default::default(),
        });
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

    /// Why the last attempt to open a session failed, if there is no session.
    pub fn trouble(&self) -> Option<String> {
        self.trouble.borrow().clone()
    }

    /// Releases all that the client holds, and fails every later call with `why`.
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

    /// Reads an entry. With `seen`, first waits until the entry has changed since that read.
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

    /// The names of an entry's children. A missing entry has none.
    pub async fn children(&self, path: &str) -> Result<Vec<String>> {
        Ok(self.look(path, Aspect::Children, None).await?.into_children())
    }

    /// Carries out all of `ops` or none, and returns the paths that it created. Never retries.
    pub async fn commit(&self, ops: &[Op]) -> Result<Vec<String>> {
        check_commit(ops)?;
        if ops.is_empty() {
            return Ok(Vec::new());
        }
        loop {
            let lease = self.lease().await?;
            // After a pause, renews first, so that an expiry does not leave the commit in doubt.
            if lease.deadline.is_running() || lease.renew().await.is_ok() {
                return lease.commit(ops).await;
            }
            sleep(PAUSE).await;
        }
    }

    /// Deletes a recipe's entry, and then its folder, unless that has other entries.
    pub async fn discard(&self, path: &str) -> Result<()> {
        for path in [path].into_iter().chain(split_path(path).map(|(folder, _)| folder)) {
            while !is_known(self.commit(&[Op::delete(path, None)]).await)? {}
        }
        Ok(())
    }
}
