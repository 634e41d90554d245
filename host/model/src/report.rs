//! What a server tells its peers and its master about itself.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Epoch, Layout, ShardId, Slot, VersionId};

/// A stretch of one shard's log, from one of its holders to another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Append {
    pub shard: ShardId,
    pub term: Epoch,
    /// Where `bytes` begin in the log, and where the sender's log ends.
    pub at: u64,
    pub end: u64,
    /// Every other holder has the log up to here.
    pub shared: u64,
    /// For a learner: the epoch of its attempt, and where its log begins.
    pub start: Option<(Epoch, u64)>,
    /// They travel beside the rest.
    #[serde(skip)]
    pub bytes: Vec<u8>,
}

/// How much of a log a holder has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    /// The end of its last whole entry.
    pub whole: u64,
    pub received: u64,
}

/// The answer to a message of [`Append`]s.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Appended {
    /// One for each append, which is `None` if that was stale.
    pub extents: Vec<Option<Extent>>,
    /// The bytes by which shards can still grow on the server that answers.
    pub room: u64,
}

/// What a server has found out about the memory where it runs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// Servers that have the same one run on one kernel, whatever their nodes are called.
    pub machine: String,
    pub machine_bytes: u64,
    /// The highest limit that this server could have, were it alone there.
    pub most_bytes: u64,
}

/// What the master acts on, and so hears of at once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServerState {
    /// Of its shard map.
    pub epoch: Epoch,
    /// Its shards whose learner has caught up, each with the epoch of that attempt.
    pub taught: Vec<(ShardId, Epoch)>,
    /// Of the plan of optimizers that it follows, and what came of that plan's candidate: the
    /// slots of the version before it, and its own layout.
    pub revision: u64,
    pub candidate: Option<Result<(Vec<Slot>, Layout), String>>,
    /// Of the versions from which another has taken over here.
    pub faults: BTreeMap<VersionId, String>,
    /// The last request that it has told of refusing for lack of memory, with a rising number.
    pub full: Option<(u64, String)>,
    /// The same for an update that it has left out, because the result overflowed.
    pub overflow: Option<(u64, String)>,
    pub failure: Option<Failure>,
}

/// Why a server can no longer train.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub reason: String,
    /// In sync mode, the step that it could not apply.
    pub step: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub server_state: ServerState,
    /// The job's, if it owns the roster.
    pub step: Option<u64>,
    /// The bytes of all that grows with the model, and the most that it takes.
    pub memory_used: u64,
    pub memory_limit: u64,
    pub host: Option<Host>,
    /// The bytes of each shard that it owns.
    pub sizes: BTreeMap<ShardId, u64>,
    /// The share of their recent time that its threads spent on shards.
    pub load: f64,
    /// The calls of each optimizer since the last report, and their time.
    pub calls: BTreeMap<String, (u64, Duration)>,
}
