//! Writes shards to a checkpoint, and fills them from one.

mod restore;
pub(crate) mod series;
pub(crate) mod write;

#[cfg(test)]
mod properties;
