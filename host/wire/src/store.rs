//! The embedded coordination store's interface, which a master hands out.

mod codec;

use std::rc::Rc;

use capnp::capability::Request;
use capnp::traits::{Owned, Pipelined};
use sateen_model::store::{Aspect, Found, Mark, Op, StoreError};

use crate::CallError;
use crate::sateen_capnp::{reply, store};
use crate::transport::{Connection, Served};
use codec::{answer, read_found, read_op, read_reply, read_texts, write_found, write_op};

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

    /// With `seen`, it first waits until the entry has another mark.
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

impl<S: StoreService> Served<S> {
    async fn admit<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let admitted = self.load.admit(async { Ok(call.await) }).await;
        admitted.map_err(|refusal| StoreError::Failed(refusal.to_string()))?
    }
}

impl<S: StoreService> store::Server for Served<S> {
    async fn open(
        self: Rc<Self>,
        _: store::OpenParams,
        results: store::OpenResults,
    ) -> capnp::Result<()> {
        answer(results, self.admit(self.service.open()).await, |to, session| {
            to.init_done().set_value(session);
            Ok(())
        })
    }

    async fn renew(
        self: Rc<Self>,
        params: store::RenewParams,
        results: store::RenewResults,
    ) -> capnp::Result<()> {
        answer(results, self.service.renew(params.get()?.get_session()).await, |_, ()| Ok(()))
    }

    async fn close(
        self: Rc<Self>,
        params: store::CloseParams,
        results: store::CloseResults,
    ) -> capnp::Result<()> {
        answer(results, self.service.close(params.get()?.get_session()).await, |_, ()| Ok(()))
    }

    async fn read(
        self: Rc<Self>,
        params: store::ReadParams,
        results: store::ReadResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let aspect = if params.get_children() { Aspect::Children } else { Aspect::Data };
        let seen = params.get_waits().then(|| Mark(params.get_seen()));
        let read =
            self.service.read(params.get_session(), params.get_path()?.to_str()?, aspect, seen);
        answer(results, self.admit(read).await, |to, found| {
            let Some(found) = found else { return Ok(()) };
            self.load
                .queued(found.data.len() + found.children.iter().map(String::len).sum::<usize>());
            write_found(to.init_done(), &found)
        })
    }

    async fn commit(
        self: Rc<Self>,
        params: store::CommitParams,
        results: store::CommitResults,
    ) -> capnp::Result<()> {
        let params = params.get()?;
        let ops: Vec<Op> = params.get_ops()?.iter().map(read_op).collect::<capnp::Result<_>>()?;
        let created = self.admit(self.service.commit(params.get_session(), &ops)).await;
        answer(results, created, |to, paths| to.init_done().set_paths(&paths[..]))
    }
}

/// Calls have no time limit of their own.
pub struct StoreStub {
    pub(crate) client: store::Client,
    pub(crate) connection: Rc<Connection>,
}

impl StoreStub {
    /// Whether it is known already that no call would arrive.
    pub fn is_closed(&self) -> bool {
        self.connection.is_closed()
    }
}

async fn call<P: Owned, T: Owned + Pipelined + Unpin + 'static, V>(
    request: Request<P, reply::Owned<T>>,
    read: impl FnOnce(T::Reader<'_>) -> capnp::Result<V>,
) -> Result<V>
where
    T::Pipeline: capnp::capability::FromTypelessPipeline,
{
    let answer = async { read_reply(request.send().promise.await?.get()?, read) };
    answer.await.map_err(|error| StoreError::Lost(CallError::from(error).to_string()))?
}

impl StoreService for StoreStub {
    async fn open(&self) -> Result<u64> {
        call(self.client.open_request(), |session| Ok(session.get_value())).await
    }

    async fn renew(&self, session: u64) -> Result<()> {
        let mut request = self.client.renew_request();
        request.get().set_session(session);
        call(request, |_| Ok(())).await
    }

    async fn close(&self, session: u64) -> Result<()> {
        let mut request = self.client.close_request();
        request.get().set_session(session);
        call(request, |_| Ok(())).await
    }

    async fn read(
        &self,
        session: u64,
        path: &str,
        aspect: Aspect,
        seen: Option<Mark>,
    ) -> Result<Option<Found>> {
        let mut request = self.client.read_request();
        let mut params = request.get();
        params.set_session(session);
        params.set_path(path);
        params.set_children(aspect == Aspect::Children);
        params.set_waits(seen.is_some());
        params.set_seen(seen.map_or(0, |mark| mark.0));
        call(request, read_found).await
    }

    async fn commit(&self, session: u64, ops: &[Op]) -> Result<Vec<String>> {
        let mut request = self.client.commit_request();
        request.get().set_session(session);
        let mut list = request.get().init_ops(ops.len() as u32);
        ops.iter().zip(0..).for_each(|(op, place)| write_op(list.reborrow().get(place), op));
        call(request, |created| read_texts(created.get_paths()?)).await
    }
}
