//! The parts of one pull or push, kept in a few flat buffers however many there are.

use std::ops::Range;
use std::sync::Arc;

use sateen_model::{Part, ShardId};

/// The keys of one parameter, cut into parts.
#[derive(Clone, Debug, Default)]
pub struct Keys {
    pub all: Vec<u64>,
    pub spans: Vec<Span>,
}

/// Where one part lies among all keys, and among all their values.
#[derive(Clone, Debug, Default)]
pub struct Span {
    pub shard: ShardId,
    pub index: u32,
    pub keys: Range<usize>,
    pub values: Range<usize>,
}

impl Keys {
    /// Adds a part after the others. Its `keys` have `values` values in all.
    pub fn add(&mut self, shard: ShardId, index: u32, keys: &[u64], values: usize) {
        let (first_key, first_value) = (self.all.len(), self.values());
        self.all.extend_from_slice(keys);
        let (keys, values) = (first_key..self.all.len(), first_value..first_value + values);
        self.spans.push(Span { shard, index, keys, values });
    }

    /// The number of values that all the keys have.
    pub fn values(&self) -> usize {
        self.spans.last().map_or(0, |span| span.values.end)
    }

    /// The same parts without their keys.
    pub(crate) fn emptied(&self) -> Self {
        let empty = |&Span { shard, index, .. }: &Span| Span { shard, index, ..Span::default() };
        Self { all: Vec::new(), spans: self.spans.iter().map(empty).collect() }
    }

    /// The part at `place`, with its share of `values` unless there are none.
    pub(crate) fn part<'a>(&'a self, place: usize, values: &'a [f32]) -> Part<'a> {
        let Span { shard, index, keys, values: own } = self.spans[place].clone();
        Part { shard, index, keys: &self.all[keys], values: values.get(own).unwrap_or_default() }
    }
}

/// Keys with their values, or with none.
#[derive(Clone, Debug, Default)]
pub struct Parts {
    pub keys: Arc<Keys>,
    pub values: Vec<f32>,
}

impl<'a> FromIterator<Part<'a>> for Parts {
    fn from_iter<I: IntoIterator<Item = Part<'a>>>(parts: I) -> Self {
        let (mut keys, mut values) = (Keys::default(), Vec::new());
        for part in parts {
            keys.add(part.shard, part.index, part.keys, part.values.len());
            values.extend_from_slice(part.values);
        }
        Self { keys: keys.into(), values }
    }
}
