//! A hash index from id to row. A lookup costs one cache miss, which can be prefetched.
//!
//! The index uses extendible hashing. The hash's low bits choose a segment, and a full segment is
//! split in two, so growing never rehashes more than one segment. Within a segment, an id is in its
//! home bucket, or in the next one that had room.

use std::hint::select_unpredictable;

use bytemuck::{Pod, Zeroable};
use multiversion::multiversion;
use sateen_model::{mix, prefetch};
use smallvec::{SmallVec, smallvec};

use crate::chunk::{CHUNK_LINES, Chunk};

/// A row's place in its table's columns.
pub type Row = u32;
/// The row of an id that has none.
pub const ABSENT: Row = Row::MAX;
pub const MAX_ROWS: usize = Row::MAX as usize - 1;
/// The most ids that are looked up together.
pub const LOOKUP_IDS: usize = 512;

const PLACES: usize = 5;
/// A segment grows when its buckets hold this many entries on average, or up to half an entry more.
const MOST_TAKEN: usize = 4;
/// The buckets that are prefetched together for an id that is not in its home bucket.
const CHAIN_BUCKETS: usize = 3;
/// Hash bits enough for [`MAX_ROWS`]. Beyond them, ids chosen to collide enlarge their segment.
const MAX_DEPTH: u32 = 20;

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Bucket {
    ids: [u64; PLACES],
    rows: [Row; PLACES],
    /// The number of entries, which take the first places.
    len: u16,
    /// The number of entries that overflowed past this bucket. It sticks at `u16::MAX`.
    passed: u16,
}

impl Bucket {
    /// The first place that has `id`, which counts only below `len`. It compares all places, since a
    /// branch for each would be mispredicted once a lookup.
    #[inline(always)]
    fn place_of(&self, id: u64) -> usize {
        let equal =
            (0..PLACES).fold(0, |all, place| all | u32::from(self.ids[place] == id) << place);
        equal.trailing_zeros() as usize
    }

    /// The row of `id`, or [`ABSENT`], without any branch.
    #[inline(always)]
    fn row_of(&self, id: u64) -> Row {
        let place = self.place_of(id);
        select_unpredictable(
            place < usize::from(self.len),
            self.rows[place.min(PLACES - 1)],
            ABSENT,
        )
    }
}

struct Segment {
    /// The buckets, one per cache line. Their number is a power of two.
    lines: Chunk,
    len: usize,
    /// The number of low bits that the hashes of this segment's entries share.
    depth: u32,
    /// The entries that it takes beyond its share before it grows. All segments of a table fill up
    /// together, and would otherwise grow in the same few steps.
    slack: usize,
}

impl Segment {
    /// `chance` is any hash, which decides the slack.
    fn new(buckets: usize, depth: u32, chance: u64) -> Self {
        let slack = mix(chance) as usize % (buckets / 2).max(1);
        Self { lines: Chunk::zeroed(buckets), len: 0, depth, slack }
    }

    fn capacity(&self) -> usize {
        self.lines.len() * MOST_TAKEN + self.slack
    }

    #[inline(always)]
    fn buckets(&self) -> &[Bucket] {
        bytemuck::cast_slice(&self.lines)
    }

    #[inline(always)]
    fn home(&self, hash: u64) -> usize {
        (hash >> MAX_DEPTH) as usize & (self.lines.len() - 1)
    }

    /// The bucket of `id`, and its place there.
    #[inline(always)]
    fn locate(&self, id: u64, hash: u64) -> Option<(usize, usize)> {
        let (buckets, mut at) = (self.buckets(), self.home(hash));
        for _ in buckets {
            let place = buckets[at].place_of(id);
            if place < usize::from(buckets[at].len) {
                return Some((at, place));
            }
            if buckets[at].passed == 0 {
                break;
            }
            at = (at + 1) & (buckets.len() - 1);
        }
        None
    }

    #[inline]
    fn add(&mut self, id: u64, hash: u64, row: Row) {
        let mut at = self.home(hash);
        let buckets: &mut [Bucket] = bytemuck::cast_slice_mut(&mut self.lines);
        while usize::from(buckets[at].len) == PLACES {
            buckets[at].passed = buckets[at].passed.saturating_add(1);
            at = (at + 1) & (buckets.len() - 1);
        }
        let bucket = &mut buckets[at];
        let place = usize::from(bucket.len);
        (bucket.ids[place], bucket.rows[place]) = (id, row);
        bucket.len += 1;
        self.len += 1;
    }

