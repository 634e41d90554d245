//! What a job reports: its status, its events and its metric history. Users read all three as JSON.

mod bottleneck;
mod events;
mod figures;
mod history;
mod status;

pub use bottleneck::percent;
pub use events::{Event, Recorded, Shortage};
pub use figures::{Bottleneck, BottleneckKind, FollowerStatus, TableStatus, TrainerTime};
pub use history::Sample;
pub use status::{
    Activity, EndpointStatus, GroupStatus, InstanceState, InstanceStatus, JobState, MasterStatus,
    NodeStatus, PendingStatus, PluginUsage, ServerShards, ShardStatus, ShardsStatus, Status,
};
