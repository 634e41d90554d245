//! What a coordination store holds, and what can be asked of it.
//!
//! The store is a tree of small entries. ZooKeeper calls them nodes, which in Sateen are machines.

use serde::{Deserialize, Serialize};

/// The limit on the data and paths of one commit. ZooKeeper takes a request of just under 1 MiB,
/// and each operation also carries the tree's root and an ACL.
pub const MAX_COMMIT_BYTES: usize = 900_000;
const MAX_OPS: usize = 128;
const MAX_PATH_BYTES: usize = 1024;
const MAX_NAME_BYTES: usize = 255;

/// An entry's metadata. Revisions are the store's own, and grow with every commit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    /// The revisions of the entry's creation, and of the last changes to its data and its children.
    pub created: u64,
    pub modified: u64,
    pub children_changed: u64,
    /// How often the entry's data was set.
    pub version: u32,
    /// The session that owns the entry, if it is ephemeral.
    pub session: Option<u64>,
}

/// The part of an entry that a read asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Aspect {
    Data,
    Children,
}

/// An entry, with the aspect that was read. The other aspect is empty.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    pub stat: Stat,
    pub data: Vec<u8>,
    /// The children's names, sorted.
    pub children: Vec<String>,
}

/// A version of an entry's aspect. Every change alters it, unless the entry ends up missing again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark(pub u64);

impl Mark {
    pub const MISSING: Self = Self(u64::MAX);

    pub fn of(stat: Option<Stat>, aspect: Aspect) -> Self {
        match (stat, aspect) {
            (None, _) => Self::MISSING,
            (Some(stat), Aspect::Data) => Self(stat.modified),
            (Some(stat), Aspect::Children) => Self(stat.children_changed),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Creation {
    /// The entry stays until it is deleted.
    Persistent,
    /// The entry ends with its creator's session, and can have no children.
    Ephemeral,
    /// Persistent, with ten digits added to its name: the number of its parent's earlier children.
    Sequential,
    /// Both ephemeral and sequential.
    EphemeralSequential,
}

impl Creation {
    pub fn is_ephemeral(self) -> bool {
        matches!(self, Self::Ephemeral | Self::EphemeralSequential)
    }

    pub fn is_sequential(self) -> bool {
        matches!(self, Self::Sequential | Self::EphemeralSequential)
    }
}

/// One operation of a commit. With a `version`, it fails unless the entry has that version.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    Create { path: String, data: Vec<u8>, how: Creation },
    Set { path: String, data: Vec<u8>, version: Option<u32> },
    Delete { path: String, version: Option<u32> },
    Check { path: String, version: Option<u32> },
}

impl Op {
    /// Creates an entry, whose parent must exist.
    pub fn create(path: impl Into<String>, data: impl Into<Vec<u8>>, how: Creation) -> Self {
        Self::Create { path: path.into(), data: data.into(), how }
    }

    pub fn set(path: impl Into<String>, data: impl Into<Vec<u8>>, version: Option<u32>) -> Self {
        Self::Set { path: path.into(), data: data.into(), version }
    }

    /// Deletes an entry, which must have no children.
    pub fn delete(path: impl Into<String>, version: Option<u32>) -> Self {
        Self::Delete { path: path.into(), version }
    }

    /// Changes nothing, but fails the commit unless the entry exists.
    pub fn check(path: impl Into<String>, version: Option<u32>) -> Self {
        Self::Check { path: path.into(), version }
    }

    pub fn path(&self) -> &str {
        let (Self::Create { path, .. }
        | Self::Set { path, .. }
        | Self::Delete { path, .. }
        | Self::Check { path, .. }) = self;
        path
    }
}

/// Why an operation does not fit the tree as it is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum Conflict {
    #[error("it does not exist, or its parent does not")]
    Missing,
    #[error("it exists already")]
    Exists,
    #[error("it has another version")]
    Version,
    #[error("it has children")]
    HasChildren,
    #[error("its parent is ephemeral")]
    EphemeralParent,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum StoreError {
    /// The operation at this index conflicts with the tree. The commit changed nothing.
    #[error("operation {0} of a commit has failed: {1}")]
    Conflict(usize, Conflict),
    /// The request is wrong, and changed nothing.
    #[error("{0}")]
    Invalid(String),
    /// The request was valid, but the store will not carry it out.
    #[error("{0}")]
    Failed(String),
    /// There was no answer, so a commit may or may not have happened.
    #[error("the connection to the store was lost: {0}")]
    Lost(String),
    /// As [`Self::Lost`], and the session's ephemeral entries are gone or soon will be.
    #[error("the session with the store has expired")]
    Expired,
}

pub fn check_path(path: &str) -> Result<(), StoreError> {
    // ZooKeeper checks UTF-16 units, and refuses most from the surrogates on.
    let is_plain = |letter: char| !letter.is_control() && letter < '\u{d7ff}';
    let is_name = |name: &str| {
        (1..=MAX_NAME_BYTES).contains(&name.len())
            && ![".", ".."].contains(&name)
            && name.chars().all(is_plain)
    };
    let names = path.strip_prefix('/').filter(|_| path.len() <= MAX_PATH_BYTES);
    if names.is_some_and(|names| names.is_empty() || names.split('/').all(is_name)) {
        return Ok(());
    }
    let shown: String = path.chars().take(MAX_NAME_BYTES).collect();
    Err(StoreError::Invalid(format!(
        "{shown:?} is not a path such as \"/a/b\", of up to {MAX_PATH_BYTES} bytes, whose names \
         have 1 to {MAX_NAME_BYTES} bytes and no control characters or emoji"
    )))
}

/// Refuses a commit that the embedded store or ZooKeeper would refuse, whatever the tree holds.
pub fn check_commit(ops: &[Op]) -> Result<(), StoreError> {
    let invalid = |why: String| Err(StoreError::Invalid(why));
    let mut bytes = 0;
    for op in ops {
        let path = op.path();
        check_path(path)?;
        let (data, version) = match op {
            Op::Create { .. } | Op::Delete { .. } if path == "/" => {
                return invalid("the root can be neither created nor deleted".into());
            }
            Op::Create { data, how, .. } if how.is_sequential() => {
                check_path(&format!("{path}{:010}", 0)).map(|()| (data.len(), None))?
            }
            Op::Create { data, .. } => (data.len(), None),
            Op::Set { data, version, .. } => (data.len(), *version),
            Op::Delete { version, .. } | Op::Check { version, .. } => (0, *version),
        };
        if version.is_some_and(|version| i32::try_from(version).is_err()) {
            return invalid(format!("{path}: a version is at most {}", i32::MAX));
        }
        bytes += path.len() + data;
    }
    if ops.len() > MAX_OPS || bytes > MAX_COMMIT_BYTES {
        return invalid(format!(
            "a commit can have {MAX_OPS} operations and {MAX_COMMIT_BYTES} bytes, not {} and {bytes}",
            ops.len()
        ));
    }
    Ok(())
}

/// A path's parent and its own name. `None` for the root.
pub fn split_path(path: &str) -> Option<(&str, &str)> {
    let (parent, name) = path.rsplit_once('/').filter(|(_, name)| !name.is_empty())?;
    Some((if parent.is_empty() { "/" } else { parent }, name))
}