    fn remove(&mut self, id: u64, hash: u64) -> Option<Row> {
        let ((found, place), mut at) = (self.locate(id, hash)?, self.home(hash));
        let buckets: &mut [Bucket] = bytemuck::cast_slice_mut(&mut self.lines);
        while at != found {
            buckets[at].passed -= u16::from(buckets[at].passed < u16::MAX);
            at = (at + 1) & (buckets.len() - 1);
        }
        let bucket = &mut buckets[found];
        bucket.len -= 1;
        let (row, last) = (bucket.rows[place], usize::from(bucket.len));
        (bucket.ids[place], bucket.rows[place]) = (bucket.ids[last], bucket.rows[last]);
        self.len -= 1;
        Some(row)
    }

    fn entries(&self) -> Vec<(u64, Row)> {
        let mut entries = Vec::with_capacity(self.len + PLACES);
        for Bucket { ids, rows, len, .. } in self.buckets() {
            let end = entries.len() + usize::from(*len);
            entries.extend(std::array::from_fn::<_, PLACES, _>(|place| (ids[place], rows[place])));
            entries.truncate(end);
        }
        entries
    }
}

/// The bucket of a probe that has ended.
const DONE: u32 = u32::MAX;

/// Where the lookup of the `nth` id of a call looks next.
#[derive(Clone, Copy)]
struct Probe<'a> {
    buckets: &'a [Bucket],
    id: u64,
    at: u32,
    nth: u32,
}

/// Probes in rounds until each id is found or known to be absent. Up to one in six is not in its
/// home bucket.
#[multiversion(targets("x86_64+avx512f+avx512vl", "x86_64+avx2"))]
fn resolve<'a>(mut probes: &mut [Probe<'a>], rows: &mut [Row]) {
    let mut round = 0;
    probes.iter().for_each(|probe| prefetch(&probe.buckets[probe.at as usize]));
    while !probes.is_empty() {
        round += 1;
        // Where a store goes must not depend on a bucket, or the next loads would wait for that.
        for Probe { buckets, id, at, nth } in &mut *probes {
            let bucket = &buckets[*at as usize];
            let row = bucket.row_of(*id);
            let goes_on = (row == ABSENT) & (bucket.passed > 0) & (round < buckets.len());
            rows[*nth as usize] = row;
            *at = select_unpredictable(goes_on, (*at + 1) & (buckets.len() - 1) as u32, DONE);
        }
        let mut left = 0;
        for place in 0..probes.len() {
            let probe = probes[place];
            probes[left] = probe;
            left += usize::from(probe.at != DONE);
        }
        probes = &mut probes[..left];
        // A few long chains would otherwise wait for memory in each of many rounds.
        for &Probe { buckets, at, .. } in probes.iter().filter(|_| round % CHAIN_BUCKETS == 1) {
            buckets[at as usize..].iter().take(CHAIN_BUCKETS).for_each(prefetch);
        }
    }
}

pub struct Index {
    /// The segment for each value of the hash's low bits.
    directory: SmallVec<[u32; 4]>,
    segments: SmallVec<[Segment; 1]>,
    len: usize,
    buckets: usize,
}

impl Default for Index {
    fn default() -> Self {
        Self {
            directory: smallvec![0],
            segments: smallvec![Segment::new(1, 0, 0)],
            len: 0,
            buckets: 1,
        }
    }
}

impl Index {
    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    pub fn bytes(&self) -> usize {
        self.buckets * size_of::<Bucket>() + size_of_val(&self.directory[..])
    }

    /// The bytes by which the new `ids` grow the index, after `others` more ids with any hashes.
    pub fn growth(&self, ids: &[u64], others: usize) -> usize {
        let mut numbers = Vec::from_iter(ids.iter().map(|&id| self.segment_of(mix(id))));
        numbers.sort_unstable();
        let growth = |same: &[usize]| {
            let segment = &self.segments[same[0]];
            let before = segment.len + (others >> segment.depth);
            let [old, new] = [before, before + same.len()].map(|len| {
                let fits = len <= segment.capacity();
                if fits {
                    segment.lines.len()
                } else {
                    len.div_ceil(MOST_TAKEN).next_power_of_two()
                }
            });
            // A full-size segment is split in place, and a smaller one is replaced.
            new - if old == new || old >= CHUNK_LINES { old } else { 0 }
        };
        numbers.chunk_by(|a, b| a == b).map(growth).sum::<usize>() * size_of::<Bucket>()
    }

