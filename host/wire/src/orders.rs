//! What a master has its servers do, apart from following the shard map.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use sateen_model::{ActivePlugin, OptimizerPlan, Position, ShardId, TrainerId};
use serde::{Deserialize, Serialize};

/// Each can be repeated. Its answer is the JSON of the type that it names, or else of nothing.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Loads the plan's optimizers, and drops all others. Its report tells how that went.
    Follow(OptimizerPlan),
    /// Keeps to so many bytes, which are its share of the memory where it runs.
    Limit(u64),
    /// Before its first map: gives `shards` what they begin with.
    Fill {
        shards: Vec<ShardId>,
        trainers: Vec<TrainerId>,
        start: Position,
        checkpoint: Option<PathBuf>,
        /// An earlier run saved that checkpoint.
        is_resumed: bool,
    },
    /// Samples the batches of `steps` steps, for at most `limit`, and then runs both plugins on
    /// them. The answer is a [`Comparison`].
    Shadow { optimizer: String, plugins: [ActivePlugin; 2], steps: u64, limit: Duration },
}

/// Each pair is of the current optimizer, and of the candidate.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Comparison {
    pub batches: u64,
    pub seconds: [f64; 2],
    pub parameters: BTreeMap<String, Updates>,
    /// The candidate's first, which ends the comparison.
    pub fault: Option<String>,
}

/// Sums over what two optimizers would add to a parameter's weights.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Updates {
    pub values: u64,
    pub squares: [f64; 2],
    pub products: f64,
}
