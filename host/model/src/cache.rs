//! Hints to the processor's cache, and to the compiler.

/// Starts loading `value`. Reads of a large model are bound by memory latency, and this lets those
/// of a batch overlap.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    safe_arch::prefetch_t0(value);
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}

/// Calls `work` with `width`, as a constant if it is a usual one. A short row is then copied by a few
/// instructions, where a call of `memcpy` would cost more than the copy.
#[inline(always)]
pub fn with_width<T>(width: usize, work: impl FnOnce(usize) -> T) -> T {
    match width {
        1 => work(1),
        4 => work(4),
        8 => work(8),
        16 => work(16),
        32 => work(32),
        _ => work(width),
    }
}
