//! A hint to the processor's cache.

/// Starts loading `value`. Reads of a large model are bound by memory latency, and this lets those
/// of a batch overlap.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    safe_arch::prefetch_t0(value);
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}
