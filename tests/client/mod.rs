//! What the client library promises to a container.

pub(crate) mod following;
pub(crate) mod messages;
mod opening;
pub(crate) mod pieces;
pub(crate) mod readers;
pub(crate) mod recipes;
