//! The embedded coordination store's interface, which a master hands out.

use std::rc::Rc;

use sateen_model::store::{Aspect, Found, Mark, Op, StoreError};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::codec::{pack, unpack};
use crate::outcome::{answer, call, data, unpacked};
use crate::sateen_capnp::store;
use crate::transport::{Connection, Served};
use crate::{CallError, Way};

type Result<T> = std::result::Result<T, StoreError>;

/// One connection to the store. A session outlives its connections, and the store's process.
#[allow(async_fn_in_trait, reason = "RPC stays on one thread, so no future needs to be Send")]
pub trait StoreService: 'static {
    /// Returns a new session, which is never 0.
    async fn open(&self) -> Result<u64>;

    /// Keeps a session from expiring for another time-out.
    async fn renew(&self, session: u64) -> Result<()>;

    /// Ends a session and its ephemeral entries.
    async fn close(&self, session: u64) -> Result<()>;

    /// Reads an entry. With `seen`, it first waits until the entry has changed from that mark.
    async fn read(
        &self,
        session: u64,
        path: &str,
        aspect: Aspect,
        seen: Option<Mark>,
    ) -> Result<Option<Found>>;

    /// Carries out all of `ops` or none. Returns the paths of the entries that it created.
    async fn commit(&self, session: u64, ops: &[Op]) -> Result<Vec<String>>;
}

/// One variant for each method of [`StoreService`]. The answer is that method's result.
#[derive(Serialize, Deserialize)]
enum Call {
    Open,
    Renew,
    Close,
    Read(String, Aspect, Option<Mark>),
    Commit(Vec<Op>),
}

impl<S: StoreService> store::Server for Served<S> {
    async fn ask(
        self: Rc<Self>,
        params: store::AskParams,
        results: store::AskResults,
    ) -> capnp::Result<()> {
        let (params, store) = (params.get()?, &self.service);
        let (session, call) = (params.get_session(), unpack(params.get_call()?)?);
        // Renewing and closing bypass the connection's limits, so a busy caller keeps its session.
        let is_urgent = matches!(call, Call::Renew | Call::Close);
        let carry_out = async {
            Ok(match call {
                Call::Open => pack(&store.open().await),
                Call::Renew => pack(&store.renew(session).await),
                Call::Close => pack(&store.close(session).await),
                Call::Read(path, aspect, seen) => {
                    pack(&store.read(session, &path, aspect, seen).await)
                        .inspect(|found| self.load.queued(found.len()))
                }
                Call::Commit(ops) => pack(&store.commit(session, &ops).await),
            })
        };
        let outcome = if is_urgent { carry_out.await } else { self.load.admit(carry_out).await };
        answer(results, outcome, |to, packed| data(to, packed?))
    }
}

/// A connection to the embedded store. Calls have no time limit of their own.
pub struct StoreStub {
    pub(crate) client: store::Client,
    pub(crate) connection: Rc<Connection>,
    /// The way to the store's host, and that host's address.
    pub(crate) master: (Way, String),
}

impl StoreStub {
    /// Whether the connection is already known to be closed.
    pub fn is_closed(&self) -> bool {
        self.connection.is_closed()
    }

    async fn ask<T: DeserializeOwned>(&self, session: u64, asked: Call) -> Result<T> {
        let mut request = self.client.ask_request();
        request.get().set_session(session);
        let answer = async {
            request.get().set_call(&sateen_protocol::pack(&asked)?);
            self.master.0.unless_replaced(&self.master.1, call(request, unpacked)).await
        };
        answer.await.map_err(|error| match error {
            CallError::Refused(refusal) => StoreError::Failed(refusal.to_string()),
            CallError::Lost(why) => StoreError::Lost(why),
        })?
    }
}

impl StoreService for StoreStub {
    async fn open(&self) -> Result<u64> {
        self.ask(0, Call::Open).await
    }

    async fn renew(&self, session: u64) -> Result<()> {
        self.ask(session, Call::Renew).await
    }

    async fn close(&self, session: u64) -> Result<()> {
        self.ask(session, Call::Close).await
    }

    async fn read(
        &self,
        session: u64,
        path: &str,
        aspect: Aspect,
        seen: Option<Mark>,
    ) -> Result<Option<Found>> {
        self.ask(session, Call::Read(path.into(), aspect, seen)).await
    }

    async fn commit(&self, session: u64, ops: &[Op]) -> Result<Vec<String>> {
        self.ask(session, Call::Commit(ops.to_vec())).await
    }
}
