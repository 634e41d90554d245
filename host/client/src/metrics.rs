//! Reports metrics without letting training depend on the master, or wait for its disk.

use std::time::Duration;

use sateen_model::Refusal;
use sateen_wire::{CallError, MasterStub};
use tokio::time::{sleep, timeout};

use crate::session::{Metrics, Session};
use crate::{Error, Result};

const REPORT_LIMIT: Duration = Duration::from_secs(2);
/// Metrics are stored at most this often, so reporting every step costs the master few writes.
const STORE_EVERY: Duration = Duration::from_secs(1);

impl Metrics {
    /// Sends the latest values, so that a retry never restores an older one.
    async fn send(&self, master: &MasterStub, durably: bool) -> std::result::Result<(), CallError> {
        let sent = Vec::from_iter(self.unstored.borrow().clone());
        let outcome = master.report(&sent, durably).await;
        if (durably && outcome.is_ok())
            || matches!(outcome, Err(CallError::Refused(Refusal::Invalid(_))))
        {
            let mut unstored = self.unstored.borrow_mut();
            for (name, value) in sent {
                if unstored.get(&name).is_some_and(|now| now.to_bits() == value.to_bits()) {
                    unstored.remove(&name);
                }
            }
        }
        outcome
    }
}

impl Session {
    pub(crate) async fn report(&self, new: Vec<(String, f64)>) -> Result<()> {
        let (metrics, mut all) = (&self.metrics, self.metrics.unstored.borrow().clone());
        all.extend(new);
        sateen_wire::check_metrics(all.keys()).map_err(Error::refused)?;
        metrics.unstored.replace(all);
        metrics.has_unstored.notify_one();
        if metrics.is_silent.get() {
            return Ok(());
        }
        let report = self.on_master(async |master| metrics.send(master, false).await);
        match timeout(REPORT_LIMIT, report).await {
            Ok(Err(CallError::Refused(refusal @ Refusal::Invalid(_)))) => {
                Err(Error::refused(refusal))
            }
            outcome => {
                metrics.is_silent.set(outcome.is_err());
                Ok(())
            }
        }
    }

    /// Returns when a master has stored all reports, or the job is over.
    pub(crate) async fn store_metrics(&self) {
        if !self.metrics.unstored.borrow().is_empty() {
            drop(self.await_master(async |master| self.metrics.send(master, true).await).await);
        }
        self.metrics.is_silent.set(false);
    }

    pub(crate) async fn keep_storing_metrics(&self) {
        loop {
            self.metrics.has_unstored.notified().await;
            self.store_metrics().await;
            sleep(STORE_EVERY).await;
        }
    }
}
