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

use crate::{Increments, Order, Parcel};
pub use serve::serve_server;
pub use stub::{FrozenStub, HoldStub, ServerStub};

/// Any call may be repeated, and is dropped at an `await` when its caller goes away.
///
/// A call about shards that this server does not own is refused as stale. A change is answered once
/// every copy has it.
#[allow(async_fn_in_trait, reason = "RPC stays on one thread, so no future needs to be Send")]
pub trait ServerService: 'static {
    type Hold: HoldService;
    type Frozen: FrozenService;

    /// Creates a parameter, or checks it against the one of that name. Returns the rows or slices
    /// that `shards` have of it.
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

    /// Stages gradients or edits in sync mode, and applies them otherwise: all parts, or for lack of memory
    /// none. Returns the bytes up to which a push of several messages need not reserve first.
    async fn push(&self, parcel: Parcel, stamp: Stamp) -> Result<u64, Refusal>;

    /// Keeps the memory for a push of these keys, for a while. Parts without any keys give up all
    /// that is kept for that push. Returns what a push does.
    async fn reserve(&self, parcel: Parcel, stamp: Stamp) -> Result<u64, Refusal>;

    /// For the owner of the roster.
    async fn ask(&self, request: Request) -> Result<Reply, Refusal>;

    async fn query(&self, query: Query) -> Result<Answer, Refusal>;

    /// Installs `map` if it is the later one. Otherwise returns the server's own, if that is later.
    async fn exchange(&self, map: ShardMap) -> Result<Option<Arc<ShardMap>>, Refusal>;

    /// Applies a step or an amendment that the roster has closed.
    async fn close(&self, closing: Closing, shards: Vec<ShardId>) -> Result<(), Refusal>;

    /// Takes in stretches of logs. `None` stands for one whose sender has another map.
    async fn append(&self, route: [ServerId; 2], appends: Vec<Append>)
    -> Result<Appended, Refusal>;

    /// Returns as soon as its state is another than `seen`, and in a moment anyway.
    async fn report(&self, master: Epoch, seen: Option<ServerState>) -> Result<Report, Refusal>;

    async fn order(&self, master: Epoch, order: Order) -> Result<serde_json::Value, Refusal>;

    /// For the owner of the roster: keeps the job from passing the returned step while the hold
    /// lives. That is `step`, unless the job has passed it.
    async fn hold(&self, master: Epoch, step: u64) -> Result<(u64, Self::Hold), Refusal>;

    /// Keeps what `shards` hold now, which in sync mode must be `step`.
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
    /// Waits for the held step. With a `lease`, the hold ends by itself that long after.
    async fn reach(&self, lease: Option<Duration>) -> Result<Position, Refusal>;
}

#[allow(async_fn_in_trait, reason = "RPC stays on one thread, so no future needs to be Send")]
pub trait FrozenService: 'static {
    /// Writes the shards to `folder`. Returns their share of the manifest.
    async fn save(&self, folder: PathBuf) -> Result<Vec<u8>, Refusal>;
}
