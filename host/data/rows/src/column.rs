//! The weights of a table's rows, or one of its slots, in chunks that never move once full.

use std::ops::Range;

use multiversion::multiversion;
use sateen_model::{Precision, prefetch, with_width};
use smallvec::SmallVec;

use crate::chunk::{CHUNK_LINES, CacheLine, Chunk};
use crate::index::{ABSENT, Row};

const LINE_BYTES: usize = size_of::<CacheLine>();
/// The most cache lines of a row to prefetch. The processor fetches the rest by itself.
const PREFETCHED_LINES: usize = 4;

pub struct Column {
    width: usize,
    precision: Precision,
    row_bytes: usize,
    /// A chunk holds `1 << shift` rows.
    shift: u32,
    chunks: SmallVec<[Chunk; 1]>,
}

impl Column {
    pub fn new(width: usize, precision: Precision) -> Self {
        Self { width, precision, ..Self::of_bytes(width * precision.bytes()) }
    }

    /// A column whose rows are only used as [bytes](Self::row).
    pub fn of_bytes(row_bytes: usize) -> Self {
        let shift = (CHUNK_LINES * LINE_BYTES / row_bytes).max(1).ilog2();
        Self { width: 0, precision: Precision::Float32, row_bytes, shift, chunks: SmallVec::new() }
    }

    pub fn width(&self) -> usize {
        self.width
    }

    pub fn bytes(&self) -> usize {
        self.chunks.first().map_or(0, |chunk| self.chunks.len() * chunk.len() * LINE_BYTES)
    }

    /// The most bytes that the column's next step of growth takes.
    pub fn next_growth(&self) -> usize {
        self.chunks.first().map_or(0, |chunk| chunk.len() * LINE_BYTES)
    }

    /// The bytes needed to grow the capacity from `from` rows to `to`. Replacing the first chunk
    /// counts as freeing nothing, since the allocator may find no use for the hole.
    pub fn growth(&self, from: usize, to: usize) -> usize {
        let [old, new] = [from, to].map(|rows| self.chunk_lines(rows) * LINE_BYTES);
        let chunks = |rows: usize| rows.div_ceil(1 << self.shift);
        chunks(to) * new - if old == new { chunks(from) * old } else { 0 }
    }

    /// The cache lines of each chunk, in a column of `rows` rows.
    fn chunk_lines(&self, rows: usize) -> usize {
        (rows.next_power_of_two().min(1 << self.shift) * self.row_bytes).div_ceil(LINE_BYTES)
    }

    /// The row's chunk, and its place there.
    #[inline(always)]
    fn place(&self, row: Row) -> (usize, usize) {
        (row as usize >> self.shift, row as usize & ((1 << self.shift) - 1))
    }

    /// The chunk of a row as values of any type, and the row's place there.
    #[inline(always)]
    pub fn chunk<T: bytemuck::Pod>(&self, row: Row) -> (&[T], usize) {
        let (chunk, place) = self.place(row);
        (bytemuck::cast_slice(&self.chunks[chunk]), place)
    }

    #[inline(always)]
    pub fn chunk_mut<T: bytemuck::Pod>(&mut self, row: Row) -> (&mut [T], usize) {
        let (chunk, place) = self.place(row);
        (bytemuck::cast_slice_mut(&mut self.chunks[chunk]), place)
    }

    #[inline(always)]
    pub fn row(&self, row: Row) -> &[u8] {
        let (bytes, place) = self.chunk(row);
        &bytes[place * self.row_bytes..][..self.row_bytes]
    }

    #[inline(always)]
    pub fn row_mut(&mut self, row: Row) -> &mut [u8] {
        let len = self.row_bytes;
        let (bytes, place) = self.chunk_mut(row);
        &mut bytes[place * len..][..len]
    }

    #[inline(always)]
    pub fn prefetch(&self, row: Row) {
        let (lines, place) = self.chunk::<CacheLine>(row);
        let start = place * self.row_bytes;
        prefetch(&lines[start / LINE_BYTES]);
        if start % LINE_BYTES + self.row_bytes > LINE_BYTES {
            let more = start / LINE_BYTES + 1..(start + self.row_bytes).div_ceil(LINE_BYTES);
            lines[more].iter().take(PREFETCHED_LINES - 1).for_each(prefetch);
        }
    }

