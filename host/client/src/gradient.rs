//! A gradient that is checked, but not yet sent.

use std::sync::Arc;

use sateen_model::{Parameter, Part, Precision, Purpose};

/// A validated gradient, from [`Table::gradient`](crate::Table::gradient) or
/// [`Dense::gradient`](crate::Dense::gradient). Make several first, to push none if one is bad.
#[must_use = "it does nothing until it is pushed"]
pub struct Gradient {
    pub(crate) parameter: Arc<Parameter>,
    pub(crate) transfer: Precision,
    pub(crate) purpose: Purpose,
    pub(crate) parts: Vec<Part>,
}
