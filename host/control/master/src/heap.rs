//! Keeps the master's resident memory as small as its heap.
//!
//! Each commit builds the whole state anew, and each swap reads a plugin on another thread. The
//! heap stays the same, but glibc keeps ever more free pages between its parts.

use std::time::Duration;

use tokio::time::sleep;

const TRIM_EVERY: Duration = Duration::from_secs(2);

/// Has all threads share one heap, since a trim leaves the free end of any other alone. Call it
/// before a thread starts. Under the soak, that saves 3.5 of the 11.5 MiB that the master would reach.
#[allow(unsafe_code)]
pub(crate) fn share() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it sets a number, under the allocator's own lock.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

pub(crate) async fn keep_trimming() {
    loop {
        sleep(TRIM_EVERY).await;
        sateen_machine::memory::trim();
    }
}
