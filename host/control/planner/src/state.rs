//! All that a master leaves to its successor, beside the planner's own state.

use std::collections::{BTreeMap, BTreeSet};
use std::time::{Duration, SystemTime};

use sateen_fleet::Fleet;
use sateen_model::{OptimizerPlan, Plugins, Records, TicketDigest};
use sateen_spec::StoredJob;
use sateen_status::Recorded;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Result;

use crate::commands::CommandLog;
use crate::heartbeats::Heartbeats;
use crate::log_levels::LogLevels;
use crate::rewinds::RewindLog;
use crate::saves::SaveLog;
use crate::{HandlerState, Time};

/// The master's stored state. Each field is its own record, so a change to one rewrites no other.
pub struct MasterState {
    pub run: RunState,
    pub plugins: Plugins,
    pub fleet: Fleet,
    pub levels: LogLevels,
    pub metrics: BTreeMap<String, Option<f64>>,
    /// Each trainer's latest incarnation, by its container.
    pub incarnations: BTreeMap<String, u32>,
    pub heartbeats: Heartbeats,
    pub tickets: BTreeSet<TicketDigest>,
    pub commands: CommandLog,
    /// The events that may not be in the journal yet.
    pub events: Vec<Recorded>,
    pub handlers: BTreeMap<String, HandlerState>,
}

/// How far this run has come.
#[derive(Default, Serialize, Deserialize)]
pub struct RunState {
    /// When the job began, as Unix time.
    pub began: Duration,
    /// The time of the last change. A successor's time is never earlier, whatever its clock says.
    pub time: Time,
    pub events: u64,
    #[serde(flatten)]
    pub saves: SaveLog,
    #[serde(flatten)]
    pub rewinds: RewindLog,
    /// The new and the unused parameters of the last `parameters-changed` event.
    #[serde(default)]
    pub changed_parameters: [Vec<String>; 2],
    /// The job's step. It lags the servers' own by some seconds, until the job ends.
    pub step: u64,
    /// Whether the event for the job's end has been recorded.
    pub concluded: bool,
}

pub fn since_1970(time: SystemTime) -> Duration {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default()
}

impl MasterState {
    pub fn store(&self, records: &mut Records) -> Result<()> {
        records.put("tally", &self.run)?;
        records.put("plugins", &self.plugins)?;
        records.put("fleet", &self.fleet)?;
        records.put("levels", &self.levels)?;
        records.put("metrics", &self.metrics)?;
        records.put("incarnations", &self.incarnations)?;
        records.put("heartbeats", &self.heartbeats)?;
        records.put("tickets", &self.tickets)?;
        self.commands.store(records)?;
        records.put("events", &self.events)?;
        self.handlers.iter().try_for_each(|(name, it)| records.put(format!("handler/{name}"), it))
    }

    pub fn restore(stored: &StoredJob, records: &Records, now: SystemTime) -> Result<Self> {
        fn or_default<T: DeserializeOwned + Default>(records: &Records, name: &str) -> Result<T> {
            records.get(name).map(Option::unwrap_or_default)
        }
        let fresh =
            || RunState { began: since_1970(now), step: stored.start.step, ..RunState::default() };
        let mut fleet = records.get::<Option<Fleet>>("fleet")?.unwrap_or_else(|| {
            let replicas = stored.job.servers.as_ref().map_or(1, |servers| servers.replicas);
            Fleet::new(stored.shards, replicas, OptimizerPlan::first(&stored.plugins.optimizers))
        });
        fleet.take_over();
        Ok(Self {
            run: records.get::<Option<_>>("tally")?.unwrap_or_else(fresh),
            plugins: records.get::<Option<_>>("plugins")?.unwrap_or_else(|| stored.plugins.clone()),
            fleet,
            levels: or_default(records, "levels")?,
            metrics: or_default(records, "metrics")?,
            incarnations: or_default(records, "incarnations")?,
            heartbeats: or_default(records, "heartbeats")?,
            tickets: or_default(records, "tickets")?,
            commands: CommandLog::restore(records)?,
            events: or_default(records, "events")?,
            handlers: records.all("handler/")?,
        })
    }
}
