//! All that a master decides, and the state that it leaves to its successor. Nothing here opens a
//! socket, reads a clock or touches a file.

mod commands;
mod containers;
mod handlers;
mod heartbeats;
mod last_save;
mod log_levels;
mod pairs;
mod rewinds;
pub mod saves;
mod state;
pub mod swaps;

pub use commands::{Answer, Asker};
pub use containers::{Action, Attaching, Input, Planner, Shards, Ticket, Time};
pub use handlers::{HandlerStage, HandlerState};
pub use heartbeats::TICKS;
pub use last_save::LastSave;
pub use rewinds::ShardLoss;
pub use state::{MasterState, since_1970};
