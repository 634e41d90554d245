//! Elections and locks. Both are a line of ephemeral, sequential entries, whose first one holds.
//!
//! Each in line watches only the one before it, so a release wakes one process. A holder's fencing
//! number is the revision that created its entry, which is above that of every earlier holder.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::ThreadId;
use std::time::Duration;

use sateen_model::LaunchId;
use sateen_model::store::{Aspect, Creation, Op, StoreError};
use tokio::sync::watch;
use tokio::task::spawn_local;
use tokio::time::timeout;

use crate::client::{Lease, Term, is_known};
use crate::names::{ELECTIONS, LOCKS, folder, fresh_name, owner_of};
use crate::{Client, Result, Seen};

/// A holder whose session is in doubt is told of no renewal, so it looks this often.
const DOUBT_POLL: Duration = Duration::from_millis(50);

/// The locks that each thread holds or waits for.
pub(crate) type Locks = RefCell<HashMap<(String, ThreadId), Weak<Claim>>>;

/// Proof of one tenure of a lock or a leadership.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fence {
    number: u64,
    path: String,
}

impl Fence {
    /// Higher than that of every earlier holder. Pass it to whatever the holder writes to, which
    /// should refuse a number below the highest that it has seen.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Makes a commit to the store fail once this tenure is over.
    pub fn check(&self) -> Op {
        Op::check(&self.path, None)
    }
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leader {
    pub owner: LaunchId,
    pub fence: u64,
}

#[derive(Debug)]
enum Standing {
    Entering,
    Behind,
    First(Fence, Term),
    /// A lock that was lost, or a client that has failed.
    Over(StoreError),
}

/// A place in a line, which is given up when this is dropped. Any thread can hold it.
#[derive(Debug)]
pub struct Claim {
    standing: watch::Receiver<Standing>,
    wanted: watch::Sender<()>,
    /// Whether it has given out a fence. It is used only under the lock of `standing`.
    has_held: Arc<AtomicBool>,
}

impl Claim {
    /// `None` unless it is certain that nobody else holds.
    pub fn fence(&self) -> Option<Fence> {
        match &*self.standing.borrow() {
            Standing::First(fence, term) if term.is_running() => Some(self.hold(fence)),
            _ => None,
        }
    }

    fn hold(&self, fence: &Fence) -> Fence {
        self.has_held.store(true, Ordering::Relaxed);
        fence.clone()
    }

    /// Returns once it is known where in the line it stands.
    pub async fn entered(&self) -> Result<()> {
        let mut standing = self.standing.clone();
        match standing.wait_for(|it| !matches!(it, Standing::Entering)).await.as_deref() {
            Ok(Standing::Over(error)) => Err(error.clone()),
            Ok(_) => Ok(()),
            Err(_) => Err(StoreError::Expired),
        }
    }

    /// Returns once it holds.
    pub async fn won(&self) -> Result<Fence> {
        let mut standing = self.standing.clone();
        loop {
            let patience = match &*standing.borrow_and_update() {
                Standing::First(fence, term) if term.is_running() => return Ok(self.hold(fence)),
                Standing::First(..) => DOUBT_POLL,
                Standing::Over(error) => return Err(error.clone()),
                Standing::Entering | Standing::Behind => Duration::MAX,
            };
            if let Ok(Err(_)) = timeout(patience, standing.changed()).await {
                return Err(StoreError::Expired);
            }
        }
    }

    /// Returns once this tenure is over for certain.
    pub async fn lost(&self, tenure: &Fence) {
        let is_over = |it: &Standing| !matches!(it, Standing::First(fence, _) if fence == tenure);
        drop(self.standing.clone().wait_for(is_over).await);
    }

    /// Returns once the next in line can go on.
    pub async fn leave(self) {
        let Self { mut standing, wanted, .. } = self;
        drop(wanted);
        while standing.changed().await.is_ok() {}
    }
}

impl Client {
    /// Stands for election. After losing its place, it joins the end of the line again.
    pub fn campaign(self: &Rc<Self>, election: &str) -> Result<Claim> {
        self.enter(folder(ELECTIONS, election)?, true)
    }

    /// Joins the line for a lock, or shares the place that `thread` has there. Once a lock that was
    /// held is lost, it stays so for all who share it.
    pub fn lock(self: &Rc<Self>, name: &str, thread: ThreadId) -> Result<Arc<Claim>> {
        let (key, mut locks) = ((folder(LOCKS, name)?, thread), self.locks.borrow_mut());
        locks.retain(|_, claim| claim.strong_count() > 0);
        if let Some(claim) = locks.get(&key).and_then(Weak::upgrade) {
            return Ok(claim);
        }
        let claim = Arc::new(self.enter(key.0.clone(), false)?);
        locks.insert(key, Arc::downgrade(&claim));
        Ok(claim)
    }

