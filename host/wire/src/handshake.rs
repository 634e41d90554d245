//! How a connection opens: with TLS if the job has certificates, and then with a token.
//!
//! The greeting and the token have a fixed size, so a peer without the token never reaches the
//! message parser, and makes the listener allocate nothing.

use std::io;
use std::time::Duration;

use rustix::net::sockopt;
use sateen_credentials::{Credentials, Token};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;
use tokio_rustls::{TlsAcceptor, client};
use tokio_util::either::Either;

use crate::rights::{Keys, Right};
use crate::tls;

/// What a caller sends before the token: a name and the protocol's version.
pub const GREETING: &[u8; 8] = b"sateen\x00\x08";
/// The same, for a connection that carries bulk.
const BULK_GREETING: &[u8; 8] = b"sateen\x01\x08";
const ACCEPTED: u8 = 0;
const WRONG_TOKEN: u8 = 1;
const WRONG_GREETING: u8 = 2;
const LIMIT: Duration = Duration::from_secs(10);

/// Any byte stream to a listener, such as a TCP connection or a forwarded port.
pub trait Tunnel: AsyncRead + AsyncWrite + Unpin + 'static {}

impl<T: AsyncRead + AsyncWrite + Unpin + 'static> Tunnel for T {}

/// What a connection is for, which decides the thread that serves it.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Traffic {
    Control,
    Bulk,
}

/// A connection that a listener has accepted.
pub(crate) type Accepted = Either<TcpStream, Box<TlsStream<TcpStream>>>;

pub(crate) struct Halves {
    pub(crate) input: Box<dyn AsyncRead + Unpin>,
    pub(crate) output: Box<dyn AsyncWrite + Unpin>,
}

impl Halves {
    pub(crate) fn of(stream: impl Tunnel) -> Self {
        let (input, output) = tokio::io::split(stream);
        Self { input: Box::new(input), output: Box::new(output) }
    }
}

/// Sets a new connection up. One to another machine ends within half a minute of that machine's
/// loss, which sends no word of it.
pub(crate) fn tune(stream: &TcpStream) -> io::Result<()> {
    const PROBE_EVERY: Duration = Duration::from_secs(10);
    if stream.peer_addr()?.ip() != stream.local_addr()?.ip() {
        sockopt::set_socket_keepalive(stream, true)?;
        sockopt::set_tcp_keepidle(stream, PROBE_EVERY)?;
        sockopt::set_tcp_keepintvl(stream, PROBE_EVERY)?;
        sockopt::set_tcp_user_timeout(stream, 3 * PROBE_EVERY.as_millis() as u32)?;
    }
    stream.set_nodelay(true)
}

/// The listener's side of the handshake.
pub(crate) async fn admit(
    stream: TcpStream,
    tls: Option<&TlsAcceptor>,
    keys: &Keys,
) -> io::Result<(Accepted, Right, Traffic)> {
    tune(&stream)?;
    let mut stream = match tls {
        Some(tls) => Either::Right(Box::new(tls.accept(stream).await?)),
        None => Either::Left(stream),
    };
    let mut greeting = [0; GREETING.len()];
    stream.read_exact(&mut greeting).await?;
    let traffic = if greeting == *BULK_GREETING { Traffic::Bulk } else { Traffic::Control };
    let (mut verdict, mut right) = (WRONG_GREETING, None);
    if greeting == *GREETING || traffic == Traffic::Bulk {
        let mut presented = [0; Token::BYTES];
        stream.read_exact(&mut presented).await?;
        right = keys.right_of(&presented);
        verdict = if right.is_some() { ACCEPTED } else { WRONG_TOKEN };
    }
    stream.write_u8(verdict).await?;
    stream.flush().await?;
    explain(verdict).map(|()| (stream, right.unwrap_or_default(), traffic))
}

/// The caller's side of the handshake. A refusal by either side is [`io::ErrorKind::InvalidData`],
/// and one by another version of Sateen is [`io::ErrorKind::Unsupported`].
pub(crate) async fn greet<T: Tunnel>(
    stream: T,
    credentials: &Credentials,
    traffic: Traffic,
) -> io::Result<Either<T, Box<client::TlsStream<T>>>> {
    let mut stream = match &credentials.certificates {
        Some(certificates) => Either::Right(Box::new(tls::connect(stream, certificates).await?)),
        None => Either::Left(stream),
    };
    let greeting = if traffic == Traffic::Bulk { BULK_GREETING } else { GREETING };
    stream.write_all(&[&greeting[..], credentials.token.bytes()].concat()).await?;
    stream.flush().await?;
    explain(stream.read_u8().await?).map(|()| stream)
}

fn explain(verdict: u8) -> io::Result<()> {
    let other_version = "the peer does not speak this version of Sateen's protocol; use the version \
                         that started the job";
    match verdict {
        ACCEPTED => Ok(()),
        WRONG_TOKEN => {
            Err(io::Error::new(io::ErrorKind::InvalidData, "the token is not this job's"))
        }
        WRONG_GREETING => Err(io::Error::new(io::ErrorKind::Unsupported, other_version)),
        _ => Err(io::Error::new(io::ErrorKind::InvalidData, "the peer is no process of Sateen's")),
    }
}

pub(crate) async fn within_limit<T>(
    handshake: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    timeout(LIMIT, handshake).await.map_err(|_| {
        io::Error::new(io::ErrorKind::TimedOut, format!("no handshake within {LIMIT:?}"))
    })?
}

#[cfg(test)]
mod properties {
    use sateen_cases::check;
    use tokio::net::TcpListener;

    use super::*;
    use crate::block_on;

    /// What a listener makes of `sent`, and all that it answers.
    async fn knock(sent: &[u8], keys: &Keys) -> io::Result<(Option<Right>, Option<u8>)> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let mut caller = TcpStream::connect(listener.local_addr()?).await?;
        caller.write_all(sent).await?;
        caller.shutdown().await?;
        let admitted = admit(listener.accept().await?.0, None, keys).await;
        Ok((admitted.ok().map(|(_, right, _)| right), caller.read_u8().await.ok()))
    }

    #[test]
    fn only_the_greeting_and_a_whole_token_are_admitted() {
        let tokens = [(); 3].map(|()| Token::generate().unwrap());
        let ([member, commander, _], digest) = (tokens.clone(), Token::digest(tokens[2].bytes()));
        let tickets = crate::Tickets::new([digest].into());
        let keys = Keys { member, commander: Some(commander), tickets };
        let rights = [Right::Member, Right::Commander, Right::Guest(digest)];
        check(300, |case| {
            let place = case.usize(..3);
            let whole = [&GREETING[..], tokens[place].bytes()].concat();
            let sent = if case.u8(..8) == 0 { whole.clone() } else { case.damage(&whole) };
            let (admitted, verdict) = block_on(knock(&sent, &keys)).unwrap().unwrap();
            let bulk = [&BULK_GREETING[..], tokens[place].bytes()].concat();
            let is_whole = sent.starts_with(&whole) || sent.starts_with(&bulk);
            assert_eq!(admitted, is_whole.then_some(rights[place]));
            assert!(admitted.is_some() || verdict.is_none_or(|it| explain(it).is_err()));
        });
    }
}
