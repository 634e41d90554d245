//! How a connection opens: with TLS if the job has certificates, and then with a token.
//!
//! The greeting and the token have a fixed size, so a peer without the token never reaches the
//! message parser, and makes the listener allocate nothing.

use std::io;
use std::time::Duration;

use constant_time_eq::constant_time_eq_32;
use sateen_credentials::{Credentials, Token};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::time::timeout;
use tokio_rustls::server::TlsStream;
use tokio_rustls::{TlsAcceptor, client};
use tokio_util::either::Either;

use crate::tls;

/// What a caller sends before the token: a name and the protocol's version.
pub const GREETING: &[u8; 8] = b"sateen\x00\x06";
/// The same, for a connection that carries bulk.
const BULK_GREETING: &[u8; 8] = b"sateen\x01\x06";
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

/// The listener's side of the handshake. It also returns the index of the caller's token.
pub(crate) async fn admit(
    stream: TcpStream,
    tls: Option<&TlsAcceptor>,
    tokens: &[Token],
) -> io::Result<(Accepted, usize, Traffic)> {
    stream.set_nodelay(true)?;
    let mut stream = match tls {
        Some(tls) => Either::Right(Box::new(tls.accept(stream).await?)),
        None => Either::Left(stream),
    };
    let mut greeting = [0; GREETING.len()];
    stream.read_exact(&mut greeting).await?;
    let traffic = if greeting == *BULK_GREETING { Traffic::Bulk } else { Traffic::Control };
    let (mut verdict, mut place) = (WRONG_GREETING, None);
    if greeting == *GREETING || traffic == Traffic::Bulk {
        let mut presented = [0; Token::BYTES];
        stream.read_exact(&mut presented).await?;
        place = tokens.iter().position(|token| constant_time_eq_32(&presented, token.bytes()));
        verdict = if place.is_some() { ACCEPTED } else { WRONG_TOKEN };
    }
    stream.write_u8(verdict).await?;
    stream.flush().await?;
    explain(verdict).map(|()| (stream, place.unwrap_or(0), traffic))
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
    async fn knock(sent: &[u8], tokens: &[Token]) -> io::Result<(Option<usize>, Option<u8>)> {
        let listener = TcpListener::bind("127.0.0.1:0").await?;
        let mut caller = TcpStream::connect(listener.local_addr()?).await?;
        caller.write_all(sent).await?;
        caller.shutdown().await?;
        let admitted = admit(listener.accept().await?.0, None, tokens).await;
        Ok((admitted.ok().map(|(_, place, _)| place), caller.read_u8().await.ok()))
    }

    #[test]
    fn only_the_greeting_and_a_whole_token_are_admitted() {
        let tokens = [(); 2].map(|()| Token::generate().unwrap());
        check(300, |case| {
            let place = case.usize(..2);
            let whole = [&GREETING[..], tokens[place].bytes()].concat();
            let sent = if case.u8(..8) == 0 { whole.clone() } else { case.damage(&whole) };
            let (admitted, verdict) = block_on(knock(&sent, &tokens)).unwrap().unwrap();
            let bulk = [&BULK_GREETING[..], tokens[place].bytes()].concat();
            let is_whole = sent.starts_with(&whole) || sent.starts_with(&bulk);
            assert_eq!(admitted, is_whole.then_some(place));
            assert!(admitted.is_some() || verdict.is_none_or(|it| explain(it).is_err()));
        });
    }
}
