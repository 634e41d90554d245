//! The parameter server's interface.

mod serve;
mod stub;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use sateen_model::{
    Answer, Append, Appended, Closing, Epoch, Parameter, Position, Query, Refusal, Reply, Report,
    Request, ServerId, ServerState, ShardId, ShardMap, Stamp,
};
use serde::{Deserialize, Serialize};

use crate::{Increments, Order, Parcel};
pub use serve::serve_server;
pub use stub::{FrozenStub, HoldStub, ServerStub};

/// A server's calls. Each can be repeated, and is cancelled at an `await` if its caller goes away.
///
/// A call about shards that this server does not own is refused as stale. A change is answered once
/// every replica has it.
#[allow(async_fn_in_trait, reason = "RPC stays on one thread, so no future needs to be Send")]
pub trait ServerService: 'static {
    type Hold: HoldService;
    type Frozen: FrozenService;

    /// Creates a parameter, or checks it against the one of that name. Returns the number of its
    /// rows or slices in `shards`.
    async fn declare(&self, parameter: Parameter, shards: Vec<ShardId>) -> Result<u64, Refusal>;

    /// Stores those rows, or slices of a dense tensor, that have no values yet.
    async fn initialize(&self, parcel: Parcel) -> Result<(), Refusal>;

    /// Writes the values of the parts' keys, in the parcel's precision, straight into the answer.
    /// `answer` makes room there for a number of bytes, aligned for values.
    async fn pull<'a>(
        &self,
        parcel: Parcel,
        answer: impl FnOnce(usize) -> &'a mut [u8],
    ) -> Result<(), Refusal>;

    /// Stages gradients or edits in sync mode, and otherwise applies them: all parts, or none if
    /// memory is short. Returns how many bytes a multi-message push may send without `reserve`.
    async fn push(&self, parcel: Parcel, stamp: Stamp) -> Result<u64, Refusal>;

    /// Reserves the memory for a push of these keys, for a while. Parts without any keys release
    /// that push's whole reservation. Returns the same as `push`.
    async fn reserve(&self, parcel: Parcel, stamp: Stamp) -> Result<u64, Refusal>;

    /// Answers a request to the roster, which this server must own.
    async fn ask(&self, request: Request) -> Result<Reply, Refusal>;

    async fn query(&self, query: Query) -> Result<Answer, Refusal>;

    /// Installs `map` if it is the later one. Otherwise returns the server's own, if that is later.
    async fn exchange(&self, map: ShardMap) -> Result<Option<Arc<ShardMap>>, Refusal>;

    /// Applies a step or an amendment that the roster has closed.
    async fn close(&self, closing: Closing, shards: Vec<ShardId>) -> Result<(), Refusal>;

    /// Appends to replicated shard logs. An extent is `None` if its sender has another shard map.
    async fn append(&self, route: [ServerId; 2], appends: Vec<Append>)
    -> Result<Appended, Refusal>;

    /// Long-polls the server's report: returns once its state differs from `seen`, or soon anyway.
    async fn report(&self, master: Epoch, seen: Option<ServerState>) -> Result<Report, Refusal>;

    async fn order(&self, master: Epoch, order: Order) -> Result<serde_json::Value, Refusal>;

    /// Has the roster, which this server must own, keep the job from passing the returned step
    /// while the hold lives. That is `step`, unless the job has passed it.
    async fn hold(&self, master: Epoch, step: u64) -> Result<(u64, Self::Hold), Refusal>;

    /// Takes a snapshot of `shards`, which in sync mode must be at `step`.
    async fn freeze(
        &self,
        master: Epoch,
        step: u64,
        shards: Vec<ShardId>,
        increments: Option<Increments>,
    ) -> Result<Self::Frozen, Refusal>;
}

#[allow(async_fn_in_trait, reason = "RPC stays on one thread, so no future needs to be Send")]
pub trait HoldService: 'static {
    /// Waits until the job reaches the held step. With a `lease`, the hold expires that long after.
    async fn reach(&self, lease: Option<Duration>) -> Result<Position, Refusal>;
}

#[allow(async_fn_in_trait, reason = "RPC stays on one thread, so no future needs to be Send")]
pub trait FrozenService: 'static {
    /// Writes the shards to `folder`. Returns their share of the manifest.
    async fn save(&self, folder: PathBuf) -> Result<Vec<u8>, Refusal>;
}

/// One variant for each [`ServerService`] method that goes through the schema's `ask`.
#[derive(Serialize, Deserialize)]
enum Call {
    Declare(Parameter, Vec<ShardId>),
    Ask(Request),
    Query(Query),
    Exchange(ShardMap),
    Close(Closing, Vec<ShardId>),
    Report(Epoch, Option<ServerState>),
}
