//! The weights of a table's rows, or one of its slots, in chunks that never move once full.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use sateen_model::prefetch;

use crate::index::Row;

/// 64 KiB.
const CHUNK_VALUES: usize = 16_384;
const LINE_VALUES: usize = 16;

/// A cache line, so that a row of 16 values costs one miss and not two.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C, align(64))]
struct Line([f32; LINE_VALUES]);

pub(crate) struct Column {
    width: usize,
    /// A chunk holds `1 << shift` rows.
    shift: u32,
    chunks: Vec<Vec<Line>>,
}

impl Column {
    pub(crate) fn new(width: usize) -> Self {
        Self { width, shift: (CHUNK_VALUES / width).max(1).ilog2(), chunks: Vec::new() }
    }

    pub(crate) fn width(&self) -> usize {
        self.width
    }

    /// The row's chunk, and its first value there.
    #[inline]
    fn place(&self, row: Row) -> (usize, usize) {
        let row = row as usize;
        (row >> self.shift, (row & ((1 << self.shift) - 1)) * self.width)
    }

    #[inline]
    pub(crate) fn row(&self, row: Row) -> &[f32] {
        let (chunk, start) = self.place(row);
        &bytemuck::cast_slice(&self.chunks[chunk])[start..start + self.width]
    }

    #[inline]
    pub(crate) fn prefetch(&self, row: Row) {
        let (chunk, start) = self.place(row);
        prefetch(&self.chunks[chunk][start / LINE_VALUES]);
    }

    /// `row` is a stored one, or the next.
    #[inline]
    pub(crate) fn set(&mut self, row: Row, values: &[f32]) {
        let (chunk, start) = self.place(row);
        let end = start + self.width;
        if self.chunks.get(chunk).is_none_or(|lines| lines.len() * LINE_VALUES < end) {
            self.grow(chunk, end);
        }
        bytemuck::cast_slice_mut(&mut self.chunks[chunk])[start..end].copy_from_slice(values);
    }

    /// Gives each value of `rows`, which begin at the next, the same `value`.
    pub(crate) fn fill(&mut self, rows: Range<usize>, value: f32) {
        if !rows.is_empty() {
            let values = vec![value; self.width];
            rows.for_each(|row| self.set(row as Row, &values));
        }
    }

    /// Only the first chunk grows by steps, so that a small table stays small on every shard.
    #[cold]
    fn grow(&mut self, chunk: usize, values: usize) {
        let full = (self.width << self.shift).div_ceil(LINE_VALUES);
        let lines = if chunk == 0 { full.min(2 * values.div_ceil(LINE_VALUES)) } else { full };
        if chunk == self.chunks.len() {
            self.chunks.push(Vec::new());
        }
        let chunk = &mut self.chunks[chunk];
        chunk.reserve_exact(lines - chunk.len());
        chunk.resize(lines, Line::zeroed());
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rows_keep_their_values_as_the_column_grows() {
        for (width, rows) in [(1, 40_000), (3, 20_000), (16, 3000), (20_000, 3)] {
            let values = |row: Row| {
                (0..width).map(|i| (row as usize * width + i) as f32).collect::<Vec<_>>()
            };
            let mut column = Column::new(width);
            (0..rows).for_each(|row| column.set(row, &values(row)));
            assert!((0..rows).all(|row| column.row(row) == values(row)));
        }
    }
}