    #[inline(always)]
    fn segment_of(&self, hash: u64) -> usize {
        self.directory[hash as usize & (self.directory.len() - 1)] as usize
    }

    /// Looks up the ids of each run in its index, and leaves their rows in `rows`.
    ///
    /// Each pass starts the loads that the next one needs, for all runs, so that they overlap. No
    /// pass branches on what it loads, since a wrong guess would cancel the loads behind it. A call
    /// should have a few hundred ids: fewer would wait for memory, and many more leave the cache.
    pub fn find_all<'a>(
        runs: impl Iterator<Item = (&'a Self, &'a [u64])> + Clone,
        rows: &mut Vec<Row>,
    ) {
        let count = runs.clone().map(|(_, ids)| ids.len()).sum();
        let mut probes = Vec::with_capacity(count);
        for (Self { directory, segments, .. }, ids) in runs {
            let (directory, segments, first) = (&directory[..], &segments[..], probes.len() as u32);
            probes.extend(ids.iter().zip(first..).map(|(&id, nth)| {
                let hash = mix(id);
                let segment = &segments[directory[hash as usize & (directory.len() - 1)] as usize];
                Probe { buckets: segment.buckets(), id, at: segment.home(hash) as u32, nth }
            }));
        }
        rows.clear();
        rows.resize(count, ABSENT);
        resolve(&mut probes, rows);
    }

    /// As [`Self::find_all`], where each id has an index of its own.
    pub fn find_each<'a>(ids: impl Iterator<Item = (&'a Self, u64)>, rows: &mut Vec<Row>) {
        let mut probes = Vec::from_iter(ids.zip(0..).map(|((index, id), nth)| {
            let hash = mix(id);
            let segment = &index.segments[index.segment_of(hash)];
            Probe { buckets: segment.buckets(), id, at: segment.home(hash) as u32, nth }
        }));
        rows.clear();
        rows.resize(probes.len(), ABSENT);
        resolve(&mut probes, rows);
    }

    /// As [`Self::find_all`], for any number of this index's ids. `found` gets each row that exists.
    pub fn find(&self, ids: &[u64], rows: &mut Vec<Row>, found: impl Fn(Row)) {
        let mut some = Vec::new();
        rows.clear();
        for ids in ids.chunks(LOOKUP_IDS) {
            Self::find_all([(self, ids)].into_iter(), &mut some);
            some.iter().filter(|&&row| row != ABSENT).for_each(|&row| found(row));
            rows.extend_from_slice(&some);
        }
    }

    /// The row of one id, for where there are too few to look them up together.
    pub fn get(&self, id: u64) -> Option<Row> {
        let hash = mix(id);
        let segment = &self.segments[self.segment_of(hash)];
        segment.locate(id, hash).map(|(bucket, place)| segment.buckets()[bucket].rows[place])
    }

    /// Adds `id`, which must not be in the index.
    #[inline]
    pub fn insert(&mut self, id: u64, row: Row) {
        let hash = mix(id);
        loop {
            let number = self.segment_of(hash);
            let segment = &mut self.segments[number];
            if segment.len < segment.capacity() {
                self.len += 1;
                return segment.add(id, hash, row);
            }
            self.grow(number, hash);
        }
    }

    pub fn remove(&mut self, id: u64) -> Option<Row> {
        let hash = mix(id);
        let number = self.segment_of(hash);
        self.segments[number].remove(id, hash).inspect(|_| self.len -= 1)
    }

    /// Doubles or splits segment `number`. `hash` is any hash that belongs to that segment.
    #[cold]
    fn grow(&mut self, number: usize, hash: u64) {
        let segment = &mut self.segments[number];
        let (entries, buckets, depth) = (segment.entries(), segment.lines.len(), segment.depth);
        if buckets < CHUNK_LINES || depth == MAX_DEPTH {
            *segment = Segment::new(2 * buckets, depth, hash);
            self.buckets += buckets;
        } else {
            bytemuck::fill_zeroes(&mut segment.lines);
            (segment.len, segment.depth) = (0, depth + 1);
            let bit = 1 << depth;
            if self.directory.len() == bit {
                self.directory = self.directory.repeat(2).into();
            }
            let moved = self.directory[bit | (hash as usize & (bit - 1))..].iter_mut();
            moved.step_by(2 * bit).for_each(|segment| *segment = self.segments.len() as u32);
            self.segments.push(Segment::new(CHUNK_LINES, depth + 1, hash));
            self.buckets += CHUNK_LINES;
        }
        for (id, row) in entries {
            let hash = mix(id);
            let number = self.segment_of(hash);
            self.segments[number].add(id, hash, row);
        }
    }

    /// The entries of one segment. A walk from 0 up meets each id that stays in the index, whatever
    /// else changes meanwhile, though perhaps twice.
    pub fn entries(&self, segment: usize) -> Option<Vec<(u64, Row)>> {
        self.segments.get(segment).map(Segment::entries)
    }

    /// About `most` entries of rank `from` or higher, in order of rank, and the rank at which the
    /// rest begins. An id's rank is its hash with the bits reversed, so a segment holds one range
    /// of ranks however the index has grown.
    pub fn page(&self, mut from: u64, most: usize) -> (Vec<(u64, Row)>, Option<u64>) {
        let (rank, mut page) = (|entry: &(u64, Row)| mix(entry.0).reverse_bits(), Vec::new());
        while page.len() < most {
            let segment = &self.segments[self.segment_of(from.reverse_bits())];
            let mut entries = segment.entries();
            entries.retain(|entry| rank(entry) >= from);
            entries.sort_by_cached_key(rank);
            let left_out = entries.get(most - page.len()).map(rank);
            page.extend(entries.into_iter().take(most - page.len()));
            match left_out.or_else(|| (from | u64::MAX >> segment.depth).checked_add(1)) {
                Some(next) => from = next,
                None => return (page, None),
            }
        }
        (page, Some(from))
    }
}

