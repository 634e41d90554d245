//! What an optimizer implements.

use crate::{Batch, Params, Slot};

/// The arithmetic that turns gradients into new weights.
///
/// The SDK adds `clip_value` to its parameters, and a schedule if it has a number called `lr`.
/// Whenever that changes the rate, [`Self::new`] is called again with the new one.
///
/// ```
/// use sateen_sdk::{Batch, Optimizer, Params};
///
/// struct Descent {
///     lr: f32,
/// }
///
/// impl Optimizer for Descent {
///     fn new(params: &mut Params) -> Self {
///         Self { lr: params.float("lr", 0.01, 0.0.., "Learning rate") }
///     }
///
///     fn update(&self, batch: &mut Batch) {
///         batch.each(|weight, gradient, []| *weight -= self.lr * gradient);
///     }
/// }
///
/// sateen_sdk::export_optimizer!(Descent);
/// ```
pub trait Optimizer: Sized + 'static {
    /// Reads the optimizer's parameters, which also declares them.
    ///
    /// It must read the same parameters in the same order, whatever their values.
    fn new(params: &mut Params) -> Self;

    /// The state that the host should store beside the weights.
    fn slots(&self) -> Vec<Slot> {
        Vec::new()
    }

    /// Updates weights and slots in place. A row's result must depend on that row alone.
    fn update(&self, batch: &mut Batch);
}
