//! Changes the job's secrets while it runs.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;

use sateen_credentials::Secrets;
use sateen_model::Refusal;
use sateen_status::Event;
use sateen_wire::off_thread;
use tokio::sync::Mutex;

use crate::core::Core;

pub(crate) struct SecretChanges {
    core: Rc<Core>,
    /// For each secret, a number that changes with its value.
    pub(crate) versions: RefCell<BTreeMap<String, u64>>,
    /// Held while a secret changes, so that two changes keep their order everywhere.
    changing: Mutex<()>,
}

impl SecretChanges {
    pub(crate) fn new(core: Rc<Core>) -> Self {
        Self { versions: core.dir.secrets().versions().into(), changing: Mutex::new(()), core }
    }

    pub(crate) async fn set(&self, name: String, value: Option<&[u8]>) -> Result<Event, Refusal> {
        let _alone = self.changing.lock().await;
        let (files, names) = (self.core.dir.secrets(), self.core.dir.secrets().names());
        value
            .map_or(Ok(()), |value| Secrets::check(&name, value, &names))
            .map_err(Refusal::Invalid)?;
        let failed = |error: std::io::Error| Refusal::Failed(error.to_string());
        self.core.cluster.back_up_secret(&name, value).await.map_err(failed)?;
        let changed = match value {
            Some(value) => {
                let (files, name, value) = (files.clone(), name.clone(), value.to_vec());
                let set = off_thread(move || files.set(&name, &value));
                set.await.map_err(std::io::Error::other)
            }
            None if names.contains(&name) => files.remove(&name),
            None => Ok(()),
        };
        changed.map_err(failed)?;
        // A container that hears of a new value reads it from its own files.
        let spread = self.core.cluster.spread(None).await;
        self.versions.replace(files.versions());
        spread.map(|()| Event::SecretChanged { name, removed: value.is_none() }).map_err(failed)
    }
}
