//! All that a master leaves to its successor, beside the planner's own state.

use std::collections::{BTreeMap, VecDeque};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use sateen_coord::Records;
use sateen_model::{Refusal, ShardMap};
use sateen_spec::{Plugins, StoredJob};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Result;

use crate::Recorded;
use crate::handlers::Memory;
use crate::heartbeats::Heartbeats;
use crate::levels::LogLevels;
use crate::planner::{Ticket, Time};

/// More than can be given in one plan, so that each caller finds its own.
const KEPT_ANSWERS: usize = 512;

pub(crate) type Answer = std::result::Result<String, Refusal>;

/// Each field is a record, so that a change to one stores no other.
#[derive(Default)]
pub(crate) struct Book {
    pub(crate) tally: Tally,
    pub(crate) plugins: Plugins,
    pub(crate) map: Option<ShardMap>,
    pub(crate) levels: LogLevels,
    pub(crate) metrics: BTreeMap<String, Option<f64>>,
    /// Each trainer's latest, by its container.
    pub(crate) incarnations: BTreeMap<String, u32>,
    pub(crate) heartbeats: Heartbeats,
    pub(crate) commands: Commands,
    /// The events that may not be in the journal yet.
    pub(crate) events: Vec<Recorded>,
    pub(crate) handlers: BTreeMap<String, Memory>,
}

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Tally {
    /// When the job began, since 1970.
    pub(crate) began: Duration,
    /// Of the last change. A successor's time is never earlier, whatever its clock says.
    pub(crate) time: Time,
    pub(crate) events: u64,
    /// The last one that this run saved.
    pub(crate) checkpoint: Option<PathBuf>,
    /// Kept up only while the job ends. Until then, the servers know it.
    pub(crate) step: u64,
    /// The job's end is among the events.
    pub(crate) concluded: bool,
}

pub(crate) fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

impl Book {
    pub(crate) fn store(&self, records: &mut Records) -> Result<()> {
        records.put("tally", &self.tally)?;
        records.put("plugins", &self.plugins)?;
        self.map.iter().try_for_each(|map| records.put("map", map))?;
        records.put("levels", &self.levels)?;
        records.put("metrics", &self.metrics)?;
        records.put("incarnations", &self.incarnations)?;
        records.put("heartbeats", &self.heartbeats)?;
        records.put("commands", &self.commands)?;
        records.put("events", &self.events)?;
        self.handlers.iter().try_for_each(|(name, it)| records.put(format!("handler/{name}"), it))
    }

    pub(crate) fn restore(stored: &StoredJob, records: &Records) -> Result<Self> {
        fn or_default<T: DeserializeOwned + Default>(records: &Records, name: &str) -> Result<T> {
            records.get(name).map(Option::unwrap_or_default)
        }
        let fresh = || Tally {
            began: since_1970(SystemTime::now()),
            step: stored.start.step,
            ..Tally::default()
        };
        Ok(Self {
            tally: records.get::<Option<_>>("tally")?.unwrap_or_else(fresh),
            plugins: records.get::<Option<_>>("plugins")?.unwrap_or_else(|| stored.plugins.clone()),
            map: records.get("map")?,
            levels: or_default(records, "levels")?,
            metrics: or_default(records, "metrics")?,
            incarnations: or_default(records, "incarnations")?,
            heartbeats: or_default(records, "heartbeats")?,
            commands: or_default(records, "commands")?,
            events: or_default(records, "events")?,
            handlers: records.all("handler/")?,
        })
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum Asker {
    /// With the number that it gave its request.
    User(u64),
    Handler(String),
}

/// A user who has lost the master sends a command again, and gets the answer to the first.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Commands {
    tickets: u64,
    open: BTreeMap<Ticket, Asker>,
    answered: VecDeque<(u64, Answer)>,
    /// The open ones that remove a secret. Begun anew, they could find it gone.
    #[serde(default)]
    pub(crate) removals: BTreeMap<Ticket, String>,
}

impl Commands {
    pub(crate) fn open(&mut self, asker: Asker) -> Ticket {
        self.tickets += 1;
        self.open.insert(Ticket(self.tickets), asker);
        Ticket(self.tickets)
    }

    pub(crate) fn close(&mut self, ticket: Ticket, answer: Answer) {
        self.removals.remove(&ticket);
        match (self.open.remove(&ticket), answer) {
            (Some(Asker::User(request)), answer) => {
                self.answered.truncate(KEPT_ANSWERS - 1);
                self.answered.push_front((request, answer));
            }
            (Some(Asker::Handler(name)), Ok(done)) => tracing::info!("handler `{name}`: {done}"),
            (Some(Asker::Handler(name)), Err(refusal)) => {
                tracing::warn!("an action of handler `{name}` has failed: {refusal}")
            }
            (None, _) => {}
        }
    }

    pub(crate) fn is_open(&self, request: u64) -> bool {
        self.open.values().any(|asker| *asker == Asker::User(request))
    }

    pub(crate) fn answer(&self, request: u64) -> Option<Answer> {
        self.answered.iter().find(|(own, _)| *own == request).map(|(_, answer)| answer.clone())
    }

    /// Forgets those that died with their master. Sent again, they begin anew.
    pub(crate) fn keep_open(&mut self, goes_on: impl Fn(Ticket) -> bool) {
        self.open.retain(|&ticket, _| goes_on(ticket) || self.removals.contains_key(&ticket));
    }
}
