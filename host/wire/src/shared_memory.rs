//! Carries a connection's bytes through shared memory, between two processes of one machine.
//!
//! There is a ring for each direction. The socket stays, to wake a side that sleeps and to tell of
//! its peer's death. The server makes the memory once the caller has shown its token, and seals its
//! size. Each side copies bytes out of the ring before it looks at them, and keeps its own position
//! to itself, so a peer that rewrites the memory can do no more than it could on the socket. The
//! memory has no name, and goes with the last process that maps it.
//!
//! It gives 1.25 times the Zipf steps of TCP, 1.1 times the uniform ones and 1.2 times the dense ones.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::pin::Pin;
use std::ptr::{self, NonNull};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::task::{Context, Poll, Waker, ready};

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, fcntl_get_seals, memfd_create};
use rustix::mm::{MapFlags, ProtFlags, mmap, munmap};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::task::coop::poll_proceed;

use crate::handshake::Halves;

const NAME: &str = "sateen-connection";
const RING_BYTES: usize = 512 << 10;
const HEAD_BYTES: usize = 4096;
const ALL_BYTES: usize = HEAD_BYTES + 2 * RING_BYTES;
/// The most bytes that are copied before the peer hears of them, so that both sides copy at once.
const STRIDE_BYTES: usize = 64 << 10;

/// A counter with a cache line of its own.
#[repr(C, align(128))]
struct Counter(AtomicU64);

#[repr(C)]
struct Ring {
    written: Counter,
    read: Counter,
    /// Not zero while that side waits for a byte on the socket.
    reader_waits: Counter,
    writer_waits: Counter,
}

#[repr(C)]
struct Head {
    /// Tells the caller that it has opened the memory that it was offered.
    key: Counter,
    /// The server's ring, and then the caller's.
    rings: [Ring; 2],
}

struct Mapping(NonNull<u8>);

#[allow(unsafe_code)]
impl Mapping {
    /// Maps `file`, unless its size is wrong or can still shrink.
    fn new(file: &File) -> io::Result<Self> {
        let is_sealed = fcntl_get_seals(file)?.contains(SealFlags::SHRINK);
        if !is_sealed || file.metadata()?.len() != ALL_BYTES as u64 {
            return Err(io::Error::other("it is not a connection's memory"));
        }
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses the address, so no memory is replaced.
        let start = unsafe { mmap(ptr::null_mut(), ALL_BYTES, access, MapFlags::SHARED, file, 0) }?;
        NonNull::new(start.cast()).map(Self).ok_or_else(|| ErrorKind::OutOfMemory.into())
    }

    fn head(&self) -> &Head {
        const { assert!(size_of::<Head>() <= HEAD_BYTES) };
        // SAFETY: the mapping is aligned to a page, and lives as long as `self`. A head has only
        // atomics, for which any bits are valid and which others may change.
        unsafe { self.0.cast().as_ref() }
    }

    /// The place of `position` in a ring, and how many of `len` bytes lie before the ring's end.
    fn span(&self, ring: usize, position: u64, len: usize) -> (*mut u8, usize) {
        let at = position as usize % RING_BYTES;
        let start = HEAD_BYTES + ring % 2 * RING_BYTES + at;
        (self.0.as_ptr().wrapping_add(start), len.min(RING_BYTES - at))
    }

    fn put(&self, ring: usize, position: u64, bytes: &[u8]) -> usize {
        let (to, len) = self.span(ring, position, bytes.len());
        // SAFETY: `span` stays within the mapping, to whose rings there is no reference.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), to, len) };
        len
    }

    fn get(&self, ring: usize, position: u64, bytes: &mut [u8]) -> usize {
        let (from, len) = self.span(ring, position, bytes.len());
        // SAFETY: as in `put`. A peer that writes meanwhile changes only which bytes are copied.
        unsafe { ptr::copy_nonoverlapping(from, bytes.as_mut_ptr(), len) };
        len
    }
}

impl Drop for Mapping {
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        // SAFETY: this is the whole mapping, and nothing borrows it any more.
        let _ = unsafe { munmap(self.0.as_ptr().cast(), ALL_BYTES) };
    }
}

/// Where a caller finds the memory: a process, one of its files and the key. All zero for no offer.
type Offer = [u64; 3];

/// The server's side. It offers memory if `is_wanted`, and keeps to the socket if that is declined.
pub(crate) async fn offer(mut socket: TcpStream, is_wanted: bool) -> io::Result<Halves> {
    let make = || {
        let file = File::from(memfd_create(NAME, MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING)?);
        file.set_len(ALL_BYTES as u64)?;
        fcntl_add_seals(&file, SealFlags::SHRINK | SealFlags::GROW | SealFlags::SEAL)?;
        let (mapping, key) = (Mapping::new(&file)?, fastrand::u64(1..));
        mapping.head().key.0.store(key, SeqCst);
        let offer: Offer = [std::process::id().into(), file.as_raw_fd() as u64, key];
        io::Result::Ok((offer, mapping, file))
    };
    let made = is_wanted.then(make).and_then(Result::ok);
    socket.write_all(bytemuck::bytes_of(&made.as_ref().map_or([0; 3], |it| it.0))).await?;
    match made {
        Some((_, mapping, _file)) if socket.read_u8().await? == 1 => {
            Pipe::open(socket, mapping, 0).await
        }
        _ => Ok(Halves::of(socket)),
    }
}

