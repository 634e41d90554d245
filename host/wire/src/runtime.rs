//! The single-threaded runtime that every process runs on.

use std::io;

use tokio::runtime::{Builder, Runtime};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::task::{LocalSet, spawn_blocking};

/// Runs `future` on this thread, where it can use RPC.
pub fn block_on<T>(future: impl Future<Output = T>) -> io::Result<T> {
    Ok(LocalSet::new().block_on(&new_runtime()?, future))
}

pub fn new_runtime() -> io::Result<Runtime> {
    keep_freed_memory();
    crate::tls::choose_provider();
    Builder::new_current_thread().enable_all().build()
}

/// glibc returns large messages' buffers to the kernel, and the next message faults them in again.
/// It keeps up to twice the largest block ever freed (at most 32 MiB), so this frees a large one.
fn keep_freed_memory() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(31 << 20)));
}

/// Runs `work` on a blocking thread, so that a slow disk or plugin does not stall RPC.
pub async fn off_thread<T: Send + 'static, E: ToString>(
    work: impl FnOnce() -> Result<T, E> + Send + 'static,
) -> Result<T, String> {
    let done = spawn_blocking(|| work().map_err(|error| error.to_string())).await;
    done.map_err(|error| error.to_string())?
}

/// SIGINT and SIGTERM, which no longer end the process once they are caught.
pub struct StopSignals([Signal; 2]);

impl StopSignals {
    pub fn catch() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }
}
