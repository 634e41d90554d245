//! The embedded store, which a master hosts, and its clients' sessions.

mod disk;
mod host;
mod tree;

use std::rc::Rc;
use std::time::Duration;

use async_trait::async_trait;
use sateen_model::Backoff;
use sateen_model::store::{Aspect, Found, Mark, Op, StoreError};
use sateen_wire::{CallError, MasterStub, StoreService, StoreStub, Way};
use tokio::sync::Mutex;
use tokio::time::sleep;

use crate::{Backend, Result, Session};
pub use host::{Attachment, Host};

/// A way to reach a [`Host`]: within this process, or over RPC.
trait Route: 'static {
    type Service: StoreService;

    /// Waits for a connection that is not known to be broken.
    async fn connection(&self) -> Result<Rc<Self::Service>>;

    /// Drops a connection on which a call was lost.
    async fn forget(&self, _: &Rc<Self::Service>) {}
}

impl Route for Rc<Attachment> {
    type Service = Attachment;

    async fn connection(&self) -> Result<Rc<Attachment>> {
        Ok(self.clone())
    }
}

/// The route over RPC, which follows the store from one master to the next.
struct Remote {
    way: Way,
    stub: Mutex<Option<Rc<StoreStub>>>,
}

impl Route for Remote {
    type Service = StoreStub;

    async fn connection(&self) -> Result<Rc<StoreStub>> {
        let (mut known, mut backoff) = (self.stub.lock().await, Backoff::from_millis(10, 250));
        if let Some(stub) = known.clone().filter(|stub| !stub.is_closed()) {
            return Ok(stub);
        }
        loop {
            match async { MasterStub::connect_by(&self.way).await?.store().await }.await {
                Ok(stub) => return Ok(known.insert(Rc::new(stub)).clone()),
                Err(CallError::Refused(why)) => return Err(StoreError::Failed(why.to_string())),
                Err(CallError::Lost(_)) => sleep(backoff.pause()).await,
            }
        }
    }

    async fn forget(&self, broken: &Rc<StoreStub>) {
        self.stub.lock().await.take_if(|known| Rc::ptr_eq(known, broken));
    }
}

pub(crate) fn remote(way: Way, timeout: Duration) -> impl Backend {
    Embedded { route: Rc::new(Remote { way, stub: Mutex::default() }), timeout, id: 0 }
}

impl Host {
    /// The backend for the process that hosts the store.
    pub fn backend(self: &Rc<Self>) -> impl Backend + use<> {
        Embedded { route: Rc::new(Rc::new(self.attach())), timeout: self.timeout, id: 0 }
    }
}

/// Both the backend and a session of the embedded store. As the backend, its `id` is 0.
struct Embedded<R> {
    route: Rc<R>,
    timeout: Duration,
    id: u64,
}

impl<R: Route> Embedded<R> {
    async fn call<T>(&self, call: impl AsyncFnOnce(&R::Service) -> Result<T>) -> Result<T> {
        let connection = self.route.connection().await?;
        let outcome = call(&connection).await;
        if let Err(StoreError::Lost(_)) = outcome {
            self.route.forget(&connection).await;
        }
        outcome
    }
}

#[async_trait(?Send)]
impl<R: Route> Backend for Embedded<R> {
    async fn open(&self) -> Result<Box<dyn Session>> {
        let id = self.call(async |store| store.open().await).await?;
        Ok(Box::new(Self { route: self.route.clone(), timeout: self.timeout, id }))
    }
}

#[async_trait(?Send)]
impl<R: Route> Session for Embedded<R> {
    fn id(&self) -> u64 {
        self.id
    }

    fn timeout(&self) -> Duration {
        self.timeout
    }

    async fn renew(&self) -> Result<()> {
        self.call(async |store| store.renew(self.id).await).await
    }

    async fn close(&self) {
        while let Err(StoreError::Lost(_)) =
            self.call(async |store| store.close(self.id).await).await
        {}
    }

    async fn read(&self, path: &str, aspect: Aspect, seen: Option<Mark>) -> Result<Option<Found>> {
        self.call(async |store| store.read(self.id, path, aspect, seen).await).await
    }

    async fn commit(&self, ops: &[Op]) -> Result<Vec<String>> {
        self.call(async |store| store.commit(self.id, ops).await).await
    }
}
