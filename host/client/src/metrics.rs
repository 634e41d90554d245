//! Reports metrics without letting training depend on the master.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::Mutex;
use sateen_model::Refusal;
use sateen_wire::CallError;
use tokio::time::timeout;

use crate::handle::Handle;
use crate::{Error, Result};

const REPORT_LIMIT: Duration = Duration::from_secs(2);

/// Values that the master has not acknowledged.
#[derive(Default)]
pub(crate) struct Metrics(Mutex<BTreeMap<String, f64>>);

impl Metrics {
    pub(crate) fn report(&self, handle: &Handle, new: &[(&str, f64)]) -> Result<()> {
        let mut unsent = self.0.lock();
        let mut all = unsent.clone();
        all.extend(new.iter().map(|&(name, value)| (name.to_owned(), value)));
        if all.is_empty() {
            return Ok(());
        }
        sateen_wire::check_metrics(all.keys()).map_err(Error::refused)?;
        let message: Vec<(String, f64)> = all.clone().into_iter().collect();
        let delivered = handle.call(async move |session| {
            let report = session.on_master(async |master| master.report(&message).await);
            match timeout(REPORT_LIMIT, report).await {
                Ok(Err(CallError::Refused(refusal @ Refusal::Invalid(_)))) => {
                    Err(Error::refused(refusal))
                }
                outcome => Ok(matches!(outcome, Ok(Ok(())))),
            }
        });
        *unsent = if delivered == Ok(false) { all } else { BTreeMap::new() };
        delivered.map(drop)
    }
}
