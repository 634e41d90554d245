//! The parameter server's interface.

mod serve;
mod stub;

use std::path::PathBuf;

use sateen_model::{Epoch, Parameter, ParameterId, Progress, Refusal, ShardMap, Stamp, Trainer};

use crate::{Order, Parcel};
use sateen_model::Position;
pub use serve::serve_server;
pub use stub::{HoldStub, ServerStub};

/// Any call may be repeated, and is dropped at an `await` when its caller goes away.
#[allow(async_fn_in_trait, reason = "RPC stays on one thread, so no future needs to be Send")]
pub trait ServerService: 'static {
    type Hold: HoldService;

    /// Creates a parameter, or checks it against the one of that name. For a dense tensor it
    /// waits until the server has initial values, or returns true if the caller should send them.
    async fn declare(&self, parameter: Parameter, by: Option<Trainer>) -> Result<bool, Refusal>;

    /// Stores those rows, or slices of a dense tensor, that have no values yet.
    async fn initialize(&self, parcel: Parcel) -> Result<(), Refusal>;

    /// The values of each part's keys.
    async fn pull(&self, parcel: Parcel) -> Result<Vec<Vec<f32>>, Refusal>;

    /// Stages gradients in sync mode, and applies them otherwise.
    async fn push(&self, parcel: Parcel, stamp: Stamp) -> Result<(), Refusal>;

    /// Ends a trainer's step, and returns once the mode lets it begin the next.
    async fn end(&self, epoch: Epoch, trainer: Trainer, progress: Progress) -> Result<(), Refusal>;

    /// No later step waits for this trainer.
    async fn leave(&self, trainer: Trainer) -> Result<(), Refusal>;

    /// The rows of a table that this server stores.
    async fn rows(&self, epoch: Epoch, table: ParameterId) -> Result<u64, Refusal>;

    /// Returns the job's step once it is at least `step`, or no trainer is left.
    async fn await_step(&self, step: u64) -> Result<u64, Refusal>;

    async fn assign(&self, master: Epoch, map: ShardMap) -> Result<(), Refusal>;

    /// Refuses this and earlier incarnations from now on, and tells how far the trainer came, and
    /// whether it has left.
    async fn fence(&self, master: Epoch, trainer: Trainer) -> Result<(Progress, bool), Refusal>;

    /// Brings a fenced trainer to the furthest progress that any server saw.
    async fn settle(
        &self,
        master: Epoch,
        trainer: Trainer,
        progress: Progress,
        leaves: bool,
    ) -> Result<(), Refusal>;

    /// Returns when the server can no longer train, with the reason.
    async fn watch(&self, master: Epoch) -> Result<String, Refusal>;

    /// Applies no step beyond the returned one while the hold lives.
    fn hold(&self, master: Epoch) -> Result<(Position, Self::Hold), Refusal>;

    async fn order(&self, master: Epoch, order: Order) -> Result<serde_json::Value, Refusal>;
}

#[allow(async_fn_in_trait, reason = "RPC stays on one thread, so no future needs to be Send")]
pub trait HoldService: 'static {
    /// Moves the hold on to `step`, and waits for that step.
    async fn reach(&self, step: u64) -> Result<(), Refusal>;

    /// As [`Self::reach`], and then writes the server's shards to `folder`. Returns its share of
    /// the manifest.
    async fn save(&self, folder: PathBuf, step: u64) -> Result<Vec<u8>, Refusal>;
}
