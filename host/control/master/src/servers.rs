//! The master's calls to its servers, which outlast a failover and a handover.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::future::try_join_all;
use sateen_model::{LaunchId, Refusal, Request, ServerId, ShardId};
use sateen_wire::{Attempts, CallError, ServerStub};
use tokio::time::{sleep, timeout};

use crate::core::Core;

/// How long to wait for the roster's step. `status` would rather show an old step than wait.
const STEP_LIMIT: Duration = Duration::from_secs(1);

impl Core {
    /// Notes a step, and returns whether it is new. Steps of a lost history are ignored.
    pub(crate) fn note_step(&self, step: u64) -> bool {
        self.planner.borrow().is_ready() && self.step.replace(self.step.get().max(step)) < step
    }

    /// Returns whether the roster has told its step.
    pub(crate) async fn ask_step(&self) -> bool {
        let attempts = &mut Attempts::default();
        let asked = timeout(STEP_LIMIT, self.router.ask(attempts, &Request::AwaitStep(0))).await;
        let Ok(Ok(reply)) = asked else { return false };
        if self.note_step(reply.step()) {
            self.touch();
        }
        self.planner.borrow().is_ready()
    }

    /// Waits until all servers follow the stored optimizer plan. Returns that plan's revision.
    pub(crate) async fn steady(&self) -> Result<u64, Refusal> {
        self.while_serving(|| {
            let fleet = &self.state.borrow().fleet;
            fleet.is_steady().then(|| fleet.optimizers().revision)
        })
        .await
    }

    /// Lends `files` of `folder` to a server during `work`, and takes back any that it adds.
    pub(crate) async fn lending<T>(
        &self,
        server: ServerId,
        folder: &Path,
        files: &[PathBuf],
        work: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, CallError> {
        let id = self.planner.borrow().server(server).ok_or(Refusal::StaleMap)?;
        let which = LaunchId { id, launch: server.0 };
        self.cluster.lend(&which, folder, files).await?;
        let (done, returned) = (work.await, self.cluster.take_back(&which, folder).await);
        done.and_then(|done| returned.map(|()| done))
    }

    /// Waits until the router has a shard map. The planner's time-out bounds this.
    pub(crate) async fn await_servers(&self) -> Result<(), Refusal> {
        if self.stored.job.servers.is_none() {
            return Err(Refusal::Invalid("this job has no servers".into()));
        }
        loop {
            self.while_serving(|| Some(())).await?;
            if self.router.map().is_ok() {
                return Ok(());
            }
            self.durable().await;
        }
    }

    /// Calls `probe` after each plan in which the servers have their shards, until it has an
    /// answer. Fails once the servers will never serve again.
    pub(crate) async fn while_serving<T>(
        &self,
        probe: impl Fn() -> Option<T>,
    ) -> Result<T, Refusal> {
        self.until(|planner| match planner.is_serving() {
            false if planner.is_ending() => Err(planner.ending_refusal()),
            is_serving => Ok(is_serving.then(&probe).flatten()),
        })
        .await
    }

    /// Makes `call` on the roster's owner, whichever server that is by then. A server that hangs is
    /// replaced or ends the job, which bounds the wait.
    pub(crate) async fn on_roster<T>(
        &self,
        call: impl AsyncFn(&ServerStub) -> Result<T, CallError>,
    ) -> Result<T, Refusal> {
        loop {
            self.await_servers().await?;
            let outcome = self.router.on_roster(&mut Attempts::default(), &call).await;
            if outcome.is_ok() || self.router.map().is_ok() {
                return outcome;
            }
        }
    }

    /// Makes `attempt` again whenever a server that it needed has died or lost a shard, unless the
    /// job goes back to a checkpoint.
    pub(crate) async fn retry<T>(
        &self,
        limit: Duration,
        attempt: impl AsyncFn() -> Result<T, CallError>,
    ) -> Result<T, Refusal> {
        let mut attempts = Attempts::default();
        let setbacks = || self.state.borrow().run.rewinds.setbacks;
        let before = setbacks();
        let retry = async {
            loop {
                match attempts.judge(attempt().await) {
                    _ if setbacks() != before => {
                        return Err(Refusal::Failed(
                            "the servers' shards were lost, and the job has gone back to a checkpoint".into(),
                        ));
                    }
                    Ok(None) => sleep(attempts.pause()).await,
                    Ok(Some(done)) => return Ok(done),
                    Err(refusal) => return Err(refusal),
                }
            }
        };
        let late =
            |_| Err(Refusal::Failed(format!("it took longer than {limit:?} (`training.timeout`)")));
        timeout(limit, retry).await.unwrap_or_else(late)
    }

    /// Makes `call` once on each server that owns shards, and passes it that server's shards.
    pub(crate) async fn on_each_owner<T>(
        &self,
        call: impl AsyncFn(&ServerStub, &[ShardId]) -> Result<T, CallError>,
    ) -> Result<Vec<(ServerId, T)>, CallError> {
        let (map, call) = (self.router.map()?, &call);
        let attempt = async |(owner, shards): (ServerId, Vec<ShardId>)| {
            Ok((owner, self.router.call(owner, async |server| call(server, &shards).await).await?))
        };
        try_join_all(map.by_owner(map.sharding().shards()).into_iter().map(attempt)).await
    }
}
