//! What the client library promises to a container.

pub(crate) mod messages;
pub(crate) mod pieces;
pub(crate) mod readers;
pub(crate) mod recipes;
