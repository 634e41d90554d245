//! Connections: a handshake, then Cap'n Proto RPC within limits.

use std::cell::Cell;
use std::io;
use std::rc::Rc;
use std::sync::Arc;

use capnp::capability::{Client, FromClientHook};
use capnp::message::ReaderOptions;
use capnp_rpc::rpc_twoparty_capnp::Side;
use capnp_rpc::{RpcSystem, twoparty};
use futures::future::LocalBoxFuture;
use sateen_credentials::Credentials;
use sateen_model::Refusal;
use sateen_protocol::unless;
use tokio::io::{BufReader, BufWriter};
use tokio::net::TcpStream;
use tokio::sync::{SetOnce, watch};
use tokio::task::spawn_local;
use tokio_util::compat::{TokioAsyncReadCompatExt, TokioAsyncWriteCompatExt};
use tokio_util::either::Either;
use tokio_util::io::InspectWriter;

use crate::awake::note_sent;
use crate::handshake::{Halves, Traffic, greet, tune, within_limit};
use crate::{CallError, Right, Tunnel, shared_memory};

/// The largest message accepted. Clients cut bulk data into far smaller frames.
pub const MAX_MESSAGE_BYTES: usize = 8 << 20;

/// The most unanswered calls on one connection.
const MAX_CALLS: usize = 256;
/// The most bytes of bulk answers that one caller has not read yet.
const MAX_UNSENT_BYTES: usize = 64 << 20;
/// The number of connections that keep one serving thread busy.
const CROWD: usize = 4;
/// A connection's I/O buffer: small messages share a system call, and large ones bypass it.
const BUFFER_BYTES: usize = 8 << 10;

pub(crate) fn rpc_system(
    Halves { input, output }: Halves,
    side: Side,
    bootstrap: Option<Client>,
    load: Rc<Load>,
) -> RpcSystem<Side> {
    let sent = move |bytes: &[u8]| {
        load.unsent.update(|unsent| unsent.saturating_sub(bytes.len()));
        note_sent();
    };
    let mut options = ReaderOptions::new();
    options.traversal_limit_in_words(Some(MAX_MESSAGE_BYTES / 8));
    let network = twoparty::VatNetwork::new(
        BufReader::with_capacity(BUFFER_BYTES, input).compat(),
        BufWriter::with_capacity(BUFFER_BYTES, InspectWriter::new(output, sent)).compat_write(),
        side,
        options,
    );
    RpcSystem::new(Box::new(network), bootstrap)
}

/// A service, as one connection sees it.
pub(crate) struct Served<S> {
    pub(crate) service: Rc<S>,
    pub(crate) load: Rc<Load>,
}

impl<S> Served<S> {
    /// Another service on the same connection.
    pub(crate) fn beside<T>(&self, service: T) -> Served<T> {
        Served { service: Rc::new(service), load: self.load.clone() }
    }
}

/// What one caller has asked for and not yet received. capnp-rpc itself would queue without end.
#[derive(Debug, Default)]
pub(crate) struct Load {
    pub(crate) right: Right,
    /// Each connection for bulk on this thread has a clone of this, and so is counted.
    neighbours: Arc<()>,
    calls: Cell<usize>,
    unsent: Cell<usize>,
    /// Why the connection must end.
    ended: SetOnce<capnp::Error>,
}

impl Load {
    pub(crate) fn new(right: Right, neighbours: Arc<()>) -> Rc<Self> {
        Rc::new(Self { right, neighbours, ..Self::default() })
    }

    /// Whether the thread has so many connections that a caller gains nothing by opening more.
    pub(crate) fn is_crowded(&self) -> bool {
        Arc::strong_count(&self.neighbours) > CROWD
    }

    /// Ends the connection, whose caller has sent what no client would.
    pub(crate) fn end(&self, error: capnp::Error) -> capnp::Error {
        drop(self.ended.set(error.clone()));
        error
    }

