//! What an optimizer implements.

use crate::{Batch, Params, Slot};

/// The arithmetic that turns gradients into new weights.
///
/// ```
/// use sateen_sdk::{Batch, Lanes, Optimizer, Params};
///
/// struct Descent {
///     lr: f32,
/// }
///
/// impl Optimizer for Descent {
///     fn new(params: &mut Params) -> Self {
///         Self { lr: params.number("lr", 0.01, 0.0.., "Learning rate") as f32 }
///     }
///
///     fn update(&self, batch: &mut Batch) {
///         let lr = Lanes::splat(self.lr);
///         batch.each(|weight, gradient, []| *weight -= lr * gradient);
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
