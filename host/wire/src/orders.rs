//! What a master has its servers do, apart from following the shard map.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::time::Duration;

use sateen_model::{ActivePlugin, OptimizerPlan, Position, ShardId, TicketDigest, TrainerId};
use serde::{Deserialize, Serialize};

/// An idempotent order to a server. The answer is JSON: `null`, unless the variant names a type.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Loads the plan's optimizers, and drops all others. The server's report has the outcome.
    Follow(OptimizerPlan),
    /// Sets the server's memory limit in bytes, which is its share of its node's or machine's.
    Limit(u64),
    /// Admits the holders of these tickets, and ends the connections of any others.
    Admit(BTreeSet<TicketDigest>),
    /// Gives `shards` their initial contents, before the server gets its first shard map.
    Fill {
        shards: Vec<ShardId>,
        trainers: Vec<TrainerId>,
        start: Position,
        checkpoint: Option<PathBuf>,
        /// Whether an earlier run saved that checkpoint.
        is_resumed: bool,
    },
    /// Counts the tables of these shards. The answer has a `TableCensus` for each name.
    Census(Vec<ShardId>),
    /// Samples the batches of `steps` steps, for at most `limit`, and then runs both plugins on
    /// them. The answer is a [`Comparison`].
    Shadow { optimizer: String, plugins: [ActivePlugin; 2], steps: u64, limit: Duration },
}

/// The result of [`Order::Shadow`]. Each pair has the current optimizer, then the candidate.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Comparison {
    pub batches: u64,
    pub seconds: [f64; 2],
    pub parameters: BTreeMap<String, Updates>,
    /// The candidate's first fault, which ends the comparison.
    pub fault: Option<String>,
}

/// The squared norms and the dot product of two optimizers' updates to a parameter's weights.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Updates {
    pub values: u64,
    pub squares: [f64; 2],
    pub products: f64,
}
