//! The parameter server's interface.

mod serve;
mod stub;

use std::path::PathBuf;
use std::time::Duration;

use sateen_model::{Append, Appended, Epoch, Position, Refusal, ServerId, ShardId};
use sateen_protocol::{Answered, Call, Frame};

use crate::{Increments, Order};
pub use serve::{serve_handed, serve_server};
pub use stub::{FrozenStub, HoldStub, ServerStub};

/// The head of a frame of appends: its sender and its receiver, and each append with its length.
type AppendsHead<A> = ([ServerId; 2], Vec<(A, usize)>);

/// One thread's side of a server's calls. Each is cancelled at an `await` if its caller goes away.
#[allow(async_fn_in_trait, reason = "RPC stays on one thread, so no future needs to be Send")]
pub trait ServerService: 'static {
    type Hold: HoldService;
    type Frozen: FrozenService;

    /// Returns the packed answer.
    async fn answer(&self, call: Call<'_>) -> Result<Vec<u8>, Refusal>;

    /// Writes the pulled values straight into the answer, where `answer` makes room for them.
    async fn take<'a>(
        &self,
        frame: &Frame<'_>,
        answer: impl FnOnce(usize) -> &'a mut [u8],
    ) -> Result<Answered, Refusal>;

    async fn append(
        &self,
        route: [ServerId; 2],
        appends: &[Append<&[u8]>],
    ) -> Result<Appended, Refusal>;

    /// The address of the job's master, as this server knows it.
    fn find_master(&self) -> Result<String, Refusal>;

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
