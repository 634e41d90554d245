//! Newtypes for the numbers that name things.

use std::fmt;

use derive_more::Display;
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::xxh3_64;

macro_rules! id {
    ($(#[$doc:meta])* $name:ident($inner:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Display, Serialize, Deserialize)]
        pub struct $name(pub $inner);
    };
}

id! {
    /// One of a job's virtual shards.
    ShardId(u32)
}
id! {
    /// One launch of a server, by its number. A restarted server has a new id, and starts empty.
    ServerId(u64)
}
id! {
    /// The version of a shard map, or the generation of a master. A successor's is higher.
    Epoch(u64)
}
id! {
    /// A hash of a parameter's name, so that all processes agree on it without asking.
    ParameterId(u64)
}
id! {
    /// One version of a job's optimizer: a plugin with one set of parameter values.
    VersionId(u64)
}

impl ParameterId {
    pub fn of(name: &str) -> Self {
        Self(xxh3_64(name.as_bytes()))
    }
}

/// An instance of a trainer group. Gradients are summed in the order of these ids.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct TrainerId {
    /// The group's index among the job file's trainer groups.
    pub group: u32,
    pub instance: u32,
}

impl fmt::Display for TrainerId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "trainer {}", self.instance)?;
        if self.group > 0 {
            write!(f, " of trainer group {}", u64::from(self.group) + 1)?;
        }
        Ok(())
    }
}

/// One incarnation of a trainer.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Trainer {
    pub id: TrainerId,
    /// Grows each time that the instance joins the job, from 1.
    pub incarnation: u32,
}
