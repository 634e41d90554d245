//! A frame: all that a client has for one server at one moment, of any tables and tensors.
//!
//! Its head is packed. Its bulk is read where it arrives, and holds three runs: the sizes of the
//! parts, their keys, and their values. Each section's values are padded to four bytes.

use std::ops::Range;

use sateen_model::{
    MAX_SHARDS, ParameterRef, Part, Precision, Progress, Purpose, PushId, Refusal, Reply, ShardId,
    Stamp, Trainer,
};
use serde::{Deserialize, Serialize};

use crate::unpack;

/// The most parts in a frame, and the most sections. Its size bounds neither, as some are empty.
pub const MAX_PARTS: usize = 2 * MAX_SHARDS as usize;

/// A part's shard, its index, and its numbers of keys and values.
type Sizes = [u32; 4];

/// Why bytes cannot be decoded. No client sends such bytes, so they end their connection.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Malformed(pub String);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Head {
    pub sections: Vec<Section>,
    /// The end of the trainer's step, if this frame has all of its unacknowledged pushes. The
    /// roster's owner records it once they are all safe.
    pub end: Option<(Trainer, Progress)>,
}

/// The next `parts` parts of a frame, which are of one parameter. A server checks a section, and
/// finds its memory, before it takes any of it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Section {
    pub parameter: ParameterRef,
    /// The precision on the wire of the section's values, or of those that answer it.
    pub precision: Precision,
    pub intent: Intent,
    pub parts: u32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Intent {
    /// Reads weights. A sync trainer names its step, and a server behind that has been superseded.
    Pull { step: u64 },
    /// As a pull, of only those rows that may have changed since the step before began. Their
    /// values follow their places among the section's keys, of four bytes each.
    Refresh { step: u64 },
    /// Stores those rows, or slices of a dense tensor, that have no values yet.
    Initialize,
    /// Stages gradients or edits in sync mode, and otherwise applies them.
    Push(Stamp, Purpose),
    /// Reserves the memory for a push of these keys, for a while.
    Reserve(PushId, Purpose),
    /// Releases all of a push's reservations.
    Release(PushId),
}

impl Intent {
    pub fn is_read(&self) -> bool {
        matches!(self, Self::Pull { .. } | Self::Refresh { .. })
    }
}

/// A server's answer to a frame.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Answered {
    /// For each section, where its pulled values lie among the answer's bytes, or its refusal.
    pub outcomes: Vec<Result<Range<u32>, Refusal>>,
    /// The bytes up to which pushes of several frames need no reservation first.
    pub allowance: u64,
    /// The number of the server's threads that could each serve this client a connection.
    pub threads: u32,
    /// The roster's reply to [`Head::end`], if that did not have to wait.
    pub reply: Option<Reply>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Frame<'a> {
    pub head: Head,
    /// The parts of all sections, one section after another.
    parts: Vec<Part<'a>>,
}

fn padded(values: usize, precision: Precision) -> usize {
    (values * precision.bytes()).next_multiple_of(size_of::<f32>())
}

impl<'a> Frame<'a> {
    pub fn add(
        &mut self,
        (parameter, precision): (ParameterRef, Precision),
        intent: Intent,
        parts: impl IntoIterator<Item = Part<'a>>,
    ) {
        let before = self.parts.len();
        self.parts.extend(parts);
        let parts = (self.parts.len() - before) as u32;
        self.head.sections.push(Section { parameter, precision, intent, parts });
    }

    pub fn parts(&self) -> &[Part<'a>] {
        &self.parts
    }

