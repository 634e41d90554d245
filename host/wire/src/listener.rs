//! Accepts connections, and serves each on this thread or hands it to another.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::os::fd::AsFd;
use std::rc::Rc;
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use capnp::capability::Client;
use capnp_rpc::rpc_twoparty_capnp::Side;
use sateen_credentials::{Credentials, Token};
use sateen_protocol::unless;
use sateen_spec::var;
use tokio::net::{TcpListener, TcpSocket, TcpStream};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};
use tokio::task::spawn_local;
use tokio::time::sleep;
use tokio_rustls::TlsAcceptor;
use tokio_util::either::Either;

use crate::handshake::{Accepted, Halves, Traffic, admit, within_limit};
use crate::rights::{Keys, Right, Tickets, revoked};
use crate::transport::{Load, rpc_system};
use crate::{shared_memory, tls};

/// The most connections to one listener. Further callers wait in the kernel's backlog.
const MAX_CONNECTIONS: usize = 8192;
/// The most connections in shared memory, each of which takes up to 1 MiB. Further ones use TCP.
const MAX_SHARING: usize = 64;

/// A port on the loopback interface, or with TLS on one that other machines reach.
pub struct Listener {
    socket: TcpListener,
    address: String,
    tls: Option<TlsAcceptor>,
    keys: Keys,
    /// Counts the connections that may give commands: each subscribes to this channel.
    commanders: watch::Sender<()>,
    /// A permit for each further connection that may use shared memory.
    sharing: Arc<Semaphore>,
}

impl Listener {
    pub fn bind(credentials: Credentials) -> io::Result<Self> {
        Self::bind_port(credentials, 0)
    }

    /// Listens where this process's environment says.
    pub fn bind_port(credentials: Credentials, port: u16) -> io::Result<Self> {
        if credentials.certificates.is_none() {
            return Self::bind_at(credentials, (Ipv4Addr::LOCALHOST, port).into());
        }
        let own = own_address()?;
        // A forwarded port arrives on the loopback interface, and all else on a pod's own.
        let bound = match own {
            _ if env::var_os(var::LISTEN).is_some() => own,
            IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let listener = Self::bind_at(credentials, (bound, port).into())?;
        Ok(Self { address: SocketAddr::new(own, listener.port()?).to_string(), ..listener })
    }

    pub fn bind_at(
        Credentials { token, certificates }: Credentials,
        address: SocketAddr,
    ) -> io::Result<Self> {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        // So that a successor can have the same port at once.
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let socket = socket.listen(MAX_CONNECTIONS as u32)?;
        Ok(Self {
            address: socket.local_addr()?.to_string(),
            socket,
            tls: certificates.as_deref().map(tls::acceptor).transpose()?,
            keys: Keys { member: token, commander: None, tickets: Tickets::default() },
            commanders: watch::Sender::default(),
            sharing: Semaphore::new(0).into(),
        })
    }

    /// Also admits callers with this token, who may give commands.
    pub fn with_master_token(mut self, token: Token) -> Self {
        self.keys.commander = Some(token);
        self
    }

    /// Also admits the holders of these tickets.
    pub fn with_tickets(mut self, tickets: Tickets) -> Self {
        self.keys.tickets = tickets;
        self
    }

    /// Offers shared memory to callers that send bulk. A listener with TLS offers none.
    pub fn with_shared_memory(self) -> Self {
        self.sharing.add_permits(MAX_SHARING);
        self
    }

    /// Returns when no caller that may give commands is connected, and so none awaits an answer.
    pub fn commanders_gone(&self) -> impl Future<Output = ()> + use<> {
        let commanders = self.commanders.clone();
        async move { commanders.closed().await }
    }

    pub fn port(&self) -> io::Result<u16> {
        Ok(self.socket.local_addr()?.port())
    }

    pub fn address(&self) -> &str {
        &self.address
    }

    /// Serves each connection on a task of its own, so that whatever ends one ends no other.
    pub(crate) async fn serve(self, bootstrap: impl Fn(Rc<Load>) -> Client + 'static) {
        self.serve_beside(Vec::new(), bootstrap).await;
    }

    /// As [`Self::serve`], but a connection for bulk goes to that of `threads` which has the fewest.
    pub(crate) async fn serve_beside(
        self,
        threads: Vec<ServingThread>,
        bootstrap: impl Fn(Rc<Load>) -> Client + 'static,
    ) {
        let shared = Rc::new((self.tls, self.keys, self.commanders, threads, bootstrap));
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
            let (shared, sharing) = (shared.clone(), self.sharing.clone());
            spawn_local(async move {
                let (tls, keys, commanders, threads, bootstrap) = &*shared;
                let (stream, right, traffic) =
                    match within_limit(admit(stream, tls.as_ref(), keys)).await {
                        Ok(admitted) => admitted,
                        Err(error) => {
                            return tracing::warn!("refused a connection from {peer}: {error}");
                        }
                    };
                tracing::debug!("accepted a connection from {peer}");
                let _counted = (right == Right::Commander).then(|| commanders.subscribe());
                let (tickets, neighbours) = (keys.tickets.clone(), Arc::default());
                let mut admitted =
                    Admitted { stream, peer, right, tickets, neighbours, _place: place };
                match threads.iter().min_by_key(|thread| Arc::strong_count(&thread.connections)) {
                    Some(thread) if traffic == Traffic::Bulk => {
                        admitted.neighbours = thread.connections.clone();
                        let sharing = sharing.try_acquire_owned().ok();
                        drop(thread.inbox.send(Bulk { admitted, sharing }));
                    }
                    _ => admitted.serve(async |stream| Ok(Halves::of(stream)), bootstrap).await,
                }
            });
        }
    }
}

