//! What a follower asks a server for, and what it gets: the latest weights of the keys that have
//! changed since it last asked.

use bytemuck::Pod;
use derive_more::{Deref, DerefMut};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{Epoch, Parameter, ParameterId, ShardId};

/// In sync mode, shards with equal revisions hold one state of the model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Revision {
    pub step: u64,
    pub amendments: u64,
}

/// How much a follower has of one shard.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct FeedCursor {
    /// A place in the journal of the owner of this term.
    pub term: Epoch,
    pub offset: u64,
    /// While the shard is being copied: the next parameter, and the place in its scan.
    pub copy: Option<(ParameterId, u64)>,
}

/// A follower's request to one server. It can be repeated.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Feed {
    /// The shards in the order in which they use the room. One without a cursor is copied.
    pub shards: Vec<(ShardId, Option<FeedCursor>)>,
    /// The tables whose rows are wanted, in ascending order. `None` stands for all.
    pub tables: Option<Vec<ParameterId>>,
    /// A shard that has not come this far is read just as it does, if that happens soon.
    pub at: Option<Revision>,
    /// About the most bytes in the answer.
    pub room: u64,
}

#[derive(Debug, Serialize, Deserialize)]
pub enum Fed {
    /// A shard for which there was no room is left out.
    Whole(Vec<ShardChanges>),
    /// The packed changes are too large for a message, and wait on the server under a number.
    Parked { number: u64, bytes: u64 },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ShardChanges {
    pub shard: ShardId,
    /// Whether a copy begins, which replaces all that the follower has of the shard.
    pub is_reset: bool,
    pub cursor: FeedCursor,
    /// The shard's revision, if the follower lacks nothing after these changes.
    pub revision: Option<Revision>,
    /// All the model's parameters that the shard has, if they may have changed.
    pub parameters: Option<Vec<Parameter>>,
    pub rows: Vec<ChangedRows>,
}

/// Distinct rows of a table, or slices of a dense tensor.
#[derive(Debug, Serialize, Deserialize)]
pub struct ChangedRows {
    pub parameter: ParameterId,
    pub keys: Bulk<u64>,
    pub weights: Bulk<f32>,
    pub removed: Bulk<u64>,
}

impl ChangedRows {
    pub fn bytes(&self) -> usize {
        size_of_val(&self.keys[..])
            + size_of_val(&self.weights[..])
            + size_of_val(&self.removed[..])
    }
}

impl ShardChanges {
    pub fn bytes(&self) -> usize {
        let name = |it: &Parameter| size_of_val(it) + it.name().len() + it.optimizer().len();
        let listed: usize = self.parameters.iter().flatten().map(name).sum();
        let rows: usize = self.rows.iter().map(|it| size_of_val(it) + it.bytes()).sum();
        size_of_val(self) + listed + rows
    }
}

/// Numbers that are encoded as their bytes, in one copy.
#[derive(Debug, Default, Deref, DerefMut)]
pub struct Bulk<T>(pub Vec<T>);

impl<T: Pod> Serialize for Bulk<T> {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.serialize_bytes(bytemuck::cast_slice(self))
    }
}

impl<'de, T: Pod> Deserialize<'de> for Bulk<T> {
    fn deserialize<D: Deserializer<'de>>(from: D) -> Result<Self, D::Error> {
        match <&[u8]>::deserialize(from)? {
            bytes if bytes.len() % size_of::<T>() == 0 => {
                Ok(Self(bytemuck::pod_collect_to_vec(bytes)))
            }
            bytes => Err(de::Error::invalid_length(bytes.len(), &"whole numbers")),
        }
    }
}
