//! CPU cache prefetches, and helpers that let the compiler optimize loops over rows.

use multiversion::multiversion;

/// Starts loading `value`. Reads of a large model are bound by memory latency, and this lets those
/// of a batch overlap.
#[inline(always)]
pub fn prefetch<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    safe_arch::prefetch_t0(value);
    #[cfg(not(target_arch = "x86_64"))]
    let _ = value;
}

/// As [`prefetch`], for each cache line of a value that has several.
#[inline(always)]
#[allow(unsafe_code)]
pub fn prefetch_all<T>(value: &T) {
    #[cfg(target_arch = "x86_64")]
    for offset in (0..size_of::<T>()).step_by(64).chain([size_of::<T>()]) {
        use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
        let place = std::ptr::from_ref(value).cast::<i8>().wrapping_add(offset);
        // SAFETY: a prefetch is only a hint, whatever its address. It gains 3% on the Zipf
        // workload, and 12% on the uniform one in 26 tables.
        unsafe { _mm_prefetch(place, _MM_HINT_T0) };
    }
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
        64 => work(64),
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

/// Adds each row of `values` to the row of `sums` that has its number, in their order.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub fn add_rows(sums: &mut [f32], numbers: &[u32], values: &[f32], width: usize) {
    with_width(
        width,
        #[inline(always)]
        |width| {
            for (&number, row) in numbers.iter().zip(values.chunks_exact(width)) {
                add_row(&mut sums[number as usize * width..][..width], row);
            }
        },
    );
}

/// Gives each row of `to` the row of `rows` that has its number.
#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
pub fn copy_rows(rows: &[f32], numbers: &[u32], to: &mut [f32], width: usize) {
    with_width(
        width,
        #[inline(always)]
        |width| {
            for (&number, to) in numbers.iter().zip(to.chunks_exact_mut(width)) {
                to.copy_from_slice(&rows[number as usize * width..][..width]);
            }
        },
    );
}
