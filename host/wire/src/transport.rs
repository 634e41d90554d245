//! Connections: a handshake, then Cap'n Proto RPC within limits.

use std::cell::Cell;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use capnp::capability::{Client, FromClientHook};
use capnp::message::ReaderOptions;
use capnp_rpc::rpc_twoparty_capnp::Side;
use capnp_rpc::{RpcSystem, twoparty};
use sateen_credentials::{Credentials, Token};
use sateen_model::Refusal;
use sateen_spec::var;
use tokio::io::{BufReader, BufWriter};
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::{AbortHandle, spawn_local};
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tokio_util::compat::{TokioAsyncReadCompatExt, TokioAsyncWriteCompatExt};
use tokio_util::io::InspectWriter;

use crate::awake::note_sent;
use crate::handshake::{Halves, admit, greet, within_limit};
use crate::{CallError, Tunnel, tls};

/// The largest message accepted. Clients cut bulk data into messages of about 512 KiB.
pub const MAX_MESSAGE_BYTES: usize = 8 << 20;

/// The most connections to one listener. Further callers wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 8192;
/// The most unanswered calls on one connection.
const MAX_CALLS: usize = 256;
/// The most bytes of bulk answers that one caller has not read yet.
const MAX_UNSENT_BYTES: usize = 64 << 20;
/// A connection's I/O buffer: small messages share a system call, and large ones bypass it.
const BUFFER_BYTES: usize = 8 << 10;

/// A port on the loopback interface, or with TLS on every interface.
pub struct Listener {
    socket: TcpListener,
    address: String,
    tls: Option<TlsAcceptor>,
    /// The accepted tokens: the job's, and then any master's token, which also allows commands.
    tokens: Vec<Token>,
    /// Counts the connections that may give commands: each subscribes to this channel.
    commanders: watch::Sender<()>,
}

impl Listener {
    pub fn bind(credentials: Credentials) -> io::Result<Self> {
        Self::bind_port(credentials, 0)
    }

    pub fn bind_port(
        Credentials { token, certificates }: Credentials,
        port: u16,
    ) -> io::Result<Self> {
        let tls = certificates.as_deref().map(tls::acceptor).transpose()?;
        let own = if tls.is_some() { own_address()? } else { Ipv4Addr::LOCALHOST.into() };
        // A forwarded port arrives on the loopback interface, and all else on the pod's own.
        let (socket, bound) = match own {
            _ if tls.is_none() => (TcpSocket::new_v4()?, own),
            IpAddr::V4(_) => (TcpSocket::new_v4()?, Ipv4Addr::UNSPECIFIED.into()),
            IpAddr::V6(_) => (TcpSocket::new_v6()?, Ipv6Addr::UNSPECIFIED.into()),
        };
        socket.set_reuseaddr(port > 0)?;
        socket.bind((bound, port).into())?;
        let socket = socket.listen(MAX_CONNECTIONS as u32)?;
        let address = SocketAddr::new(own, socket.local_addr()?.port()).to_string();
        Ok(Self { address, socket, tls, tokens: vec![token], commanders: watch::Sender::default() })
    }

    /// Also admits callers with this token, who may give commands.
    pub fn with_master_token(mut self, token: Token) -> Self {
        self.tokens.push(token);
        self
    }

    /// Returns when no caller that may give commands is connected, and so none awaits an answer.
    pub fn commanders_gone(&self) -> impl Future<Output = ()> + use<> {
        let commanders = self.commanders.clone();
        async move { commanders.closed().await }
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Serves each connection on a task of its own, so that whatever ends one ends no other.
    pub(crate) async fn serve(self, bootstrap: impl Fn(Rc<Load>) -> Client + 'static) {
        let shared = Rc::new((self.tls, self.tokens, self.commanders, bootstrap));
        let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
        while let Ok(place) = room.clone().acquire_owned().await {
            let (stream, peer) = match self.socket.accept().await {
                Ok(accepted) => accepted,
                Err(error) => {
                    // Most likely out of file descriptors, which only time can mend.
                    tracing::warn!("cannot accept a connection: {error}");
                    sleep(Duration::from_millis(100)).await;
                    continue;
                }
            };
            let shared = shared.clone();
            spawn_local(async move {
                let (tls, tokens, commanders, bootstrap) = &*shared;
                let (stream, commands) =
                    match within_limit(admit(stream, tls.as_ref(), tokens)).await {
                        Ok((stream, token)) => (stream, token > 0),
                        Err(error) => {
                            return tracing::warn!("refused a connection from {peer}: {error}");
                        }
                    };
                tracing::debug!("accepted a connection from {peer}");
                let _counted = commands.then(|| commanders.subscribe());
                let load = Rc::new(Load { commands, ..Load::default() });
                let system = rpc_system(stream, Side::Server, Some(bootstrap(load.clone())), load);
                match system.await {
                    // TLS reports every exit of a peer as a premature end of file.
                    Err(error)
                        if tls.is_some() && error.kind == capnp::ErrorKind::PrematureEndOfFile => {}
                    Err(error) => tracing::warn!("ended the connection from {peer}: {error}"),
                    Ok(()) => {}
                }
                drop(place);
            });
        }
    }
}

fn own_address() -> io::Result<IpAddr> {
    let address = env::var(var::ADDRESS).ok().and_then(|text| text.parse().ok());
    address.ok_or_else(|| io::Error::other(format!("{} is not an IP address", var::ADDRESS)))
}

fn rpc_system(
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
    /// Whether the caller presented the master's token, and so may give commands.
    pub(crate) commands: bool,
    calls: Cell<usize>,
    unsent: Cell<usize>,
}

impl Load {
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
    task: AbortHandle,
    /// Closes when the RPC task ends, since that task holds the sender.
    open: watch::Receiver<()>,
}

impl Connection {
    pub(crate) fn is_closed(&self) -> bool {
        self.task.is_finished()
    }

    pub(crate) async fn closed(&self) {
        let _ = self.open.clone().changed().await;
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

pub(crate) async fn connect<C: FromClientHook>(
    address: &str,
    credentials: &Credentials,
) -> Result<(C, Rc<Connection>), CallError> {
    let handshake = async {
        let stream = TcpStream::connect(address).await?;
        stream.set_nodelay(true)?;
        greet(stream, credentials).await
    };
    open(address, handshake).await
}

pub(crate) async fn connect_over<C: FromClientHook>(
    tunnel: impl Tunnel,
    credentials: &Credentials,
) -> Result<(C, Rc<Connection>), CallError> {
    open("the pod", greet(tunnel, credentials)).await
}

async fn open<C: FromClientHook>(
    address: &str,
    handshake: impl Future<Output = io::Result<Halves>>,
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
    let (is_open, open) = watch::channel(());
    let task = spawn_local(async move { drop((system.await, is_open)) }).abort_handle();
    Ok((client, Rc::new(Connection { task, open })))
}
