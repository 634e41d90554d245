//! How a process finds a job's master: in the job's folder, or by a ticket.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::future::select_ok;
use parking_lot::Mutex;
use sateen_credentials::{Credentials, Ticket};
use sateen_job_folder::JobDir;
use sateen_model::Refusal;
use sateen_protocol::Maps;
use tokio::time::sleep;

use crate::{CallError, ServerStub};

/// How often a waiting call checks whether its master has been replaced.
const LOOKUP_EVERY: Duration = Duration::from_millis(500);
/// The most servers that are asked at once where the master is.
const ASKED_SERVERS: usize = 8;
/// How long a new holder tries to reach any process of the job.
const FIRST_CONTACT_LIMIT: Duration = Duration::from_secs(5);

#[derive(Clone)]
pub enum Way {
    Folder(JobDir),
    Ticket(Arc<Holder>),
}

/// A ticket, and what its holder has learned since it was issued.
pub struct Holder {
    ticket: Ticket,
    maps: Arc<Maps>,
    master: Mutex<String>,
    /// Whether the job has ever answered, and since when none of its processes has.
    contact: Mutex<(bool, Option<Instant>)>,
}

impl Way {
    /// The way of a ticket's holder, whose `maps` tell it of new servers.
    pub fn by_ticket(ticket: Ticket, maps: Arc<Maps>) -> Self {
        let master = ticket.master.clone().into();
        Self::Ticket(Arc::new(Holder { ticket, maps, master, contact: Mutex::default() }))
    }

    /// The master's address, as far as it is known. `None` once the job is over.
    pub fn master_address(&self) -> Option<String> {
        match self {
            Self::Folder(dir) => dir.master_address(),
            Self::Ticket(holder) => Some(holder.master.lock().clone()),
        }
    }

    /// Why there is no [`Self::master_address`].
    pub(crate) fn absence(&self) -> Refusal {
        let (name, why) = match self {
            Self::Folder(dir) if dir.deployment_file().exists() => (
                dir.name(),
                "runs on Kubernetes; connect with a ticket, which `sateen ticket` writes",
            ),
            Self::Folder(dir) => (dir.name(), "is not running"),
            Self::Ticket(holder) => (&*holder.ticket.job.name, "is not running"),
        };
        Refusal::Failed(format!("the job `{name}` {why}"))
    }

    pub fn credentials(&self) -> std::io::Result<Credentials> {
        match self {
            Self::Folder(dir) => dir.credentials(),
            Self::Ticket(holder) => Ok(holder.ticket.credentials.clone()),
        }
    }

    /// Looks for another master, after the known one has not answered.
    pub async fn look_again(&self) {
        if let Self::Ticket(holder) = self {
            holder.ask_servers().await;
        }
    }

    /// A paused or lost master keeps its connections open, so this ends `call` once another than
    /// that at `address` is known.
    pub(crate) async fn unless_replaced<T>(
        &self,
        address: &str,
        call: impl Future<Output = Result<T, CallError>>,
    ) -> Result<T, CallError> {
        let replaced = async {
            sleep(LOOKUP_EVERY).await;
            while self.master_address().is_none_or(|current| current == address) {
                sleep(LOOKUP_EVERY).await;
            }
        };
        tokio::select! {
            biased;
            outcome = call => outcome,
            () = replaced => Err(CallError::Lost("another master has taken over".into())),
        }
    }

    pub(crate) fn note_contact(&self) {
        if let Self::Ticket(holder) = self {
            *holder.contact.lock() = (true, None);
        }
    }

    /// What it means that connecting to the master at `address` has failed with `error`.
    pub(crate) async fn judge(&self, address: &str, error: CallError) -> CallError {
        match (self, error) {
            (Self::Ticket(holder), error) => holder.judge(address, error).await,
            // A process that refuses the job's token is not the master: it reuses a dead one's port.
            (_, CallError::Refused(Refusal::Fenced(why))) => CallError::Lost(why),
            (_, error) => error,
        }
    }
}

impl Holder {
    /// Returns whether any server has told where the master is.
    async fn ask_servers(&self) -> bool {
        let mut servers = BTreeSet::from_iter(self.ticket.servers.clone());
        if let Ok(map) = self.maps.map() {
            servers = map.addresses().values().cloned().collect();
        }
        let ask = async |address: String| {
            ServerStub::connect(&address, &self.ticket.credentials).await?.find_master().await
        };
        let asked = fastrand::choose_multiple(servers, ASKED_SERVERS);
        !asked.is_empty()
            && (select_ok(asked.into_iter().map(|address| Box::pin(ask(address)))).await)
                .map(|(master, _)| *self.master.lock() = master)
                .is_ok()
    }

    async fn judge(&self, address: &str, error: CallError) -> CallError {
        let (job, has_answered) = (&self.ticket.job, self.ask_servers().await);
        let has_moved = *self.master.lock() != address;
        let (has_met, since) = &mut *self.contact.lock();
        let limit = if *has_met { job.coordination.takeover_limit() } else { FIRST_CONTACT_LIMIT };
        match error {
            CallError::Refused(Refusal::Fenced(_)) if !has_moved => Refusal::Fenced(format!(
                "the job at {address} does not accept this ticket for `{}`: it was revoked, or is \
                 for another run",
                job.name
            ))
            .into(),
            CallError::Refused(Refusal::Invalid(_)) => error,
            _ if has_answered => {
                *since = None;
                CallError::Lost(error.to_string())
            }
            _ if since.get_or_insert_with(Instant::now).elapsed() < limit => {
                CallError::Lost(error.to_string())
            }
            _ => Refusal::Failed(format!(
                "the job `{}` has ended, or cannot be reached from here: {error}",
                job.name
            ))
            .into(),
        }
    }
}
