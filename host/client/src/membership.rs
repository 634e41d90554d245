//! What the network thread does by itself: it shows that its container lives, and takes its leave.

use std::rc::Rc;
use std::time::Duration;

use futures::future::OptionFuture;
use sateen_coord::Client;
use sateen_model::Refusal;
use sateen_wire::{CallError, MasterStub};
use tokio::time::{sleep, timeout};

use crate::session::Session;
use crate::{Error, Result};

/// Within one time-out, so that a few can be late.
const BEATS: u32 = 4;
/// A new master gives each container one time-out to find it.
const RETRY: Duration = Duration::from_millis(100);
/// What is not given up by then ends with its session.
pub(crate) const FAREWELL: Duration = Duration::from_secs(2);

impl Session {
    fn is_container(&self) -> bool {
        !self.owner.id.group.is_empty()
    }

    /// A reader from outside the job opens its session only if it has a use for one.
    pub(crate) fn store(&self) -> Result<&Rc<Client>> {
        let connect = || sateen_coord::connect(&self.dir, &self.coordination, self.owner.clone());
        self.store.get_or_init(|| connect().map_err(Error::io)).as_ref().map_err(Error::clone)
    }

    /// Waits for the store for at most the job's time-out.
    pub(crate) async fn in_store<T>(
        &self,
        awaited: &str,
        work: impl AsyncFnOnce(&Rc<Client>) -> Result<T>,
    ) -> Result<T> {
        let (store, limit) = (self.store()?, self.timeout);
        timeout(limit, work(store)).await.unwrap_or_else(|_| {
            let trouble = store.trouble().map(|why| format!("; {why}")).unwrap_or_default();
            Err(Error::TimedOut(format!(
                "waited {limit:?} (`training.timeout`) for {awaited}{trouble}"
            )))
        })
    }

    /// Keeps a container's live entry and its heartbeat, until the master says that it has ended.
    pub(crate) async fn stay_live(&self) {
        if !self.is_container() {
            return;
        }
        let _live = self.store().map(|store| store.stay_live());
        let beat = async |master: &MasterStub| {
            master.beat(&self.owner).await?;
            let _ = timeout(self.coordination.heartbeat_timeout / BEATS, master.closed()).await;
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
            let _ = timeout(FAREWELL, store.close(why)).await;
        }
    }

    /// The last report is often the one that matters, so it waits for a master that is replaced.
    pub(crate) async fn leave(&self) {
        let stored = timeout(self.coordination.takeover_limit(), self.store_metrics());
        // A new master that never heard from this connection would take its end for silence.
        let beat = self.await_master(async |master| master.beat(&self.owner).await);
        let known = OptionFuture::from(self.is_container().then(|| timeout(FAREWELL, beat)));
        let _ =
            tokio::join!(stored, known, self.leave_store("the connection to the job is closed"));
    }
}
