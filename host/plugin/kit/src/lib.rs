//! What a plugin's author needs: a new project, its component, and checks that need no job.

mod checks;
mod component;
mod project;

pub use checks::{Check, check};
pub use component::build;
pub use project::create;