    /// The leader first, and then its successors.
    pub async fn candidates(&self, election: &str) -> Result<Vec<LaunchId>> {
        let line = in_order(self.children(&folder(ELECTIONS, election)?).await?);
        Ok(line.iter().filter_map(|name| owner_of(name)).collect())
    }

    /// With `seen`, it waits until the leader is another.
    pub async fn leader(
        &self,
        election: &str,
        seen: Option<&Seen<Option<Leader>>>,
    ) -> Result<Seen<Option<Leader>>> {
        let (folder, mut after) = (folder(ELECTIONS, election)?, seen.map(|seen| seen.mark));
        loop {
            let line = self.look(&folder, Aspect::Children, after).await?;
            let mark = *after.insert(line.mark);
            let value = match in_order(line.into_children()).first() {
                None => None,
                Some(first) => match self.get(&format!("{folder}/{first}")).await? {
                    Some(found) => {
                        owner_of(first).map(|owner| Leader { owner, fence: found.stat.created })
                    }
                    None => continue,
                },
            };
            if seen.is_none_or(|seen| seen.value != value) {
                return Ok(Seen { value, mark });
            }
        }
    }

    fn enter(self: &Rc<Self>, folder: String, again: bool) -> Result<Claim> {
        let (client, room) = (self.clone(), self.make_room()?);
        let (standing, seen) = watch::channel(Standing::Entering);
        let (wanted, mut is_wanted) = watch::channel(());
        let (prefix, has_held) =
            (format!("{}@", fresh_name(&self.owner)), Arc::<AtomicBool>::default());
        let place = Place { folder, prefix, standing, has_held: has_held.clone() };
        spawn_local(async move {
            tokio::select! {
                error = place.keep(&client, again) => drop(place.standing.send_replace(Standing::Over(error))),
                _ = is_wanted.changed() => {}
            }
            // It fails only if the client is closed, which ends the entry too.
            let _ = place.vacate(&client).await;
            drop(room);
        });
        Ok(Claim { standing: seen, wanted, has_held })
    }
}

fn in_order(mut names: Vec<String>) -> Vec<String> {
    names.sort_by_cached_key(|name| name.rsplit('@').next().and_then(|it| it.parse::<u64>().ok()));
    names
}

struct Place {
    folder: String,
    /// Its entry's name, without the sequence number.
    prefix: String,
    standing: watch::Sender<Standing>,
    has_held: Arc<AtomicBool>,
}

impl Place {
    fn path(&self, name: &str) -> String {
        format!("{}/{name}", self.folder)
    }

    async fn keep(&self, client: &Client, again: bool) -> StoreError {
        loop {
            let stood = async { self.stand(&*client.lease().await?).await };
            match stood.await {
                Ok(()) | Err(StoreError::Expired) => {}
                Err(error) => return error,
            }
            // A waiter that was paused can get its turn and lose it, without ever having held.
            let mut is_lost = false;
            self.standing.send_if_modified(|standing| {
                is_lost = !again && self.has_held.load(Ordering::Relaxed);
                let goes_behind = !is_lost && matches!(standing, Standing::First(..));
                if goes_behind {
                    *standing = Standing::Behind;
                }
                goes_behind
            });
            if is_lost {
                return StoreError::Failed("the lock was lost while it was held".into());
            }
        }
    }

    /// Returns when it has been first, and its entry is gone.
    async fn stand(&self, lease: &Lease) -> Result<()> {
        loop {
            let line =
                in_order(lease.read(&self.folder, Aspect::Children, None).await?.into_children());
            let Some(place) = line.iter().position(|name| name.starts_with(&self.prefix)) else {
                lease
                    .try_create(&self.path(&self.prefix), &[], Creation::EphemeralSequential)
                    .await?;
                continue;
            };
            let path = self.path(&line[place]);
            let mut own = lease.read(&path, Aspect::Data, None).await?;
            match (&own.value, place.checked_sub(1)) {
                (None, _) => {}
                // A session that this client has given up can live on in the store for a while.
                (Some(found), _) if !lease.owns(found) => {
                    is_known(lease.commit(&[Op::delete(&path, None)]).await)?;
                }
                (Some(_), Some(before)) => {
                    self.standing.send_replace(Standing::Behind);
                    let path = self.path(&line[before]);
                    let before = lease.read(&path, Aspect::Data, None).await?;
                    if before.value.is_some() {
                        lease.read(&path, Aspect::Data, Some(before.mark)).await?;
                    }
                }
                (Some(found), None) => {
                    let fence = Fence { number: found.stat.created, path: path.clone() };
                    self.standing.send_replace(Standing::First(fence, lease.term.clone()));
                    while own.value.is_some() {
                        own = lease.read(&path, Aspect::Data, Some(own.mark)).await?;
                    }
                    return Ok(());
                }
            }
        }
    }

    async fn vacate(&self, client: &Client) -> Result<()> {
        for name in client.children(&self.folder).await? {
            if name.starts_with(&self.prefix) {
                client.discard(&self.path(&name)).await?;
            }
        }
        Ok(())
    }
}
