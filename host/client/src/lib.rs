//! The library that a Sateen job's containers use to pull parameters and push gradients.
//!
//! ```no_run
//! use sateen_client::{Init, Job};
//!
//! # fn main() -> Result<(), sateen_client::Error> {
//! let job = Job::connect()?;
//! let users = job.table("users", 16, "default", Init::Normal { std: 0.01 })?;
//! for _ in job.current_step()?..1000 {
//!     let ids = [7, 42];
//!     let rows = users.pull(&ids)?;
//!     let gradients: Vec<f32> = rows.iter().map(|weight| 2.0 * weight).collect();
//!     users.push(&ids, &gradients)?;
//!     job.step()?;
//! }
//! job.finish()
//! # }
//! ```
//!
//! Calls block, and any thread may make them. The client reconnects and resends by itself, and a
//! thread of its own delivers what no caller waits for. No call waits longer than the job's `training.timeout`, except for an
//! event or a change that is watched.
//!
//! To serve a model, [`open`] a checkpoint or [`follow`] the job.
#![warn(missing_docs)]

mod catalog;
mod connecting;
mod dense;
mod edits;
mod engine;
mod error;
mod events;
mod gradient;
mod handle;
mod job;
mod lookup;
mod membership;
mod metrics;
mod model;
mod network;
mod notes;
mod offers;
mod opening;
mod options;
mod pieces;
mod pull;
mod recipes;
mod route;
mod saving;
mod scan;
mod session;
mod slots;
mod state;
mod store;
mod table;
mod timesheet;
mod tuning;
mod waiting;
mod watch;

pub use catalog::TensorInfo;
pub use connecting::{Address, Place};
pub use dense::Dense;
pub use edits::Edit;
pub use error::Error;
pub use events::{Event, Events, Message};
pub use gradient::Gradient;
pub use job::Job;
pub use lookup::{Ahead, Lookup};
pub use model::{Model, ModelOptions, Snapshot, follow, open};
pub use offers::Offered;
pub use options::TableOptions;
pub use pieces::{Piece, Pieces};
pub use pull::Prefetch;
pub use recipes::{Announcement, Candidacy, Endpoint, Leader, Lock};
pub use sateen_coord::Fence;
pub use sateen_model::store::{Conflict, Creation, Op};
pub use sateen_model::{
    Dtype, Element, Init, Initial, Level, Levels, LocalGroup, Overrides, Precision, Setting,
    Settings, Tuning,
};
pub use scan::{Rows, Scan};
pub use slots::Slots;
pub use state::TrainerState;
pub use store::{Entry, Store};
pub use table::Table;
pub use tuning::OptimizerInfo;
pub use waiting::interruptible;
pub use watch::Watch;

type Result<T> = std::result::Result<T, Error>;
