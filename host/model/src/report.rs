//! What a server sends to its peers to replicate logs, and what it reports to its master.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::{Epoch, Layout, ShardId, Slot, TrainerId, VersionId};

/// A stretch of one shard's log, from one of its holders to another.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Append<Bytes: Default = Vec<u8>> {
    pub shard: ShardId,
    pub term: Epoch,
    /// Where `bytes` begin in the log, and where the sender's log ends.
    pub at: u64,
    pub end: u64,
    /// The watermark up to which every other holder has the log.
    pub shared: u64,
    /// For a learner: the epoch of its copy attempt, and the offset at which its log begins.
    pub start: Option<(Epoch, u64)>,
    /// The log's bytes, which are sent beside the serialized fields.
    #[serde(skip)]
    pub bytes: Bytes,
}

impl Append {
    /// The same append with `bytes`, which a receiver reads where they have arrived.
    pub fn with<'a>(&self, bytes: &'a [u8]) -> Append<&'a [u8]> {
        let Self { shard, term, at, end, shared, start, .. } = *self;
        Append { shard, term, at, end, shared, start, bytes }
    }
}

/// How much of a log a holder has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Extent {
    /// The end of the holder's last complete entry.
    pub whole: u64,
    pub received: u64,
}

/// The answer to a message of [`Append`]s.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Appended {
    /// The receiver's extent for each append, or `None` if that append was stale.
    pub extents: Vec<Option<Extent>>,
    /// The bytes by which shards can still grow on the server that answers.
    pub room: u64,
}

/// What a server has found out about the memory of its machine.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Host {
    /// The machine's id. Servers with the same id share a kernel, whatever their nodes are called.
    pub machine: String,
    pub machine_bytes: u64,
    /// The highest memory limit that this server could have, if it were alone on the machine.
    pub most_bytes: u64,
}

/// The part of a server's report that the master acts on, and so is told of at once.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct ServerState {
    /// The epoch of the server's shard map.
    pub epoch: Epoch,
    /// The server's shards whose learner has caught up, each with the epoch of that copy attempt.
    pub caught_up: Vec<(ShardId, Epoch)>,
    /// The revision of the optimizer plan that the server follows, and the result of loading that
    /// plan's candidate: the slots of the version before it, and the candidate's layout.
    pub revision: u64,
    pub candidate: Option<Result<(Vec<Slot>, Layout), String>>,
    /// The fault of each optimizer version from which this server has fallen back.
    pub faults: BTreeMap<VersionId, String>,
    /// The last reported refusal for lack of memory: a rising number, and the reason.
    pub full: Option<(u64, String)>,
    /// The same for the last update that was left out because its result overflowed.
    pub overflow: Option<(u64, String)>,
    pub failure: Option<Failure>,
}

/// Why a server can no longer train.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    pub reason: String,
    /// In sync mode, the step that the server could not apply.
    pub step: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    pub server_state: ServerState,
    /// The job's step, if this server owns the roster.
    pub step: Option<u64>,
    /// The trainers that wait for other trainers at this moment, if it owns the roster.
    pub held_up: Vec<TrainerId>,
    /// The bytes of all that grows with the model, and the server's limit on them.
    pub memory_used: u64,
    pub memory_limit: u64,
    pub host: Option<Host>,
    /// The size in bytes of each shard that the server owns.
    pub sizes: BTreeMap<ShardId, u64>,
    /// The share of recent time in which the server could not have taken more work.
    pub load: f64,
    /// The number of calls of each optimizer since the last report, and their total time.
    pub calls: BTreeMap<String, (u64, Duration)>,
}