#[cfg(test)]
mod tests {
    use std::collections::{HashMap, HashSet};

    use super::*;

    fn find(index: &Index, id: u64) -> Option<Row> {
        let mut rows = Vec::new();
        index.find(&[id], &mut rows, drop);
        Some(rows[0]).filter(|&row| row != ABSENT)
    }

    #[test]
    fn it_agrees_with_a_standard_map() {
        let mut random = fastrand::Rng::with_seed(3);
        let (mut index, mut map) = (Index::default(), HashMap::new());
        for row in 0..400_000 {
            // Includes 0 and u64::MAX, which careless indexes take for "empty".
            let id = random.u64(..60_000).wrapping_sub(30_000);
            assert_eq!(find(&index, id), map.get(&id).copied());
            assert_eq!(index.remove(id), map.remove(&id));
            if random.bool() {
                index.insert(id, row);
                map.insert(id, row);
            }
        }
        assert_eq!(index.len(), map.len());
        let (ids, mut rows) =
            (Vec::from_iter((0..60_000u64).map(|id| id.wrapping_sub(30_000))), Vec::new());
        index.find(&ids, &mut rows, drop);
        assert!(rows.iter().eq(ids.iter().map(|id| map.get(id).unwrap_or(&ABSENT))));
        assert_eq!(HashMap::from_iter((0..).map_while(|it| index.entries(it)).flatten()), map);
    }

    #[test]
    fn a_walk_meets_every_id_while_the_index_grows() {
        let (mut index, mut met) = (Index::default(), HashSet::new());
        (0..20_000).for_each(|id| index.insert(id, 0));
        let mut later = 20_000..100_000;
        for segment in 0.. {
            let Some(entries) = index.entries(segment) else { break };
            met.extend(entries.into_iter().map(|(id, _)| id));
            later.by_ref().take(15_000).for_each(|id| index.insert(id, 0));
        }
        assert!((0..20_000).all(|id| met.contains(&id)));
    }

    #[test]
    fn pages_meet_every_id_once_while_the_index_grows_and_on_another_copy() {
        let mut copies = [Index::default(), Index::default()];
        (0..20_000).for_each(|id| copies[0].insert(id, 0));
        (0..20_000).rev().for_each(|id| copies[1].insert(id, 0));
        let (mut later, mut met, mut next) = (20_000..100_000, HashSet::new(), Some(0));
        for turn in 0.. {
            let Some(from) = next else { break };
            let page;
            (page, next) = copies[turn % 2].page(from, [1, 700, 5000][turn % 3]);
            assert!(page.into_iter().all(|(id, _)| met.insert(id)));
            later.by_ref().take(5000).for_each(|id| copies[0].insert(id, 0));
        }
        assert!((0..20_000).all(|id| met.contains(&id)));
    }

    #[test]
    fn an_entry_costs_at_most_32_bytes() {
        let mut index = Index::default();
        for id in 0..300_000 {
            index.insert(id, 0);
            assert!(index.bytes() <= 32 * index.len() + 1024, "at {id}");
        }
    }
}
