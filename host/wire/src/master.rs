//! The master's interface.

mod serve;
mod stub;

use sateen_model::{Refusal, ServerId, ShardMap};

use crate::{Caller, Command, News, Notice, Seen, Welcome};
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

/// A call is dropped at an `await` when its caller goes away.
#[allow(async_fn_in_trait, reason = "RPC stays on one thread, so no future needs to be Send")]
pub trait MasterService: 'static {
    /// Greets an instance of a group, or a caller from outside the job, once the servers are
    /// ready and that instance is launched. A trainer gets a new incarnation, which supersedes its last.
    async fn join(&self, instance: Option<(&str, u32)>) -> Result<Welcome, Refusal>;

    async fn shard_map(&self) -> Result<ShardMap, Refusal>;

    /// Merges values into the job's metrics.
    fn report(&self, metrics: Vec<(String, f64)>) -> Result<(), Refusal>;

    /// A server is ready at this address.
    fn publish(&self, server: ServerId, address: String) -> Result<(), Refusal>;

    /// What `sateen status --json` prints.
    async fn status(&self) -> Result<String, Refusal>;

    fn tell(&self, caller: Caller, notice: Notice) -> Result<(), Refusal>;

    /// Waits for something that the listener has not seen.
    async fn listen(&self, caller: Caller, seen: Seen) -> Result<News, Refusal>;

    /// Returns once the command has taken effect, with a line for the user.
    async fn command(&self, command: Command) -> Result<String, Refusal>;
}
