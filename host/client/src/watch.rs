//! Watches on the coordination store.

use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;

use futures::future::LocalBoxFuture;
use sateen_coord::{Client, Seen};
use sateen_model::store::StoreError;

use crate::handle::Handle;
use crate::waiting::Pending;
use crate::{Error, Result};

/// Reads a path, a service or an election by name. Given the last read, it waits for a change.
pub(crate) type Read<S> =
    for<'a> fn(
        &'a Client,
        &'a str,
        Option<&'a Seen<S>>,
    ) -> LocalBoxFuture<'a, std::result::Result<Seen<S>, StoreError>>;

/// A value that follows the store. Changes in quick succession can be seen as one, and none is
/// missed when a connection or a session is lost.
pub struct Watch<T> {
    current: T,
    next: Box<dyn FnMut(Duration) -> Result<Option<T>> + Send + Sync>,
}

impl<T: 'static> Watch<T> {
    pub(crate) fn open<S: Clone + Send + Sync + 'static>(
        handle: &Arc<Handle>,
        name: &str,
        read: Read<S>,
        present: fn(S) -> T,
    ) -> Result<Self> {
        let (handle, name) = (handle.clone(), Arc::<str>::from(name));
        let shared = name.clone();
        let mut seen = Arc::new(handle.call(async move |session| {
            let read =
                async |store: &Rc<Client>| read(store, &shared, None).await.map_err(Error::store);
            session.in_store("the store", read).await
        })?);
        let current = present(seen.value.clone());
        let mut change = None;
        let next = move |limit| {
            let (name, last) = (name.clone(), seen.clone());
            let changed = Pending::poll(&mut change, limit, || {
                handle.network.start(async move |session| {
                    read(session.store()?, &name, Some(&last)).await.map_err(Error::store)
                })
            })?;
            let Some(changed) = changed else { return Ok(None) };
            seen = Arc::new(changed);
            Ok(Some(present(seen.value.clone())))
        };
        Ok(Self { current, next: Box::new(next) })
    }

    /// The value as of the last wait, or else as of the start of the watch.
    pub fn current(&self) -> &T {
        &self.current
    }

    /// As [`Self::current`], and ends the watch.
    pub fn into_current(self) -> T {
        self.current
    }

    /// Waits for a change, for as long as the job lives.
    pub fn wait(&mut self) -> Result<&T> {
        while self.wait_for(Duration::MAX)?.is_none() {}
        Ok(&self.current)
    }

    /// Returns `None` if there is no change within `limit`. With a limit of 0 it polls: a change
    /// comes with a later call.
    pub fn wait_for(&mut self, limit: Duration) -> Result<Option<&T>> {
        let Some(changed) = (self.next)(limit)? else { return Ok(None) };
        self.current = changed;
        Ok(Some(&self.current))
    }
}
