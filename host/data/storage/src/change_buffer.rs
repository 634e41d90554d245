//! Buffers the changes of one operation, encoded as the log entry that other replicas replay.

use bytemuck::Pod;
use sateen_model::Refusal;
use serde::{Deserialize, Serialize, Serializer};

use crate::journal::Journal;

#[derive(Default)]
pub(crate) struct ChangeBuffer {
    /// Whether changes are recorded. They are not while there is no other replica.
    pub(crate) is_kept: bool,
    bytes: Vec<u8>,
    /// What followers are told of the changes to weights.
    pub(crate) journal: Journal,
}

impl ChangeBuffer {
    pub(crate) fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.bytes)
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len()
    }

    pub(crate) fn add<T: Serialize>(&mut self, change: impl FnOnce() -> T) {
        if self.is_kept {
            postcard::to_io(&change(), &mut self.bytes).expect("a change can be encoded");
        }
    }
}

/// Decodes the changes of one log entry, in order.
pub(crate) fn changes<'a, T: Deserialize<'a>>(
    mut entry: &'a [u8],
) -> impl Iterator<Item = Result<T, Refusal>> {
    std::iter::from_fn(move || {
        let taken = postcard::take_from_bytes(
            Some(std::mem::take(&mut entry)).filter(|it| !it.is_empty())?,
        );
        Some(taken.map_err(|_| damaged()).map(|(change, rest)| {
            entry = rest;
            change
        }))
    })
}

pub(crate) fn damaged() -> Refusal {
    Refusal::Invalid("a change from another server is damaged".into())
}

/// Keys or values as raw bytes, so that encoding them is a single copy.
#[derive(Deserialize)]
pub(crate) struct Bulk<'a>(&'a [u8]);

impl<'a> Bulk<'a> {
    pub(crate) fn of<T: Pod>(values: &'a [T]) -> Self {
        Self(bytemuck::cast_slice(values))
    }

    pub(crate) fn values<T: Pod>(&self) -> Vec<T> {
        bytemuck::pod_collect_to_vec(self.0)
    }
}

impl Serialize for Bulk<'_> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(self.0)
    }
}
