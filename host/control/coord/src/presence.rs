//! An ephemeral entry that is made again in each new session, until its handle is dropped.

use std::convert::Infallible;
use std::rc::Rc;

use sateen_model::LaunchId;
use sateen_model::store::{Aspect, Creation, Op, StoreError};
use tokio::sync::watch;
use tokio::task::spawn_local;

use crate::lease::{Lease, is_known};
use crate::names::{ELECTIONS, LIVE, LOCKS, SERVICES, fresh_name, owner_of};
use crate::{Client, Result};

/// A handle whose drop removes the entry, in the background. Any thread can hold it.
pub struct Presence(watch::Receiver<Option<Result<()>>>, watch::Sender<()>);

impl Presence {
    /// Returns once the entry has been made.
    pub(crate) async fn made(mut self) -> Result<Self> {
        let first = self.0.wait_for(Option::is_some).await.ok().and_then(|made| made.clone());
        first.unwrap_or(Err(StoreError::Expired)).map(|()| self)
    }

    /// Removes the entry, and returns once it is gone.
    pub async fn withdraw(self) {
        let Self(mut made, wanted) = self;
        drop(wanted);
        while made.changed().await.is_ok() {}
    }
}

impl Client {
    /// Keeps an entry which shows that this client's owner is alive.
    pub fn stay_live(self: &Rc<Self>) -> Result<Presence> {
        self.keep(LIVE, Vec::new())
    }

    pub(crate) fn keep(self: &Rc<Self>, folder: &str, data: Vec<u8>) -> Result<Presence> {
        let (client, room) = (self.clone(), self.make_room()?);
        let path = format!("{folder}/{}", fresh_name(&self.owner));
        let ((made, is_made), (wanted, mut is_wanted)) = (watch::channel(None), watch::channel(()));
        spawn_local(async move {
            let keep = async {
                loop {
                    let lease = client.lease().await?;
                    let Err(error) = keep_in(&lease, &path, &data, &made).await;
                    if error != StoreError::Expired {
                        return Err::<Infallible, _>(error);
                    }
                }
            };
            tokio::select! {
                Err(error) = keep => drop(made.send_replace(Some(Err(error)))),
                _ = is_wanted.changed() => {}
            }
            // This fails only if the client is closed, which removes the entry too.
            let _ = client.discard(&path).await;
            drop(room);
        });
        Ok(Presence(is_made, wanted))
    }
}

async fn keep_in(
    lease: &Lease,
    path: &str,
    data: &[u8],
    made: &watch::Sender<Option<Result<()>>>,
) -> Result<Infallible> {
    let mut seen = None;
    loop {
        let entry = lease.read(path, Aspect::Data, seen.take()).await?;
        match &entry.value {
            Some(found) if lease.owns(found) => {
                made.send_replace(Some(Ok(())));
                seen = Some(entry.mark);
            }
            // A session that this client has given up can live on in the store for a while.
            Some(_) => {
                let replace = [Op::delete(path, None), Op::create(path, data, Creation::Ephemeral)];
                is_known(lease.commit(&replace).await)?;
            }
            None => lease.try_create(path, data, Creation::Ephemeral).await?,
        }
    }
}

/// An entry of a recipe.
pub struct RecipeEntry {
    pub owner: LaunchId,
    pub path: String,
}

impl Client {
    /// Every liveness entry, announcement, candidacy and lock. A caller who knows that an owner has
    /// ended can [`discard`](Self::discard) its entry, so that others need not wait for the expiry.
    pub async fn owned(&self) -> Result<Vec<RecipeEntry>> {
        let mut folders = vec![LIVE.to_owned()];
        for kind in [SERVICES, ELECTIONS, LOCKS] {
            folders.extend(self.children(kind).await?.iter().map(|name| format!("{kind}/{name}")));
        }
        let mut all = Vec::new();
        for folder in folders {
            let owned = |name: String| {
                Some(RecipeEntry { owner: owner_of(&name)?, path: format!("{folder}/{name}") })
            };
            all.extend(self.children(&folder).await?.into_iter().filter_map(owned));
        }
        Ok(all)
    }
}