/// The caller's side. It declines memory that it cannot open, as in another process namespace.
pub(crate) async fn accept(mut socket: TcpStream) -> io::Result<Halves> {
    let mut offer = Offer::default();
    socket.read_exact(bytemuck::bytes_of_mut(&mut offer)).await?;
    if offer == Offer::default() {
        return Ok(Halves::of(socket));
    }
    let [process, file, key] = offer;
    let path = format!("/proc/{process}/fd/{file}");
    let is_named = fs::read_link(&path).is_ok_and(|it| it.to_string_lossy().contains(NAME));
    let file = is_named.then(|| File::options().read(true).write(true).open(&path).ok()).flatten();
    let mapping = file.and_then(|file| Mapping::new(&file).ok());
    let mapping = mapping.filter(|mapping| mapping.head().key.0.load(SeqCst) == key);
    socket.write_u8(mapping.is_some().into()).await?;
    match mapping {
        Some(mapping) => Pipe::open(socket, mapping, 1).await,
        None => Ok(Halves::of(socket)),
    }
}

struct Pipe {
    socket: TcpStream,
    mapping: Mapping,
    /// The number of the ring that this side writes.
    own: usize,
    written: u64,
    read: u64,
    /// Only the reader watches the socket, and so it wakes the writer too.
    writer: Option<Waker>,
}

/// The bytes between two positions in a ring, one of which the peer has given.
fn between(behind: u64, ahead: u64) -> io::Result<usize> {
    let bytes = Some(ahead.wrapping_sub(behind) as usize).filter(|&bytes| bytes <= RING_BYTES);
    bytes.ok_or_else(|| io::Error::other("the peer has damaged the connection's shared memory"))
}

impl Pipe {
    async fn open(socket: TcpStream, mapping: Mapping, own: usize) -> io::Result<Halves> {
        socket.writable().await?;
        Ok(Halves::of(Self { socket, mapping, own, written: 0, read: 0, writer: None }))
    }

    /// Wakes the peer if it has said that it `waits`. A full socket will wake it anyway, and the
    /// reader finds out about a closed one.
    fn wake(&self, waits: &Counter) {
        if waits.0.load(SeqCst) != 0 && waits.0.swap(0, SeqCst) != 0 {
            let _ = self.socket.try_write(&[0]);
        }
    }
}

impl AsyncRead for Pipe {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        to: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // A ring that never empties must not keep the thread from its other connections.
        let (pipe, turn) = (self.get_mut(), ready!(poll_proceed(context)));
        let (number, mut has_asked) = (1 - pipe.own, false);
        let ring = &pipe.mapping.head().rings[number];
        loop {
            let ready = between(pipe.read, ring.written.0.load(SeqCst))?;
            if ready > 0 {
                let room = to.initialize_unfilled_to(ready.min(to.remaining()));
                let len = pipe.mapping.get(number, pipe.read, room);
                to.advance(len);
                turn.made_progress();
                pipe.read += len as u64;
                ring.read.0.store(pipe.read, SeqCst);
                pipe.wake(&ring.writer_waits);
                return Poll::Ready(Ok(()));
            }
            if !std::mem::replace(&mut has_asked, true) {
                ring.reader_waits.0.store(1, SeqCst);
                continue;
            }
            ready!(pipe.socket.poll_read_ready(context))?;
            match pipe.socket.try_read(&mut [0; 64]) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                // A peer that closes with wake-ups unread resets the socket.
                Ok(0) | Err(_) if ring.written.0.load(SeqCst) == pipe.read => {
                    return Poll::Ready(Ok(()));
                }
                _ => pipe.writer.take().into_iter().for_each(Waker::wake),
            }
            has_asked = false;
        }
    }
}

impl AsyncWrite for Pipe {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let pipe = self.get_mut();
        let ring = &pipe.mapping.head().rings[pipe.own];
        let room = || between(ring.read.0.load(SeqCst), pipe.written).map(|used| RING_BYTES - used);
        if room()? == 0 {
            ring.writer_waits.0.store(1, SeqCst);
        }
        let room = room()?.min(STRIDE_BYTES);
        if room == 0 {
            pipe.wake(&ring.reader_waits);
            pipe.writer = Some(context.waker().clone());
            return Poll::Pending;
        }
        let len = pipe.mapping.put(pipe.own, pipe.written, &bytes[..bytes.len().min(room)]);
        pipe.written += len as u64;
        ring.written.0.store(pipe.written, SeqCst);
        if len == STRIDE_BYTES || len < bytes.len() {
            pipe.wake(&ring.reader_waits);
        }
        Poll::Ready(Ok(len))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.wake(&self.mapping.head().rings[self.own].reader_waits);
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().socket).poll_shutdown(context)
    }
}

#[cfg(test)]
mod tests {
    use tokio::net::TcpListener;

    use super::*;
    use crate::block_on;

    async fn sockets() -> (TcpStream, TcpStream) {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let caller = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        (listener.accept().await.unwrap().0, caller)
    }

    #[test]
    fn bytes_of_any_length_arrive_in_order_until_the_peer_goes() {
        let mut random = fastrand::Rng::with_seed(1);
        let sent = Vec::from_iter((0..5 * RING_BYTES + 13).map(|_| random.u8(..)));
        block_on(async {
            let (server, caller) = sockets().await;
            let (mut server, caller) =
                tokio::try_join!(offer(server, true), accept(caller)).unwrap();
            let (Halves { mut input, mut output }, mut rest) = (caller, &sent[..]);
            let write = async move {
                while let Some(some) = rest.split_off(..random.usize(1..200_000).min(rest.len())) {
                    output.write_all(some).await.and(output.flush().await).unwrap();
                    if rest.is_empty() {
                        break;
                    }
                }
            };
            // A connection always reads, and that wakes its writer.
            let write = async move { _ = sateen_protocol::unless(input.read_u8(), write).await };
            let mut received = Vec::new();
            tokio::join!(write, server.input.read_to_end(&mut received)).1.unwrap();
            assert!(received == sent);
        })
        .unwrap();
    }
}
