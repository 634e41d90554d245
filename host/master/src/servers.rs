//! The master's connections to the parameter servers.

use std::time::Duration;

use futures::future::{join_all, select_all};
use sateen_model::{Epoch, Refusal, ShardMap, Trainer};
use sateen_spec::{SERVERS, Token};
use sateen_wire::{CallError, ServerStub};
use tokio::sync::OnceCell;
use tokio::time::timeout;

/// For calls that a server answers without touching its shards, however busy it is.
pub(crate) const ANSWER_LIMIT: Duration = Duration::from_secs(20);
/// `status` would rather show an old step than wait.
const STEP_LIMIT: Duration = Duration::from_secs(1);

pub(crate) struct Servers {
    pub(crate) map: ShardMap,
    /// This master's.
    epoch: Epoch,
    token: Token,
    stubs: OnceCell<Vec<ServerStub>>,
}

/// A call's failure, with the server that it went to.
pub(crate) struct Failure {
    server: usize,
    pub(crate) error: CallError,
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.error {
            CallError::Refused(refusal) => refusal.fmt(f),
            CallError::Lost(why) => {
                write!(f, "the parameter server {SERVERS}/{} did not answer: {why}", self.server)
            }
        }
    }
}

impl From<Failure> for Refusal {
    fn from(failure: Failure) -> Self {
        Self::Failed(failure.to_string())
    }
}

/// Makes one call for each server, all at once, and waits for all of them even if one fails.
pub(crate) async fn each<T>(
    limit: Duration,
    calls: impl Iterator<Item = impl Future<Output = Result<T, CallError>>>,
) -> Result<Vec<T>, Failure> {
    let limited = calls.enumerate().map(async |(server, call)| {
        let late = |_| Err(CallError::Lost(format!("{limit:?} went by")));
        timeout(limit, call).await.unwrap_or_else(late).map_err(|error| Failure { server, error })
    });
    join_all(limited).await.into_iter().collect()
}

impl Servers {
    pub(crate) fn new(map: ShardMap, epoch: Epoch, token: &Token) -> Self {
        Self { map, epoch, token: token.clone(), stubs: OnceCell::new() }
    }

    /// The first call connects, and gives the servers the map. They refuse earlier masters from then on.
    pub(crate) async fn stubs(&self) -> Result<&[ServerStub], Failure> {
        let connect = async || {
            let stubs = self.map.addresses().iter().map(|it| ServerStub::connect(it, &self.token));
            let stubs = each(ANSWER_LIMIT, stubs).await?;
            each(ANSWER_LIMIT, stubs.iter().map(|stub| stub.assign(self.epoch, &self.map))).await?;
            Ok(stubs)
        };
        self.stubs.get_or_try_init(connect).await.map(Vec::as_slice)
    }

    /// Returns when an optimizer has failed, or a connection is lost.
    pub(crate) async fn watch(&self) -> Result<String, Failure> {
        let watches = self.stubs().await?.iter().map(|stub| Box::pin(stub.watch(self.epoch)));
        let (fault, server, _) = select_all(watches).await;
        fault.map_err(|error| Failure { server, error })
    }

    /// The job's step, as far as the servers answer.
    pub(crate) async fn step(&self) -> Option<u64> {
        let stubs = timeout(STEP_LIMIT, self.stubs()).await.ok()?.ok()?;
        let steps =
            join_all(stubs.iter().map(|stub| timeout(STEP_LIMIT, stub.await_step(0)))).await;
        steps.into_iter().flatten().flatten().min()
    }

    /// Fences a trainer. If any server saw it end its last step, that step then counts on all,
    /// and likewise its leaving.
    ///
    /// Returns the steps that it has ended.
    pub(crate) async fn settle(&self, trainer: Trainer, leaves: bool) -> Result<u64, Failure> {
        let stubs = self.stubs().await?;
        let seen =
            each(ANSWER_LIMIT, stubs.iter().map(|stub| stub.fence(self.epoch, trainer))).await?;
        let leaves = leaves || seen.iter().any(|(_, left)| *left);
        let (furthest, _) = seen.into_iter().max_by_key(|(seen, _)| seen.ended).unwrap_or_default();
        each(
            ANSWER_LIMIT,
            stubs.iter().map(|stub| stub.settle(self.epoch, trainer, &furthest, leaves)),
        )
        .await?;
        Ok(furthest.ended)
    }
}
