//! How a master swaps the servers' optimizers. docs/architecture.md tells the whole of it.

use std::collections::BTreeMap;
use std::time::Duration;

use sateen_model::{Slot, VersionId};
use sateen_spec::ActivePlugin;
use serde::{Deserialize, Serialize};

/// Each can be repeated. Its answer is the JSON of the type that it names, or else of nothing.
#[derive(Debug, Serialize, Deserialize)]
pub enum Order {
    /// Loads a version, tries it on scratch values, and makes the slots that `after` lacks. Nothing
    /// uses it yet. The answer is its [`Slots`].
    Prepare { optimizer: String, version: VersionId, after: VersionId, plugin: ActivePlugin },
    /// Applies no further step until the switch of this number, whatever becomes of the master.
    /// The answer is [`Pinned`].
    Pin { switch: u64 },
    /// Goes on to `step`, and runs the last of `stack` from then on. The others can take over.
    Switch { switch: u64, step: u64, optimizer: String, stack: Vec<VersionId> },
    /// Waits until the job has reached `step`, or one of `versions` has faulted. The answer is the
    /// server's [`Standing`].
    Await { step: u64, versions: Vec<VersionId> },
    /// Ends a version's probation, unless it has faulted. The answer is the server's [`Standing`].
    Pass { optimizer: String, version: VersionId },
    /// Drops all other versions that are not in use, and the slots that only they have.
    Keep(Vec<VersionId>),
    /// Samples the batches of `steps` steps, for at most `limit`, and then runs both plugins on
    /// them. The answer is a [`Comparison`].
    Shadow { optimizer: String, plugins: [ActivePlugin; 2], steps: u64, limit: Duration },
}

/// Of the version before, and of the new one.
pub type Slots = [Vec<Slot>; 2];

#[derive(Debug, Serialize, Deserialize)]
pub struct Pinned {
    pub step: u64,
    /// It has switched at that step already, for an earlier master.
    pub has_switched: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Standing {
    pub step: u64,
    /// Of the versions from which another has taken over here.
    pub faults: BTreeMap<VersionId, String>,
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
