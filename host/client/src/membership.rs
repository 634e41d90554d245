//! A connection's membership of the job: its store session, its heartbeats and its clean exit.

use std::rc::Rc;
use std::time::Duration;

use futures::future::OptionFuture;
use sateen_coord::Client;
use sateen_model::Refusal;
use sateen_wire::{CallError, MasterStub};
use tokio::time::{sleep, timeout};

use crate::session::Session;
use crate::{Error, Result};

/// The heartbeats sent within one `heartbeat_timeout`, so that a few can be late.
const BEATS: u32 = 4;
/// The pause after a failed heartbeat. A container has only one time-out to find a new master.
const RETRY: Duration = Duration::from_millis(100);
/// The longest wait to release things on exit. Whatever is left ends with the store session.
pub(crate) const CLOSE_LIMIT: Duration = Duration::from_secs(2);

impl Session {
    fn is_container(&self) -> bool {
        !self.owner.id.group.is_empty()
    }

    /// The store's client. It connects on first use, since an outside reader may never need it.
    pub(crate) fn store(&self) -> Result<&Rc<Client>> {
        let connect =
            || sateen_coord::connect(&self.dir, &self.job.coordination, self.owner.clone());
        self.store.get_or_init(|| connect().map_err(Error::io)).as_ref().map_err(Error::clone)
    }

    /// Runs `work` on the coordination store, for at most the job's `training.timeout`.
    pub(crate) async fn in_store<T>(
        &self,
        awaited: &str,
        work: impl AsyncFnOnce(&Rc<Client>) -> Result<T>,
    ) -> Result<T> {
        let (store, limit) = (self.store()?, self.job.timeout);
        timeout(limit, work(store)).await.unwrap_or_else(|_| {
            let trouble = store.trouble().map(|why| format!("; {why}")).unwrap_or_default();
            Err(Error::TimedOut(format!(
                "waited {limit:?} (`training.timeout`) for {awaited}{trouble}"
            )))
        })
    }

    /// Keeps up the container's ephemeral entry and heartbeats, until it is fenced or the job ends.
    pub(crate) async fn stay_live(&self) {
        if !self.is_container() {
            return;
        }
        let _live = self.store().map(|store| store.stay_live());
        let beat = async |master: &MasterStub| {
            master.beat(&self.owner).await?;
            let _ = timeout(self.job.coordination.heartbeat_timeout / BEATS, master.closed()).await;
            Ok(())
        };
        let why = loop {
            match self.on_master(&beat).await {
                Ok(()) => {}
                Err(CallError::Refused(Refusal::Fenced(why))) => break why,
                Err(_) if self.dir.master_address().is_none() => {
                    break format!("the job `{}` has ended", self.dir.name());
                }
                Err(_) => sleep(RETRY).await,
            }
        };
        self.leave_store(&why).await;
    }

    async fn leave_store(&self, why: &str) {
        if let Some(Ok(store)) = self.store.get() {
            let _ = timeout(CLOSE_LIMIT, store.close(why)).await;
        }
    }

    /// Leaves the job. The last metrics often matter most, so this waits out a master's failover.
    pub(crate) async fn leave(&self) {
        let stored = timeout(self.job.coordination.takeover_limit(), self.store_metrics());
        // A new master that never heard from this connection would take its close for a hang.
        let beat = self.await_master(async |master| master.beat(&self.owner).await);
        let known = OptionFuture::from(self.is_container().then(|| timeout(CLOSE_LIMIT, beat)));
        let _ =
            tokio::join!(stored, known, self.leave_store("the connection to the job is closed"));
    }
}
