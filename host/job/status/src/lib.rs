//! What a job reports: its status, its events and its metric history. Users read all three as JSON.

mod events;
mod history;
mod status;

pub use events::{Event, Recorded, Shortage};
pub use history::Sample;
pub use status::{
    Activity, EndpointStatus, GroupStatus, InstanceState, InstanceStatus, JobState, MasterStatus,
    NodeStatus, PendingStatus, PluginUsage, ServerShards, ShardStatus, ShardsStatus, Status,
};
