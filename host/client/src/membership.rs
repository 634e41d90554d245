//! A connection's membership of the job: its store session, its heartbeats and its clean exit.

use std::rc::Rc;
use std::time::Duration;

use futures::future::OptionFuture;
use sateen_coord::Client;
use sateen_model::Refusal;
use sateen_protocol::unless;
use sateen_wire::{CallError, MasterStub, Notice, Way};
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

    /// The store's client. It connects on first use, and then makes a container's live entry.
    pub(crate) fn store(&self) -> Result<&Rc<Client>> {
        let connect = || {
            let store =
                sateen_coord::connect(&self.way, &self.job.coordination, self.owner.clone());
            let store = store.map_err(Error::io)?;
            let live = self.is_container().then(|| store.stay_live().ok()).flatten();
            Ok((store, live))
        };
        self.store.get_or_init(connect).as_ref().map(|(store, _)| store).map_err(Error::clone)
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
        // ZooKeeper takes only 60 connections from one machine, so those are left to who needs one.
        if self.job.coordination.zookeeper.is_none() {
            let _ = self.store();
        }
        let interval = self.job.coordination.heartbeat_timeout / BEATS;
        let beat = async |master: &MasterStub| {
            let search = async {
                loop {
                    sleep(interval).await;
                    self.way.look_again().await;
                }
            };
            unless(search, master.beat(&self.owner)).await.transpose()?;
            let _ = timeout(interval, master.closed()).await;
            Ok(())
        };
        let why = loop {
            match self.on_master(&beat).await {
                Ok(()) => {}
                Err(CallError::Refused(Refusal::Fenced(why))) => break why,
                Err(_) if self.way.master_address().is_none() => {
                    break format!("the job `{}` has ended", self.job.name);
                }
                Err(CallError::Refused(why)) if matches!(self.way, Way::Ticket(_)) => {
                    break why.to_string();
                }
                Err(_) => sleep(RETRY).await,
            }
        };
        if self.is_attached && self.maps.map().is_ok() {
            self.maps.abandon(Refusal::Fenced(why.clone()));
        }
        self.leave_store(&why).await;
    }

    async fn leave_store(&self, why: &str) {
        if let Some(Ok((store, _))) = self.store.get() {
            let _ = timeout(CLOSE_LIMIT, store.close(why)).await;
        }
    }

    /// Leaves the job. The last metrics often matter most, so this waits out a master's failover.
    pub(crate) async fn leave(&self, outcome: std::result::Result<(), String>) {
        let limit = self.job.coordination.takeover_limit();
        let stored = timeout(limit, self.store_metrics());
        // A new master that never heard from this connection would take its close for a hang.
        let beat = self.await_master(async |master| master.beat(&self.owner).await);
        let known = OptionFuture::from(self.is_container().then(|| timeout(CLOSE_LIMIT, beat)));
        let _ =
            tokio::join!(stored, known, self.leave_store("the connection to the job is closed"));
        if self.is_attached {
            let notice = Notice::Detach(outcome);
            let tell = self.await_master(async |master| master.tell(&self.owner, &notice).await);
            // If no master hears of it, the lease lapses.
            let _ = timeout(limit, tell).await;
        }
    }
}
