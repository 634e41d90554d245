//! CPU cache prefetches, and helpers that let the compiler optimize loops over rows.

/// Starts loading `value`. Reads of a large model are bound by memory latency, and this lets those
/// of a batch overlap.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    safe_arch::prefetch_t0(value);
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}

/// As [`prefetch`], but only into the L2 cache, which allows more outstanding loads.
#[inline(always)]
pub fn prefetch_far<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    safe_arch::prefetch_t1(value);
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}

/// Calls `work` with `width`, as a constant if it is a common width. A short row is then copied by
/// a few instructions, where a call of `memcpy` would cost more than the copy.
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

/// Adds `values` to `sums`. It loads several values before it stores any. Otherwise the compiler
/// would not vectorize the loop, in case the two slices overlap.
#[inline(always)]
pub fn add_row(sums: &mut [f32], values: &[f32]) {
    let ((sums, last_sums), (values, last_values)) =
        (sums.as_chunks_mut::<8>(), values.as_chunks::<8>());
    for (sums, &values) in sums.iter_mut().zip(values) {
        let old = *sums;
        *sums = std::array::from_fn(|lane| old[lane] + values[lane]);
    }
    last_sums.iter_mut().zip(last_values).for_each(|(sum, value)| *sum += value);
}
