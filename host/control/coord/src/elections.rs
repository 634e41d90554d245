//! Elections and locks. Each is a queue of ephemeral, sequential entries, and the first one wins.
//!
//! Each waiter watches only the entry before its own, so a release wakes one process. A holder's
//! fencing number is the revision that created its entry, which is above every earlier holder's.

use std::rc::Rc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};
use std::thread::ThreadId;

use sateen_model::LaunchId;
use sateen_model::store::{Aspect, Creation, Op, StoreError};
use tokio::sync::watch;
use tokio::task::spawn_local;

use crate::claim::{Claim, Fence, Rank};
use crate::lease::{Lease, is_known};
use crate::names::{ELECTIONS, LOCKS, folder, fresh_name, owner_of};
use crate::{Client, Result, Seen};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Leader {
    pub owner: LaunchId,
    pub fence: u64,
}

impl Client {
    /// Stands for election. A candidate that loses its place rejoins at the end of the queue.
    pub fn campaign(self: &Rc<Self>, election: &str) -> Result<Claim> {
        self.enter(folder(ELECTIONS, election)?, true)
    }

    /// Joins the queue for a lock, or shares the claim that `thread` has on it already. Once a held
    /// lock is lost, it stays lost for all who share the claim.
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

    /// An election's candidates: the leader first, and then its successors in order.
    pub async fn candidates(&self, election: &str) -> Result<Vec<LaunchId>> {
        let queue = in_order(self.children(&folder(ELECTIONS, election)?).await?);
        Ok(queue.iter().filter_map(|name| owner_of(name)).collect())
    }

    /// An election's leader. With `seen`, waits until the leader has changed.
    pub async fn leader(
        &self,
        election: &str,
        seen: Option<&Seen<Option<Leader>>>,
    ) -> Result<Seen<Option<Leader>>> {
        let (folder, mut after) = (folder(ELECTIONS, election)?, seen.map(|seen| seen.mark));
        loop {
            let queue = self.look(&folder, Aspect::Children, after).await?;
            let mark = *after.insert(queue.mark);
            let value = match in_order(queue.into_children()).first() {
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
        let (rank, seen) = watch::channel(Rank::Entering);
        let (wanted, mut is_wanted) = watch::channel(());
        let (prefix, has_held) =
            (format!("{}@", fresh_name(&self.owner)), Arc::<AtomicBool>::default());
        let place = Place { folder, prefix, rank, has_held: has_held.clone() };
        spawn_local(async move {
            tokio::select! {
                error = place.keep(&client, again) => drop(place.rank.send_replace(Rank::Over(error))),
                _ = is_wanted.changed() => {}
            }
            // This fails only if the client is closed, which removes the entry too.
            let _ = place.vacate(&client).await;
            drop(room);
        });
        Ok(Claim { rank: seen, wanted, has_held })
    }
}

fn in_order(mut names: Vec<String>) -> Vec<String> {
    names.sort_by_cached_key(|name| name.rsplit('@').next().and_then(|it| it.parse::<u64>().ok()));
    names
}

struct Place {
    folder: String,
    /// The name of this place's entry, without the sequence number.
    prefix: String,
    rank: watch::Sender<Rank>,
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
            self.rank.send_if_modified(|rank| {
                is_lost = !again && self.has_held.load(Ordering::Relaxed);
                let goes_behind = !is_lost && matches!(rank, Rank::First(..));
                if goes_behind {
                    *rank = Rank::Behind;
                }
                goes_behind
            });
            if is_lost {
                return StoreError::Failed("the lock was lost while it was held".into());
            }
        }
    }

    /// Waits in the queue, and returns once this place has been first and its entry is gone.
    async fn stand(&self, lease: &Lease) -> Result<()> {
        loop {
            let queue =
                in_order(lease.read(&self.folder, Aspect::Children, None).await?.into_children());
            let Some(place) = queue.iter().position(|name| name.starts_with(&self.prefix)) else {
                lease
                    .try_create(&self.path(&self.prefix), &[], Creation::EphemeralSequential)
                    .await?;
                continue;
            };
            let path = self.path(&queue[place]);
            let mut own = lease.read(&path, Aspect::Data, None).await?;
            match (&own.value, place.checked_sub(1)) {
                (None, _) => {}
                // A session that this client has given up can live on in the store for a while.
                (Some(found), _) if !lease.owns(found) => {
                    is_known(lease.commit(&[Op::delete(&path, None)]).await)?;
                }
                (Some(_), Some(before)) => {
                    self.rank.send_replace(Rank::Behind);
                    let path = self.path(&queue[before]);
                    let before = lease.read(&path, Aspect::Data, None).await?;
                    if before.value.is_some() {
                        lease.read(&path, Aspect::Data, Some(before.mark)).await?;
                    }
                }
                (Some(found), None) => {
                    let fence = Fence { number: found.stat.created, path: path.clone() };
                    self.rank.send_replace(Rank::First(fence, lease.deadline.clone()));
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
