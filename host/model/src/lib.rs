//! The words that every other crate shares: containers, parameters, pushes and the shard map.
//!
//! Everything here is plain data and arithmetic. Where a row or a slice lives is decided by
//! [`Sharding`], and checkpoints rely on those functions never changing.

mod cache;
mod container;
mod content;
mod distinct;
mod edit;
mod finite;
mod ids;
mod initial;
mod level;
mod lineage;
mod map;
mod message;
mod note;
mod optimizer;
mod parameter;
mod pieces;
mod precision;
mod push;
mod query;
mod refusal;
mod roster;
mod setting;
mod sharding;
mod standing;
mod step;
mod storage;
pub mod store;
mod text;
mod tuning;

pub use cache::{add_row, prefetch, prefetch_far, with_width};
pub use container::{ContainerId, LaunchId, Node, Resources};
pub use content::{Content, Element};
pub use distinct::Distinct;
pub use edit::{Action, Amend, Amendment, Edit, Moment, Purpose};
pub use finite::{all_finite, copy_finite};
pub use ids::{Epoch, ParameterId, ServerId, ShardId, Trainer, TrainerId, VersionId};
pub use initial::Initial;
pub use level::{Level, Levels};
pub use lineage::Lineage;
pub use map::{Holders, Learner, ShardMap};
pub use message::Message;
pub use note::NoteChange;
pub use optimizer::{Batch, Layout, Optimizer, Slot, SlotId, SlotShape, Updated};
pub use parameter::{Init, Kind, MAX_PARAMETERS, Parameter, ParameterRef, SLICE_VALUES};
pub use pieces::{Cursor, Pieces};
pub use precision::Precision;
pub use push::{MAX_PART_VALUES, MAX_PUSHES_IN_FLIGHT, Part, PushId, Stamp};
pub use query::{Answer, Columns, Page, Query};
pub use refusal::Refusal;
pub use roster::{Closing, Reply, Request, Review, Switch, Take};
pub use setting::{Setting, Settings};
pub use sharding::{MAX_SHARDS, Sharding, mix};
pub use standing::{Append, Appended, Extent, Failure, Host, Report, Standing};
pub use step::{Dropped, Mode, Position, Progress};
pub use storage::Storage;
pub use text::{printable, printable_json};
pub use tuning::{Tuning, Tunings};

// Values cross the wire, the sandbox and checkpoint files as the bytes that they are in memory.
#[cfg(target_endian = "big")]
compile_error!("Sateen runs on little-endian machines only");

#[cfg(test)]
mod properties;
