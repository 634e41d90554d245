//! A batch of labelled records with sparse features.

use std::ops::Range;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Examples {
    /// The features of all records, one record after another.
    pub(crate) ids: Vec<u64>,
    pub(crate) values: Vec<f32>,
    /// Each record's label, and where its features end.
    records: Vec<(bool, usize)>,
}

impl Examples {
    pub(crate) fn len(&self) -> usize {
        self.records.len()
    }

    pub(crate) fn clear(&mut self) {
        self.records.clear();
        self.drop_features();
    }

    pub(crate) fn add_feature(&mut self, id: u64, value: f32) {
        self.ids.push(id);
        self.values.push(value);
    }

    /// Makes a record of the features that were added since the last one.
    pub(crate) fn end_record(&mut self, label: bool) {
        self.records.push((label, self.ids.len()));
    }

    /// Forgets the features that were added since the last record.
    pub(crate) fn drop_features(&mut self) {
        let end = self.records.last().map_or(0, |&(_, end)| end);
        self.ids.truncate(end);
        self.values.truncate(end);
    }

    pub(crate) fn records(&self) -> impl Iterator<Item = (bool, Range<usize>)> {
        self.records
            .iter()
            .scan(0, |start, &(label, end)| Some((label, std::mem::replace(start, end)..end)))
    }
}
