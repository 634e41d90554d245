//! The values of one record, by column, whatever file it came from.

use std::ops::{Index, Range};

/// A column has one value, unless it is a list. Values are trimmed of spaces.
#[derive(Clone, Debug, Default)]
pub(crate) struct Row {
    /// A reader writes the text of all values here.
    pub(crate) bytes: Vec<u8>,
    values: Vec<Range<usize>>,
    /// For each column, its part of `values`.
    columns: Vec<Range<usize>>,
}

impl Row {
    pub(crate) fn clear(&mut self) {
        self.bytes.clear();
        self.values.clear();
        self.columns.clear();
    }

    /// Takes this part of `bytes` as a value of the next column.
    pub(crate) fn add_value(&mut self, place: Range<usize>) {
        self.values.push(place);
    }

    /// Ends the current column. A column without a value gets an empty one.
    pub(crate) fn end_column(&mut self) {
        let start = self.columns.last().map_or(0, |last| last.end);
        if start == self.values.len() {
            self.values.push(0..0);
        }
        self.columns.push(start..self.values.len());
    }

    pub(crate) fn width(&self) -> usize {
        self.columns.len()
    }

    /// The width without the empty columns at the end.
    pub(crate) fn used(&self) -> usize {
        (0..self.width()).rfind(|&at| !self[at].is_empty()).map_or(0, |last| last + 1)
    }

    pub(crate) fn values(&self, column: usize) -> impl Iterator<Item = &[u8]> {
        let values = &self.values[self.columns.get(column).cloned().unwrap_or_default()];
        values.iter().map(|place| self.bytes[place.clone()].trim_ascii())
    }

    /// The first value of each column.
    pub(crate) fn fields(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.width()).map(|column| &self[column])
    }
}

/// A column's first value, which is empty beyond the row's end.
impl Index<usize> for Row {
    type Output = [u8];

    fn index(&self, column: usize) -> &[u8] {
        self.values(column).next().unwrap_or_default()
    }
}
