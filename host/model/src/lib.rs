//! The words that every other crate shares: containers, parameters, pushes and the shard map.
//!
//! Everything here is plain data and arithmetic. Where a row or a slice lives is decided by
//! [`Sharding`], and checkpoints rely on those functions never changing.

mod cache;
mod container;
mod distinct;
mod finite;
mod ids;
mod level;
mod message;
mod optimizer;
mod parameter;
mod push;
mod refusal;
mod setting;
mod sharding;
mod step;
pub mod store;

pub use cache::prefetch;
pub use container::{ContainerId, LaunchId, Node, Resources};
pub use distinct::Distinct;
pub use finite::{all_finite, copy_finite};
pub use ids::{Epoch, ParameterId, ServerId, ShardId, Trainer, TrainerId, VersionId};
pub use level::{Level, Levels};
pub use message::Message;
pub use optimizer::{Batch, Optimizer, Slot, SlotShape};
pub use parameter::{Init, Kind, Parameter, SLICE_VALUES};
pub use push::{MAX_PART_VALUES, MAX_PUSHES_IN_FLIGHT, Part, PushId, Stamp};
pub use refusal::Refusal;
pub use setting::Setting;
pub use sharding::{MAX_SHARDS, ShardMap, Sharding, mix};
pub use step::{Mode, Position, Progress};

// Values cross the wire, the sandbox and checkpoint files as the bytes that they are in memory.
#[cfg(target_endian = "big")]
compile_error!("Sateen runs on little-endian machines only");