    pub fn sections(&self) -> impl Iterator<Item = (&Section, &[Part<'a>])> {
        let mut rest = &self.parts[..];
        let sections = self.head.sections.iter();
        sections.map(move |it| (it, rest.split_off(..it.parts as usize).unwrap_or_default()))
    }

    pub fn bulk_len(&self) -> usize {
        let keys = self.parts.iter().map(|part| size_of::<Sizes>() + size_of_val(part.keys));
        let values = self.sections().map(|(section, parts)| {
            padded(parts.iter().map(|part| part.values.len()).sum(), section.precision)
        });
        keys.chain(values).sum()
    }

    /// Writes the bulk to `to`, which has [`Self::bulk_len`] bytes and is aligned to eight.
    pub fn write_bulk(&self, mut to: &mut [u8]) {
        let mut next = |bytes| to.split_off_mut(..bytes).unwrap_or_default();
        for Part { shard, index, keys, values } in &self.parts {
            let sizes: Sizes = [shard.0, *index, keys.len() as u32, values.len() as u32];
            next(size_of::<Sizes>()).copy_from_slice(bytemuck::bytes_of(&sizes));
        }
        for Part { keys, .. } in &self.parts {
            next(size_of_val(*keys)).copy_from_slice(bytemuck::cast_slice(keys));
        }
        for (Section { precision, .. }, parts) in self.sections() {
            let mut count = 0;
            for Part { values, .. } in parts.iter().filter(|part| !part.values.is_empty()) {
                precision.encode_into(values, next(values.len() * precision.bytes()));
                count += values.len();
            }
            next(padded(count, *precision) - count * precision.bytes());
        }
    }

    /// Reads a frame whose `bulk` is aligned to eight bytes. Only 16-bit values are copied, to
    /// `widened`.
    pub fn decode(
        head: &[u8],
        mut bulk: &'a [u8],
        widened: &'a mut Vec<f32>,
    ) -> Result<Self, Malformed> {
        let too_many = || Malformed(format!("a frame can hold at most {MAX_PARTS} parts"));
        // The head begins with the number of its sections, which take far more room once decoded.
        if unpack::<usize>(head)? > MAX_PARTS {
            return Err(too_many());
        }
        let head: Head = unpack(head)?;
        let count = head.sections.iter().map(|section| section.parts as usize).sum::<usize>();
        if count > MAX_PARTS {
            return Err(too_many());
        }
        let sizes: &[Sizes] = take(&mut bulk, count)?;
        let mut keys: &[u64] = take(&mut bulk, sizes.iter().map(|it| it[2] as usize).sum())?;

        let (mut rest, mut in_place) = (sizes, Vec::with_capacity(head.sections.len()));
        widened.clear();
        for Section { precision, parts, .. } in &head.sections {
            let own = rest.split_off(..*parts as usize).unwrap_or_default();
            let count = own.iter().map(|it| it[3] as usize).sum();
            let values: &[f32] = take(&mut bulk, padded(count, *precision) / size_of::<f32>())?;
            let is_narrow = *precision != Precision::Float32 && count > 0;
            if is_narrow {
                let (start, bytes) = (widened.len(), bytemuck::cast_slice::<_, u8>(values));
                widened.resize(start + count, 0.0);
                precision.decode_into(&bytes[..count * precision.bytes()], &mut widened[start..]);
            }
            in_place.push((own, (!is_narrow).then_some(values)));
        }
        if !bulk.is_empty() {
            return Err(Malformed("a frame has more bytes than its parts need".into()));
        }

        let (mut widened, mut parts) = (&widened[..], Vec::with_capacity(count));
        for (sizes, mut values) in in_place {
            let values = values.as_mut().unwrap_or(&mut widened);
            parts.extend(sizes.iter().map(|&[shard, index, key_count, value_count]| Part {
                shard: ShardId(shard),
                index,
                keys: keys.split_off(..key_count as usize).unwrap_or_default(),
                values: values.split_off(..value_count as usize).unwrap_or_default(),
            }));
        }
        Ok(Self { head, parts })
    }
}

/// Takes `count` values from the start of `bulk`.
fn take<'a, T: bytemuck::Pod>(bulk: &mut &'a [u8], count: usize) -> Result<&'a [T], Malformed> {
    if count == 0 {
        return Ok(&[]);
    }
    let bytes = bulk.split_off(..count * size_of::<T>());
    let values = bytes.and_then(|bytes| bytemuck::try_cast_slice(bytes).ok());
    values.ok_or_else(|| Malformed("a frame has fewer bytes than its parts need".into()))
}

#[cfg(test)]
mod properties;
