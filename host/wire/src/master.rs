//! The master's interface.

mod serve;
mod stub;

use std::ffi::OsString;
use std::path::PathBuf;

use sateen_model::{
    Applicant, Command, ContainerId, Epoch, LaunchId, News, Reading, Refusal, Seen, ShardMap,
};
use serde::{Deserialize, Serialize};

use crate::{Notice, StoreService, Welcome};
pub use serve::serve_master;
pub use stub::MasterStub;

const MAX_METRICS: usize = 1024;
const MAX_METRIC_NAME_BYTES: usize = 256;

/// Checks the names of all of a job's metrics against their limits.
pub fn check_metrics<'a>(
    mut names: impl ExactSizeIterator<Item = &'a String>,
) -> Result<(), Refusal> {
    if names.len() <= MAX_METRICS
        && names.all(|name| (1..=MAX_METRIC_NAME_BYTES).contains(&name.len()))
    {
        return Ok(());
    }
    Err(Refusal::Invalid(format!(
        "a job can have {MAX_METRICS} metrics, with names of 1 to {MAX_METRIC_NAME_BYTES} bytes"
    )))
}

/// Serves one connection to a master. When that closes, it is dropped and its calls are cancelled.
#[allow(async_fn_in_trait, reason = "RPC stays on one thread, so no future needs to be Send")]
pub trait MasterService: 'static {
    type Store: StoreService;

    /// Admits an instance of a group, or a caller from outside the job, once the servers are ready
    /// and that instance is launched. A trainer gets a new incarnation, which fences its last.
    async fn join(&self, instance: Option<(&str, u32)>) -> Result<Welcome, Refusal>;

    /// As [`Self::join`], for an attached group. It ends the launch of any process in that place.
    async fn attach(&self, id: ContainerId, applicant: Applicant) -> Result<Welcome, Refusal>;

    /// Waits for a map that is later than `after`. An attached process whose launch has ended gets
    /// none, since it could not be killed.
    async fn shard_map(&self, caller: LaunchId, after: Epoch) -> Result<ShardMap, Refusal>;

    /// Merges values into the job's metrics. If `durably`, it returns once they are stored.
    async fn report(&self, metrics: Vec<(String, f64)>, durably: bool) -> Result<(), Refusal>;

    /// A heartbeat. After it or a `join`, silence on this connection counts as a failed container.
    fn beat(&self, caller: LaunchId) -> Result<(), Refusal>;

    /// Takes in a trainer's or a follower's figures, and stores nothing.
    fn read(&self, caller: LaunchId, reading: Reading) -> Result<(), Refusal>;

    /// The job's coordination store, if this master hosts it.
    fn store(&self) -> Result<Self::Store, Refusal>;

    /// What `sateen status --json` prints.
    async fn status(&self) -> Result<String, Refusal>;

    async fn tell(&self, caller: LaunchId, notice: Notice) -> Result<(), Refusal>;

    /// Keeps the caller's group from being scaled below the returned size. Refusals quote `why`.
    async fn keep_instances(&self, caller: LaunchId, why: String) -> Result<u32, Refusal>;

    /// Adds a checkpoint to `folder`, or else to the job's own, and returns its path. `request` is
    /// as in [`Self::command`].
    async fn save(
        &self,
        caller: LaunchId,
        folder: Option<PathBuf>,
        request: u64,
    ) -> Result<String, Refusal>;

    /// Waits for something that the listener has not seen.
    async fn listen(&self, caller: LaunchId, seen: Seen) -> Result<News, Refusal>;

    /// Returns once the command has taken effect, with a line for the user. Sent again with the
    /// same random `request`, even to a later master, it is not carried out again.
    async fn command(&self, request: u64, command: Command) -> Result<String, Refusal>;
}

/// One variant for each [`MasterService`] method that goes through the schema's `ask`.
#[derive(Serialize, Deserialize)]
enum Call {
    Join(Option<(String, u32)>),
    Attach(ContainerId, Applicant),
    ShardMap(LaunchId, Epoch),
    Report(Vec<(String, f64)>, bool),
    Beat(LaunchId),
    Read(LaunchId, Reading),
    Status,
    Tell(LaunchId, Notice),
    KeepInstances(LaunchId, String),
    Save(LaunchId, Option<OsString>, u64),
    Listen(LaunchId, Seen),
}
