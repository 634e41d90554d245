//! Serves one tree. A commit changes memory at once, and reaches the disk by group commit. No
//! answer is sent before every change that it could reveal is on disk.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::Path;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use sateen_model::store::{Aspect, Found, Mark, Op, StoreError, check_commit, check_path};
use sateen_wire::StoreService;
use tokio::sync::{Notify, watch};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use super::disk::{Changes, Disk};
use super::tree::{Touched, Tree};
use crate::Result;

/// A time-out is counted in this many ticks, so that a host that was paused or starved does not
/// blame its clients for the silence.
const TICKS: u32 = 8;
/// Twice the most connections that a listener accepts.
const MAX_SESSIONS: usize = 16_384;

pub struct Host {
    pub(super) timeout: Duration,
    disk: Arc<Disk>,
    tree: RefCell<Tree>,
    sessions: RefCell<BTreeMap<u64, SessionState>>,
    attachments: Cell<u64>,
    /// The watches that waiting reads subscribe to, by path.
    watches: RefCell<HashMap<String, watch::Sender<()>>>,
    unwritten: RefCell<Changes>,
    has_unwritten: Notify,
    /// The revision that is on disk.
    written: watch::Sender<u64>,
}

#[derive(Default)]
struct SessionState {
    silent_ticks: u32,
    /// The newest connection to use the session. The client has given up older ones' calls as lost.
    attachment: u64,
}

impl Host {
    /// Creates an empty tree's file. `open` does not, so a lost tree never passes for an empty one.
    pub fn plant(path: &Path) -> io::Result<()> {
        Disk::create(path)
    }

    /// Opens a tree's file. The sessions in it get a whole `timeout` to reconnect.
    pub fn open(path: &Path, timeout: Duration) -> io::Result<Rc<Self>> {
        let (disk, tree, sessions) = Disk::open(path)?;
        Ok(Rc::new(Self {
            timeout,
            disk: Arc::new(disk),
            written: watch::Sender::new(tree.revision),
            tree: RefCell::new(tree),
            sessions: RefCell::new(
                sessions.into_iter().map(|id| (id, SessionState::default())).collect(),
            ),
            attachments: Cell::new(0),
            watches: RefCell::default(),
            unwritten: RefCell::default(),
            has_unwritten: Notify::new(),
        }))
    }

    /// Writes changes and expires sessions; calls depend on it. Returns only if a write fails.
    pub async fn run(&self) -> io::Error {
        tokio::select! {
            error = self.keep_writing() => error,
            never = self.expire_sessions() => match never {},
        }
    }

    /// Returns the handle for one new connection.
    pub fn attach(self: &Rc<Self>) -> Attachment {
        self.attachments.update(|number| number + 1);
        Attachment { host: self.clone(), number: self.attachments.get() }
    }

    async fn keep_writing(&self) -> io::Error {
        loop {
            self.has_unwritten.notified().await;
            let (changes, disk) = (self.unwritten.take(), self.disk.clone());
            let revision = changes.revision;
            if revision == 0 {
                continue;
            }
            match spawn_blocking(move || disk.write(&changes)).await {
                Ok(Ok(())) => _ = self.written.send_replace(revision),
                Ok(Err(error)) => return error,
                Err(panic) => return panic.into(),
            }
        }
    }

    async fn expire_sessions(&self) -> std::convert::Infallible {
        loop {
            sleep(self.timeout / TICKS).await;
            self.sessions.borrow_mut().values_mut().for_each(|life| life.silent_ticks += 1);
            let is_over =
                |(&id, life): (&u64, &SessionState)| (life.silent_ticks > TICKS).then_some(id);
            let expired = Vec::from_iter(self.sessions.borrow().iter().filter_map(is_over));
            expired.into_iter().for_each(|session| self.end_session(session));
            self.watches.borrow_mut().retain(|_, watch| !watch.is_closed());
        }
    }

    fn end_session(&self, session: u64) {
        self.sessions.borrow_mut().remove(&session);
        self.unwritten.borrow_mut().sessions.insert(session, false);
        let touched = self.tree.borrow_mut().end_session(session);
        self.publish(touched);
    }

    /// Queues the tree's new revision for writing, and wakes the reads that wait for a change.
    fn publish(&self, touched: Touched) {
        let (tree, mut unwritten) = (self.tree.borrow(), self.unwritten.borrow_mut());
        unwritten.revision = tree.revision;
        for path in touched.into_keys() {
            self.watches.borrow_mut().remove(&path);
            let entry = tree.entry(&path).cloned();
            unwritten.entries.insert(path, entry);
        }
        self.has_unwritten.notify_one();
    }

    async fn once_written<T>(&self, answer: T) -> T {
        let revision = self.tree.borrow().revision;
        drop(self.written.subscribe().wait_for(|&written| written >= revision).await);
        answer
    }
}

/// A host, as one connection sees it.
pub struct Attachment {
    host: Rc<Host>,
    number: u64,
}

impl Attachment {
    /// Renews the session, as every call does.
    fn touch(&self, session: u64) -> Result<()> {
        let mut sessions = self.host.sessions.borrow_mut();
        let life = sessions.get_mut(&session).ok_or(StoreError::Expired)?;
        if life.attachment > self.number {
            return Err(StoreError::Lost("the session has moved to a later connection".into()));
        }
        *life = SessionState { silent_ticks: 0, attachment: self.number };
        Ok(())
    }
}

impl StoreService for Attachment {
    async fn open(&self) -> Result<u64> {
        let host = &self.host;
        if host.sessions.borrow().len() >= MAX_SESSIONS {
            return Err(StoreError::Failed(format!(
                "the store has {MAX_SESSIONS} sessions already"
            )));
        }
        host.tree.borrow_mut().revision += 1;
        let session = host.tree.borrow().revision;
        host.sessions.borrow_mut().insert(session, SessionState::default());
        host.unwritten.borrow_mut().sessions.insert(session, true);
        host.publish(Touched::new());
        host.once_written(Ok(session)).await
    }

    async fn renew(&self, session: u64) -> Result<()> {
        self.touch(session)
    }

    async fn close(&self, session: u64) -> Result<()> {
        let closed = self.touch(session).map(|()| self.host.end_session(session));
        self.host.once_written(closed).await
    }

    async fn read(
        &self,
        session: u64,
        path: &str,
        aspect: Aspect,
        seen: Option<Mark>,
    ) -> Result<Option<Found>> {
        let host = &self.host;
        check_path(path).and_then(|()| self.touch(session))?;
        let mark = || Mark::of(host.tree.borrow().entry(path).map(|entry| entry.stat), aspect);
        while seen == Some(mark()) {
            let mut watch = host.watches.borrow_mut().entry(path.into()).or_default().subscribe();
            // A change drops the sender.
            let _ = watch.changed().await;
        }
        let found = host.tree.borrow().read(path, aspect);
        host.once_written(Ok(found)).await
    }

    async fn commit(&self, session: u64, ops: &[Op]) -> Result<Vec<String>> {
        let host = &self.host;
        check_commit(ops).and_then(|()| self.touch(session))?;
        let committed = host.tree.borrow_mut().commit(session, ops);
        let created = committed.map(|(created, touched)| {
            host.publish(touched);
            created
        });
        host.once_written(created).await
    }
}
