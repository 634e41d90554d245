//! The types that the other crates share: containers, parameters, pushes and the shard map.
//!
//! Everything here is plain data and arithmetic. Where a row or a slice lives is decided by
//! [`Sharding`], and checkpoints rely on those functions never changing.

mod backoff;
mod cache;
mod command;
mod container;
mod content;
mod distinct;
mod dtype;
mod edit;
mod error;
mod exit;
mod feed;
mod finite;
mod ids;
mod initial;
mod level;
mod lineage;
mod map;
mod message;
mod news;
mod note;
mod optimizer;
mod parameter;
mod pieces;
pub mod placement;
mod plugins;
mod precision;
mod push;
mod query;
mod readings;
mod records;
mod refusal;
mod report;
mod roster;
mod setting;
mod sharding;
mod step;
mod storage;
pub mod store;
mod suggestions;
mod text;
mod tuning;
mod versions;

pub use backoff::Backoff;
pub use cache::{add_row, add_rows, copy_rows, prefetch, prefetch_all, with_width};
pub use command::{Change, Command, Swap, TicketDigest};
pub use container::{
    ANY_NODE, Applicant, ContainerId, GroupView, LaunchId, Node, Offer, Resources,
};
pub use content::{Content, Element};
pub use distinct::Distinct;
pub use dtype::Dtype;
pub use edit::{Action, Amend, Amendment, Edit, Moment, Purpose};
pub use error::Error;
pub use exit::{Exit, Signal};
pub use feed::{Bulk, ChangedRows, Fed, Feed, FeedCursor, Revision, ShardChanges};
pub use finite::{all_finite, copy_finite};
pub use ids::{Epoch, ParameterId, ServerId, ShardId, Trainer, TrainerId, VersionId};
pub use initial::Initial;
pub use level::{Level, Levels};
pub use lineage::Lineage;
pub use map::{Holders, Learner, ShardMap};
pub use message::Message;
pub use news::{Conditions, News, Seen};
pub use note::NoteChange;
pub use optimizer::{Batch, Layout, Optimizer, Slot, SlotId, SlotShape, Updated};
pub use parameter::{Init, Kind, MAX_PARAMETERS, Parameter, ParameterRef, SLICE_VALUES};
pub use pieces::{Cursor, Hand, Pieces};
pub use plugins::{ActivePlugin, DEFAULT, Plugins, Role};
pub use precision::Precision;
pub use push::{MAX_PART_VALUES, MAX_PUSHES_IN_FLIGHT, Part, PushId, Stamp};
pub use query::{Answer, Columns, Page, Query};
pub use readings::{READ_EVERY, Reading, RowCounts, TableCensus};
pub use records::Records;
pub use refusal::Refusal;
pub use report::{Append, Appended, Extent, Failure, Host, Report, ServerState};
pub use roster::{Closing, Reply, Request, Review, Switch, Take};
pub use setting::{Setting, Settings};
pub use sharding::{MAX_SHARDS, Sharding, mix};
pub use step::{Dropped, Mode, Position, Progress};
pub use storage::Storage;
pub use suggestions::{choices, suggest, unknown_group, unknown_instance};
pub use text::{printable, printable_json};
pub use tuning::{LocalGroup, Overrides, Tuning, Tunings};
pub use versions::{OptimizerPlan, OptimizerVersions, Version};

// Values cross the wire, the sandbox and checkpoint files in their in-memory byte order.
#[cfg(target_endian = "big")]
compile_error!("Sateen runs on little-endian machines only");

#[cfg(test)]
mod properties;
