//! All that a master leaves to its successor, beside the planner's own state.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::PathBuf;
use std::time::{Duration, SystemTime};

use sateen_coord::Records;
use sateen_fleet::Fleet;
use sateen_model::Refusal;
use sateen_spec::{Plan, Plugins, StoredJob};
use sateen_wire::Swap;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Result;

use crate::Recorded;
use crate::fault::Replay;
use crate::handlers::Memory;
use crate::heartbeats::Heartbeats;
use crate::levels::LogLevels;
use crate::planner::{Ticket, Time};
use crate::rewind::Setback;

/// More than can be given in one plan, so that each caller finds its own.
const KEPT_ANSWERS: usize = 512;

pub(crate) type Answer = std::result::Result<String, Refusal>;

/// Each field is a record, so that a change to one stores no other.
pub(crate) struct Book {
    pub(crate) tally: Tally,
    pub(crate) plugins: Plugins,
    pub(crate) fleet: Fleet,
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
    /// The last of those in the job's own folder.
    pub(crate) own_checkpoint: Option<PathBuf>,
    /// How many this run has saved, and the latest that it has not removed, oldest first.
    pub(crate) saves: u64,
    pub(crate) saved: Vec<PathBuf>,
    /// How often the servers' shards were given up.
    pub(crate) setbacks: u64,
    /// The last of those times, until it is decided where the job goes back to.
    pub(crate) setback: Option<Setback>,
    /// The checkpoint that the job last went back to, and how often it has. `None` there stands for
    /// a start from nothing.
    pub(crate) rewound: Option<(Option<PathBuf>, u32)>,
    pub(crate) replay: Replay,
    /// The new and the unused parameters of the last `parameters-changed` event.
    pub(crate) changed_parameters: [Vec<String>; 2],
    /// Behind the servers' own by some seconds, until the job ends.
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
        records.put("fleet", &self.fleet)?;
        records.put("levels", &self.levels)?;
        records.put("metrics", &self.metrics)?;
        records.put("incarnations", &self.incarnations)?;
        records.put("heartbeats", &self.heartbeats)?;
        self.commands.store(records)?;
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
        let mut fleet = records.get::<Option<Fleet>>("fleet")?.unwrap_or_else(|| {
            let replicas = stored.job.servers.as_ref().map_or(1, |servers| servers.replicas);
            Fleet::new(stored.shards, replicas, Plan::first(&stored.plugins.optimizers))
        });
        fleet.take_over();
        Ok(Self {
            tally: records.get::<Option<_>>("tally")?.unwrap_or_else(fresh),
            plugins: records.get::<Option<_>>("plugins")?.unwrap_or_else(|| stored.plugins.clone()),
            fleet,
            levels: or_default(records, "levels")?,
            metrics: or_default(records, "metrics")?,
            incarnations: or_default(records, "incarnations")?,
            heartbeats: or_default(records, "heartbeats")?,
            commands: Commands::restore(records)?,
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
    /// The newest first. Each is a record of its own, so that it is written only once.
    #[serde(default, skip_serializing)]
    answered: VecDeque<(u64, Answer)>,
    /// All so far, which numbers those records.
    #[serde(default)]
    answers: i64,
    /// The open ones that remove a secret. Begun anew, they could find it gone.
    #[serde(default)]
    pub(crate) removals: BTreeMap<Ticket, String>,
    /// The open swaps, and handlers' saves, which nobody would ask for again.
    #[serde(default)]
    pub(crate) swaps: BTreeMap<Ticket, Swap>,
    #[serde(default)]
    pub(crate) saves: BTreeSet<Ticket>,
}

impl Commands {
    fn store(&self, records: &mut Records) -> Result<()> {
        records.put("commands", self)?;
        let mut aged = self.answered.iter().zip(0..);
        aged.try_for_each(|(it, age)| records.put(format!("answer/{}", self.answers - age), it))
    }

    fn restore(records: &Records) -> Result<Self> {
        let mut commands: Self = records.get::<Option<_>>("commands")?.unwrap_or_default();
        commands.answered.extend(records.all::<i64, _>("answer/")?.into_values().rev());
        Ok(commands)
    }

    pub(crate) fn open(&mut self, asker: Asker) -> Ticket {
        self.tickets += 1;
        self.open.insert(Ticket(self.tickets), asker);
        Ticket(self.tickets)
    }

    /// Returns the handler and the reason, if a handler's action has failed.
    pub(crate) fn close(&mut self, ticket: Ticket, answer: Answer) -> Option<(String, String)> {
        self.removals.remove(&ticket);
        self.swaps.remove(&ticket);
        self.saves.remove(&ticket);
        match (self.open.remove(&ticket), answer) {
            (Some(Asker::User(request)), answer) => {
                self.answered.truncate(KEPT_ANSWERS - 1);
                self.answered.push_front((request, answer));
                self.answers += 1;
            }
            (Some(Asker::Handler(name)), Ok(done)) => tracing::info!("handler `{name}`: {done}"),
            (Some(Asker::Handler(name)), Err(refusal)) => return Some((name, refusal.to_string())),
            (None, _) => {}
        }
        None
    }

    /// One use has three queues: of plain swaps, of those with a step, and of shadow runs. So none
    /// waits for another that waits for training.
    pub(crate) fn is_next_swap(&self, ticket: Ticket, plugins: &Plugins) -> bool {
        let queue = |it: &Swap| (plugins.called(&it.name), it.step.is_some(), it.shadow.is_some());
        self.swaps.get(&ticket).is_none_or(|own| {
            let mut earlier =
                self.swaps.iter().filter(|&(&other, it)| (it.step, other) < (own.step, ticket));
            earlier.all(|(_, other)| queue(other) != queue(own))
        })
    }

    pub(crate) fn is_open(&self, request: u64) -> bool {
        self.open.values().any(|asker| *asker == Asker::User(request))
    }

    pub(crate) fn answer(&self, request: u64) -> Option<Answer> {
        self.answered.iter().find(|(own, _)| *own == request).map(|(_, answer)| answer.clone())
    }

    /// Forgets those that died with their master. Sent again, they begin anew.
    pub(crate) fn keep_open(&mut self, goes_on: impl Fn(Ticket) -> bool) {
        let own =
            BTreeSet::from_iter(self.removals.keys().chain(self.swaps.keys()).chain(&self.saves));
        self.open.retain(|ticket, _| goes_on(*ticket) || own.contains(ticket));
    }
}
