//! The words that every other crate shares: ids, parameters, pushes and the shard map.
//!
//! Everything here is plain data and arithmetic. Where a row or a slice lives is decided by
//! [`Sharding`], and checkpoints rely on those functions never changing.

mod cache;
mod distinct;
mod finite;
mod ids;
mod optimizer;
mod parameter;
mod push;
mod refusal;
mod sharding;
mod step;

pub use cache::prefetch;
pub use distinct::Distinct;
pub use finite::{all_finite, copy_finite};
pub use ids::{Epoch, ParameterId, ServerId, ShardId, Trainer, TrainerId};
pub use optimizer::{Batch, Setting, Slot, SlotShape};
pub use parameter::{Init, Kind, Parameter, SLICE_VALUES};
pub use push::{MAX_PART_VALUES, MAX_PUSHES_IN_FLIGHT, Part, PushId, Stamp};
pub use refusal::Refusal;
pub use sharding::{MAX_SHARDS, ShardMap, Sharding, mix};
pub use step::{Mode, Position, Progress};

// Values cross the wire, the sandbox and checkpoint files as the bytes that they are in memory.
#[cfg(target_endian = "big")]
compile_error!("Sateen runs on little-endian machines only");