    pub(crate) async fn unless_ended(&self, system: RpcSystem<Side>) -> capnp::Result<()> {
        tokio::select! {
            biased;
            error = self.ended.wait() => Err(error.clone()),
            outcome = system => outcome,
        }
    }

    /// Runs a call, unless the connection is at its limits.
    pub(crate) async fn admit<T>(
        &self,
        call: impl Future<Output = Result<T, Refusal>>,
    ) -> Result<T, Refusal> {
        struct Leave<'a>(&'a Cell<usize>);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                self.0.update(|calls| calls - 1);
            }
        }
        if self.calls.get() >= MAX_CALLS || self.unsent.get() > MAX_UNSENT_BYTES {
            return Err(Refusal::Failed(format!(
                "a connection can have at most {MAX_CALLS} calls and {} MiB of answers outstanding",
                MAX_UNSENT_BYTES >> 20
            )));
        }
        self.calls.update(|calls| calls + 1);
        let _leave = Leave(&self.calls);
        call.await
    }

    pub(crate) fn queued(&self, bytes: usize) {
        self.unsent.update(|unsent| unsent + bytes);
    }
}

/// The calling side of a connection, which closes when this is dropped.
#[derive(Debug)]
pub(crate) struct Connection {
    /// The RPC task holds the receiver, and ends when this is dropped.
    open: watch::Sender<()>,
}

impl Connection {
    pub(crate) fn is_closed(&self) -> bool {
        self.open.is_closed()
    }

    pub(crate) async fn closed(&self) {
        self.open.closed().await;
    }
}

/// Runs a connection's task.
pub(crate) type Spawn = dyn Fn(LocalBoxFuture<'static, ()>);

pub(crate) fn spawn_here(task: LocalBoxFuture<'static, ()>) {
    spawn_local(task);
}

pub(crate) async fn connect<C: FromClientHook>(
    address: &str,
    credentials: &Credentials,
) -> Result<(C, Rc<Connection>), CallError> {
    connect_for(Traffic::Control, address, credentials, &spawn_here).await
}

pub(crate) async fn connect_for<C: FromClientHook>(
    traffic: Traffic,
    address: &str,
    credentials: &Credentials,
    spawn: &Spawn,
) -> Result<(C, Rc<Connection>), CallError> {
    let handshake = async {
        let stream = TcpStream::connect(address).await?;
        tune(&stream)?;
        match greet(stream, credentials, traffic).await? {
            Either::Left(plain) if traffic == Traffic::Bulk => shared_memory::accept(plain).await,
            stream => Ok(Halves::of(stream)),
        }
    };
    open(address, handshake, spawn).await
}

pub(crate) async fn connect_over<C: FromClientHook>(
    tunnel: impl Tunnel,
    credentials: &Credentials,
) -> Result<(C, Rc<Connection>), CallError> {
    let handshake = async { greet(tunnel, credentials, Traffic::Control).await.map(Halves::of) };
    open("the pod", handshake, &spawn_here).await
}

async fn open<C: FromClientHook>(
    address: &str,
    handshake: impl Future<Output = io::Result<Halves>>,
    spawn: &Spawn,
) -> Result<(C, Rc<Connection>), CallError> {
    let stream = within_limit(handshake).await.map_err(|error| {
        let message = format!("cannot connect to {address}: {error}");
        match error.kind() {
            io::ErrorKind::InvalidData => CallError::Refused(Refusal::Fenced(message)),
            io::ErrorKind::Unsupported => CallError::Refused(Refusal::Invalid(message)),
            _ => CallError::Lost(message),
        }
    })?;
    let mut system = rpc_system(stream, Side::Client, None, Rc::default());
    let client = system.bootstrap(Side::Server);
    let (open, mut wanted) = watch::channel(());
    spawn(Box::pin(async move { drop(unless(wanted.changed(), system).await) }));
    Ok((client, Rc::new(Connection { open })))
}
