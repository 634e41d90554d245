//! The memory that tables are made of.
//!
//! A lookup in a large table misses the TLB as well as the data cache. So chunks are cut from huge
//! pages, which the allocator does not ask for. On a Zen 4 with 10M rows, that gives 2 to 10%
//! more uniform steps, and makes filling a fifth slower.

use std::collections::BTreeMap;
use std::mem;
use std::ops::{Deref, DerefMut};

use bytemuck::{Pod, Zeroable};
use parking_lot::Mutex;
use rustix::mm::{Advice, madvise};

/// The cache lines of a full chunk: 64 KiB.
pub(crate) const CHUNK_LINES: usize = 1024;
const HUGE_PAGE_BYTES: usize = 2 << 20;
/// The pool grows by regions of this size. Only the pages in use take memory.
const REGION_BYTES: usize = 64 << 20;

/// A cache line, so that a row of 16 values costs one miss and not two.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
pub(crate) struct CacheLine([u8; 64]);

pub(crate) enum Chunk {
    Heap(Box<[CacheLine]>),
    Pooled(&'static mut [CacheLine]),
}

struct Pool {
    /// The unused rest of the latest region.
    fresh: &'static mut [CacheLine],
    /// The freed chunks, by length.
    free: BTreeMap<usize, Vec<&'static mut [CacheLine]>>,
}

static POOL: Mutex<Pool> = Mutex::new(Pool { fresh: &mut [], free: BTreeMap::new() });

impl Pool {
    fn take(&mut self, lines: usize) -> &'static mut [CacheLine] {
        if let Some(chunk) = self.free.get_mut(&lines).and_then(Vec::pop) {
            return chunk;
        }
        if self.fresh.len() < lines {
            let region = vec![0; REGION_BYTES + HUGE_PAGE_BYTES].leak();
            let region = whole_pages(region, HUGE_PAGE_BYTES);
            advise(region, Advice::LinuxHugepage);
            self.fresh = bytemuck::cast_slice_mut(region);
        }
        let chunk;
        (chunk, self.fresh) = mem::take(&mut self.fresh).split_at_mut(lines);
        chunk
    }
}

fn whole_pages(bytes: &mut [u8], page: usize) -> &mut [u8] {
    let start = bytes.as_ptr().align_offset(page).min(bytes.len());
    let len = (bytes.len() - start) / page * page;
    &mut bytes[start..][..len]
}

/// Calls `madvise`. If the kernel refuses, that costs only speed or memory.
#[allow(unsafe_code)]
fn advise(pages: &mut [u8], advice: Advice) {
    // SAFETY: these are whole pages of private memory that nothing else refers to. The one advice
    // that changes them makes them zero, which is valid for bytes.
    let _ = unsafe { madvise(pages.as_mut_ptr().cast(), pages.len(), advice) };
}

impl Chunk {
    pub(crate) fn zeroed(lines: usize) -> Self {
        if !(CHUNK_LINES / 2..=CHUNK_LINES).contains(&lines) {
            return Self::Heap(bytemuck::zeroed_slice_box(lines));
        }
        let chunk = POOL.lock().take(lines);
        bytemuck::fill_zeroes(chunk);
        Self::Pooled(chunk)
    }
}

impl Drop for Chunk {
    fn drop(&mut self) {
        if let Self::Pooled(chunk) = self {
            let (chunk, page) = (mem::take(chunk), rustix::param::page_size());
            advise(whole_pages(bytemuck::cast_slice_mut(chunk), page), Advice::LinuxDontNeed);
            POOL.lock().free.entry(chunk.len()).or_default().push(chunk);
        }
    }
}

impl Deref for Chunk {
    type Target = [CacheLine];

    #[inline]
    fn deref(&self) -> &[CacheLine] {
        match self {
            Self::Heap(lines) => lines,
            Self::Pooled(lines) => lines,
        }
    }
}

impl DerefMut for Chunk {
    #[inline]
    fn deref_mut(&mut self) -> &mut [CacheLine] {
        match self {
            Self::Heap(lines) => lines,
            Self::Pooled(lines) => lines,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_chunk_that_goes_leaves_its_neighbours_alone_and_comes_back_as_zeros() {
        let filled = || {
            let mut chunk = Chunk::zeroed(777);
            assert!(chunk.iter().all(|line| line.0 == [0; 64]));
            chunk.fill(CacheLine([7; 64]));
            chunk
        };
        let mut chunks = Vec::from_iter((0..9).map(|_| Some(filled())));
        chunks.iter_mut().step_by(2).for_each(|chunk| *chunk = None);
        chunks.extend((0..5).map(|_| Some(filled())));
        assert!(chunks.iter().flatten().all(|chunk| chunk.iter().all(|line| line.0 == [7; 64])));
    }
}
