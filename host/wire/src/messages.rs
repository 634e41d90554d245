//! What the interfaces carry, beyond the model's own types.

use sateen_model::{Epoch, Mode, ParameterId, Part, ShardMap, Trainer};

/// Parts of one parameter, for one server. A sender lends its parts, and a receiver owns them.
#[derive(Clone, Debug)]
pub struct Parcel<P = Part> {
    /// Of the shard map that chose the server.
    pub epoch: Epoch,
    pub parameter: ParameterId,
    pub parts: Vec<P>,
}

/// What a client learns when it joins a job.
#[derive(Clone, Debug)]
pub struct Welcome {
    pub mode: Mode,
    /// The step that a trainer goes on with.
    pub step: u64,
    /// The size of the caller's group.
    pub instances: u32,
    pub trainer: Option<Trainer>,
    /// `None` in a job without servers.
    pub map: Option<ShardMap>,
}
