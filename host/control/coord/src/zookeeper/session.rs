//! The [`Session`] trait in ZooKeeper's terms.

use std::cell::RefCell;
use std::time::Duration;

use async_trait::async_trait;
use sateen_model::store::{Aspect, Conflict, Creation, Found, Mark, Op, Stat, StoreError};
use tokio::time::timeout;
use zookeeper_client::{self as zk, Acls, CreateMode, MultiWriteError, MultiWriteResult};

use crate::{Result, Session};

/// The time limit for closing a session. One that is not closed by then expires instead.
const CLOSE_LIMIT: Duration = Duration::from_secs(1);

pub(super) struct ZooKeeperSession {
    /// `None` once the session is closed.
    client: RefCell<Option<zk::Client>>,
    id: u64,
    timeout: Duration,
}

impl ZooKeeperSession {
    pub(super) fn new(client: zk::Client) -> Self {
        let (id, timeout) = (client.session_id().0 as u64, client.session_timeout());
        Self { client: RefCell::new(Some(client)), id, timeout }
    }

    fn client(&self) -> Result<zk::Client> {
        self.client.borrow().clone().ok_or(StoreError::Expired)
    }
}

/// Drops `client`, and waits for the ZooKeeper crate's background task to close the session.
pub(super) async fn close(client: zk::Client) {
    let mut state = client.state_watcher();
    drop(client);
    let closed = async {
        while !state.state().is_terminated() {
            state.changed().await;
        }
    };
    let _ = timeout(CLOSE_LIMIT, closed).await;
}

#[async_trait(?Send)]
impl Session for ZooKeeperSession {
    fn id(&self) -> u64 {
        self.id
    }

    fn timeout(&self) -> Duration {
        self.timeout
    }

    /// The ZooKeeper client's own pings keep the session alive, but do not report their answers.
    async fn renew(&self) -> Result<()> {
        self.client()?.sync("/").await.map_err(translate)
    }

    async fn close(&self) {
        if let Some(client) = self.client.take() {
            close(client).await;
        }
    }

    async fn read(&self, path: &str, aspect: Aspect, seen: Option<Mark>) -> Result<Option<Found>> {
        let client = self.client()?;
        loop {
            if let Some(seen) = seen {
                await_change(&client, path, aspect, seen).await.map_err(translate)?;
            }
            let found = read(&client, path, aspect).await.map_err(translate)?;
            if seen != Some(Mark::of(found.as_ref().map(|it| it.stat), aspect)) {
                return Ok(found);
            }
        }
    }

    async fn commit(&self, ops: &[Op]) -> Result<Vec<String>> {
        let client = self.client()?;
        let mut all = client.new_multi_writer();
        ops.iter().try_for_each(|op| add(&mut all, op)).map_err(translate)?;
        let created = |result| match result {
            MultiWriteResult::Create { path, .. } => Some(path),
            _ => None,
        };
        match all.commit().await {
            Ok(results) => Ok(results.into_iter().filter_map(created).collect()),
            Err(MultiWriteError::RequestFailed { source }) => Err(translate(source)),
            Err(MultiWriteError::OperationFailed { index, source }) => {
                let conflict = match source {
                    zk::Error::NoNode => Conflict::Missing,
                    zk::Error::NodeExists => Conflict::Exists,
                    zk::Error::BadVersion => Conflict::Version,
                    zk::Error::NotEmpty => Conflict::HasChildren,
                    zk::Error::NoChildrenForEphemerals => Conflict::EphemeralParent,
                    other => return Err(translate(other)),
                };
                Err(StoreError::Conflict(index, conflict))
            }
        }
    }
}

fn add(all: &mut zk::MultiWriter<'_>, op: &Op) -> std::result::Result<(), zk::Error> {
    let signed = |version: &Option<u32>| version.map(|version| version as i32);
    match op {
        Op::Create { path, data, how } => {
            let mode = match how {
                Creation::Persistent => CreateMode::Persistent,
                Creation::Ephemeral => CreateMode::Ephemeral,
                Creation::Sequential => CreateMode::PersistentSequential,
                Creation::EphemeralSequential => CreateMode::EphemeralSequential,
            };
            all.add_create(path, data, &mode.with_acls(Acls::creator_all()))
        }
        Op::Set { path, data, version } => all.add_set_data(path, data, signed(version)),
        Op::Delete { path, version } => all.add_delete(path, signed(version)),
        Op::Check { path, version } => all.add_check_version(path, signed(version).unwrap_or(-1)),
    }
}

async fn read(
    client: &zk::Client,
    path: &str,
    aspect: Aspect,
) -> std::result::Result<Option<Found>, zk::Error> {
    // A follower can lag, so sync first. It answers in order, so the read can be pipelined.
    let synced = client.sync(path);
    let found = match aspect {
        Aspect::Data => client.get_data(path).await.map(|(data, stat)| (stat, data, Vec::new())),
        Aspect::Children => {
            client.get_children(path).await.map(|(names, stat)| (stat, Vec::new(), names))
        }
    };
    synced.await?;
    match found {
        Ok((stat, data, mut children)) => {
            children.sort();
            Ok(Some(Found { stat: convert(stat), data, children }))
        }
        Err(zk::Error::NoNode) => Ok(None),
        Err(error) => Err(error),
    }
}

/// Returns when the entry may have another mark, or the session has ended.
async fn await_change(
    client: &zk::Client,
    path: &str,
    aspect: Aspect,
    seen: Mark,
) -> std::result::Result<(), zk::Error> {
    // Children can be watched only while their parent exists.
    let (stat, watcher) = match aspect == Aspect::Children && seen != Mark::MISSING {
        true => match client.get_and_watch_children(path).await {
            Err(zk::Error::NoNode) => return Ok(()),
            watched => watched.map(|(_, stat, watcher)| (Some(stat), watcher))?,
        },
        false => client.check_and_watch_stat(path).await?,
    };
    if Mark::of(stat.map(convert), aspect) == seen {
        watcher.changed().await;
    }
    Ok(())
}

fn convert(stat: zk::Stat) -> Stat {
    Stat {
        created: stat.czxid as u64,
        modified: stat.mzxid as u64,
        children_changed: stat.pzxid as u64,
        version: stat.version as u32,
        session: (stat.ephemeral_owner != 0).then_some(stat.ephemeral_owner as u64),
    }
}

fn translate(error: zk::Error) -> StoreError {
    use zk::Error::*;
    match error {
        SessionExpired | ClientClosed => StoreError::Expired,
        BadArguments(why) => StoreError::Invalid(format!("ZooKeeper refuses it: {why}")),
        NoAuth | AuthFailed | InvalidAcl | QuotaExceeded | Unimplemented | MarshallingError => {
            StoreError::Failed(format!("ZooKeeper refuses it: {error}"))
        }
        // After any error that is not known to be a refusal, the call may have taken effect.
        _ => StoreError::Lost(error.to_string()),
    }
}