fn own_address() -> io::Result<IpAddr> {
    let address = env::var(var::ADDRESS).ok().and_then(|text| text.parse().ok());
    address.ok_or_else(|| io::Error::other(format!("{} is not an IP address", var::ADDRESS)))
}

/// A connection whose caller has shown a token.
struct Admitted {
    stream: Accepted,
    peer: SocketAddr,
    right: Right,
    tickets: Tickets,
    neighbours: Arc<()>,
    _place: OwnedSemaphorePermit,
}

impl Admitted {
    async fn serve(
        self,
        open: impl AsyncFnOnce(Accepted) -> io::Result<Halves>,
        bootstrap: impl Fn(Rc<Load>) -> Client,
    ) {
        let (is_tls, peer) = (matches!(self.stream, Either::Right(_)), self.peer);
        let (halves, load) = match within_limit(open(self.stream)).await {
            Ok(halves) => (halves, Load::new(self.right, self.neighbours)),
            Err(error) => return tracing::warn!("cannot serve {peer}: {error}"),
        };
        let system = rpc_system(halves, Side::Server, Some(bootstrap(load.clone())), load.clone());
        let Some(outcome) =
            unless(revoked(self.right, self.tickets), load.unless_ended(system)).await
        else {
            return tracing::info!("ended the connection from {peer}, whose ticket is revoked");
        };
        match outcome {
            // TLS reports every exit of a peer as a premature end of file.
            Err(error) if is_tls && error.kind == capnp::ErrorKind::PrematureEndOfFile => {}
            Err(error) => tracing::warn!("ended the connection from {peer}: {error}"),
            Ok(()) => {}
        }
    }
}

/// A connection for bulk, on its way to a serving thread.
struct Bulk {
    admitted: Admitted,
    sharing: Option<OwnedSemaphorePermit>,
}

impl Bulk {
    async fn serve(self, bootstrap: impl Fn(Rc<Load>) -> Client) {
        let open = async |mut stream: Accepted| {
            let socket = match &mut stream {
                Either::Left(plain) => plain,
                Either::Right(tls) => tls.get_mut().0,
            };
            // This thread's runtime watches the socket from now on, in place of the listener's.
            *socket = TcpStream::from_std(socket.as_fd().try_clone_to_owned()?.into())?;
            match stream {
                Either::Left(plain) => shared_memory::offer(plain, self.sharing.is_some()).await,
                tls => Ok(Halves::of(tls)),
            }
        };
        self.admitted.serve(open, bootstrap).await;
    }
}

/// A listener's way to a thread that serves connections for bulk.
pub struct ServingThread {
    inbox: UnboundedSender<Bulk>,
    /// Each of the thread's connections has a clone of this, and so is counted.
    connections: Arc<()>,
}

/// The connections that a listener hands to one thread.
pub struct Handed(UnboundedReceiver<Bulk>);

impl ServingThread {
    pub fn channel() -> (Self, Handed) {
        let (inbox, handed) = unbounded_channel();
        (Self { inbox, connections: Arc::default() }, Handed(handed))
    }
}

impl Handed {
    /// Serves until the listener has gone.
    pub(crate) async fn serve(mut self, bootstrap: impl Fn(Rc<Load>) -> Client + Clone + 'static) {
        while let Some(bulk) = self.0.recv().await {
            spawn_local(bulk.serve(bootstrap.clone()));
        }
    }
}
