//! The job's coordination store, for entries of the user's own.

use std::sync::Arc;

use sateen_coord::RECIPES;
use sateen_model::store::{Aspect, Found, Op, StoreError};

use crate::handle::Handle;
use crate::{Error, Job, Result, Watch};

/// A tree of small entries that lasts as long as its job, from [`Job::store`].
///
/// A path is written as `/a/b`. Everything below `/sateen` can be read, but not changed.
pub struct Store(Arc<Handle>);

/// What a path holds.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Entry {
    /// The entry's bytes.
    pub data: Vec<u8>,
    /// How often the data has been set since the entry was created. An [`Op`] can require a value.
    pub version: u32,
    /// Whether the entry is deleted when its creator's session ends.
    pub ephemeral: bool,
}

impl Job {
    /// The job's coordination store.
    pub fn store(&self) -> Store {
        Store(self.handle.clone())
    }
}

impl Store {
    /// Reads the entry at `path`. `None` if there is none.
    pub fn get(&self, path: &str) -> Result<Option<Entry>> {
        self.watch(path).map(Watch::into_current)
    }

    /// The sorted names of an entry's children. `None` if there is no such entry.
    pub fn children(&self, path: &str) -> Result<Option<Vec<String>>> {
        self.watch_children(path).map(Watch::into_current)
    }

    /// Watches an entry as it is created, set and deleted.
    pub fn watch(&self, path: &str) -> Result<Watch<Option<Entry>>> {
        fn entry(Found { stat, data, .. }: Found) -> Entry {
            Entry { data, version: stat.version, ephemeral: stat.session.is_some() }
        }
        Watch::open(
            &self.0,
            path,
            |store, path, seen| Box::pin(store.read(path, Aspect::Data, seen)),
            |found| found.map(entry),
        )
    }

    /// Watches the names of an entry's children.
    pub fn watch_children(&self, path: &str) -> Result<Watch<Option<Vec<String>>>> {
        Watch::open(
            &self.0,
            path,
            |store, path, seen| Box::pin(store.read(path, Aspect::Children, seen)),
            |found| found.map(|found| found.children),
        )
    }

    /// Carries out all of `ops` or none, and returns the paths of the entries that it created.
    ///
    /// A commit is never retried, so it can end in [`Error::InDoubt`].
    pub fn commit(&self, ops: &[Op]) -> Result<Vec<String>> {
        let is_reserved = |op: &&Op| {
            let rest = op.path().strip_prefix(RECIPES).filter(|_| !matches!(op, Op::Check { .. }));
            rest.is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        if let Some(op) = ops.iter().find(is_reserved) {
            return Err(Error::Invalid(format!("{}: {RECIPES} is Sateen's own", op.path())));
        }
        let ops = ops.to_vec();
        self.0.call(async move |session| {
            let explain = |error| match error {
                StoreError::Conflict(place, conflict) if place < ops.len() => {
                    Error::Conflict { path: ops[place].path().into(), conflict }
                }
                other => Error::store(other),
            };
            let commit = session
                .in_store("the store", async |store| store.commit(&ops).await.map_err(explain));
            match commit.await {
                Err(Error::TimedOut(why)) => Err(Error::InDoubt(why)),
                outcome => outcome,
            }
        })
    }
}
