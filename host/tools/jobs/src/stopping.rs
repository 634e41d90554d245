//! Stopping a job from outside, whatever is left of its masters.

use std::time::Duration;

use sateen_model::{Command, Error};
use tokio::time::timeout;

use crate::JobHandle;

/// The time limit for a master to kill the job itself, so it can tell handlers and record the end.
const FORCE_LIMIT: Duration = Duration::from_secs(10);
const ASK_EVERY: Duration = Duration::from_secs(2);

impl JobHandle {
    /// Returns when no process of the job is left. `force` kills them, and saves nothing.
    pub async fn stop(&self, force: bool, warn: impl Fn(String)) -> Result<(), Error> {
        if !force {
            self.stop_in_order().await?;
            self.rescue().await?;
        } else if !matches!(timeout(FORCE_LIMIT, self.ask_to_stop(true)).await, Ok(Ok(()))) {
            self.site.kill_masters().await;
        }
        self.site.clear(force, &warn).await
    }

    /// Stops the job in order, and returns once no master is left. Fails if none leads in time.
    pub async fn stop_in_order(&self) -> Result<(), Error> {
        self.ask_to_stop(false).await.map_err(|error| {
            let Error::Failed(error) = error else { return error };
            let name = self.dir.name();
            Error::failed(format!(
                "{error}; `sateen stop {name} --force` would kill the job, without a checkpoint"
            ))
        })
    }

    /// Repeats the request to stop, which is harmless and shows that a master is still at work.
    async fn ask_to_stop(&self, force: bool) -> Result<(), Error> {
        while self.site.goes_on().await? {
            match self.command(&Command::Stop { force }).await {
                Err(error) if self.site.goes_on().await? && !self.dir.has_ended() => {
                    return Err(error);
                }
                _ => drop(timeout(ASK_EVERY, self.site.ended()).await),
            }
        }
        Ok(())
    }

    /// See [`Site::rescue`](sateen_cluster::Site::rescue).
    pub async fn rescue(&self) -> Result<(), Error> {
        self.site.rescue(Box::pin(self.stop_in_order())).await
    }
}