    /// Prefetches those of `rows` that exist, in a loop short enough to have many loads in flight.
    #[inline]
    pub fn prefetch_all(&self, rows: &[Row]) {
        if self.row_bytes > LINE_BYTES || !self.row_bytes.is_power_of_two() {
            return rows.iter().filter(|&&row| row != ABSENT).for_each(|&row| self.prefetch(row));
        }
        let chunks = &self.chunks[..];
        for (chunk, place) in rows.iter().map(|&row| self.place(row)) {
            let line = chunks.get(chunk).and_then(|it| it.get(place * self.row_bytes / LINE_BYTES));
            line.into_iter().for_each(prefetch);
        }
    }

    /// Copies the values of `rows` into `to`. Returns false if some are absent, and leaves their
    /// places untouched.
    pub fn gather(&self, rows: &[Row], to: &mut [f32]) -> bool {
        gather(self, rows, to)
    }

    /// Writes `values` to `rows`, for which the column must have room.
    pub fn scatter(&mut self, rows: &[Row], values: &[f32]) {
        scatter(self, rows, values);
    }

    /// Gives each value of a slot's `rows` the same `value`.
    pub fn fill(&mut self, rows: impl IntoIterator<Item = Row>, value: f32) {
        let width = self.width;
        for row in rows {
            let (to, place) = self.chunk_mut(row);
            to[place * width..][..width].fill(value);
        }
    }

    /// Makes room for a slot's `rows`, and fills them.
    pub fn extend(&mut self, rows: Range<usize>, value: f32) {
        self.make_room(rows.end);
        self.fill(rows.map(|row| row as Row), value);
    }

    /// Only the first chunk grows by steps, so that a small table stays small on every shard.
    #[inline]
    pub fn make_room(&mut self, rows: usize) {
        let lines = self.chunk_lines(rows);
        if let [first] = &mut self.chunks[..]
            && first.len() < lines
        {
            let mut larger = Chunk::zeroed(lines);
            larger[..first.len()].copy_from_slice(first);
            *first = larger;
        }
        while self.chunks.len() << self.shift < rows {
            self.chunks.push(Chunk::zeroed(lines));
        }
    }
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn gather(column: &Column, rows: &[Row], to: &mut [f32]) -> bool {
    let (precision, chunks, mut has_all) = (column.precision, &column.chunks[..], true);
    with_width(
        column.width,
        #[inline(always)]
        |width| {
            for (&row, to) in rows.iter().zip(to.chunks_exact_mut(width)) {
                if row == ABSENT {
                    has_all = false;
                } else if precision == Precision::Float32 {
                    let (chunk, place) = column.place(row);
                    let values: &[f32] = bytemuck::cast_slice(&chunks[chunk]);
                    to.copy_from_slice(&values[place * width..][..width]);
                } else {
                    let (bytes, place) = column.chunk(row);
                    precision.decode_into(&bytes[place * 2 * width..][..2 * width], to);
                }
            }
        },
    );
    has_all
}

#[multiversion(targets("x86_64+avx512f", "x86_64+avx2"))]
fn scatter(column: &mut Column, rows: &[Row], values: &[f32]) {
    let precision = column.precision;
    with_width(
        column.width,
        #[inline(always)]
        |width| {
            for (&row, values) in rows.iter().zip(values.chunks_exact(width)) {
                if precision == Precision::Float32 {
                    let (to, place) = column.chunk_mut(row);
                    to[place * width..][..width].copy_from_slice(values);
                } else {
                    let (to, place) = column.chunk_mut(row);
                    precision.encode_into(values, &mut to[place * 2 * width..][..2 * width]);
                }
            }
        },
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_keep_their_values_as_the_column_grows() {
        for precision in [Precision::Float32, Precision::Float16, Precision::Bfloat16] {
            for (width, rows) in [(1, 40_000), (3, 20_000), (16, 3000), (20_000, 3)] {
                let values = Vec::from_iter((0..rows * width).map(|place| (place % 251) as f32));
                let mut column = Column::new(width, precision);
                for (row, values) in values.chunks(width).enumerate() {
                    column.make_room(row + 1);
                    column.prefetch(row as Row);
                    column.scatter(&[row as Row], values);
                }
                let mut read = vec![0.0; values.len()];
                column.gather(&Vec::from_iter(0..rows as Row), &mut read);
                assert_eq!(read, values);
            }
        }
    }
}
