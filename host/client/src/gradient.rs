//! A gradient that is checked, but not yet sent.

use sateen_protocol::Push;

/// A validated gradient, from [`Table::gradient`](crate::Table::gradient) or
/// [`Dense::gradient`](crate::Dense::gradient). Make several first, to push none if one is bad.
#[must_use = "it does nothing until it is pushed"]
pub struct Gradient(pub(crate) Push);
