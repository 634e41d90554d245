//! What a job tells of itself: its status, its events and its curves. Users read all three as JSON.

mod events;
mod history;
mod status;

pub use events::{Event, Recorded, Shortage};
pub use history::Sample;
pub use status::{
    Activity, EndpointStatus, GroupStatus, InstanceState, InstanceStatus, JobState, MasterStatus,
    NodeStatus, PendingStatus, PluginUsage, ServerShards, ShardStatus, ShardsStatus, Status,
};
