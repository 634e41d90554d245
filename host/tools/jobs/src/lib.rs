//! The user's side of a job: checking it, starting it, reaching it and stopping it.

mod handle;
mod launch;
mod prepare;
mod resume;
mod staging;
mod stopping;
mod tickets;

pub use handle::JobHandle;
pub use prepare::Prepared;
pub use resume::Resume;
