//! Promises that cross all wings.

pub(crate) mod connections;
pub(crate) mod exactness;
pub(crate) mod limits;
pub(crate) mod manual;
pub(crate) mod released;
pub(crate) mod soak;
pub(crate) mod wings;
