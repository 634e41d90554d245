//! The optimizer world.

use bindings::exports::sateen::optimizer::optimizer::Guest;
use bindings::sateen::optimizer::{host, types};

use super::{Exported, configure, parameters, with_plugin};
use crate::params::{Invalid, Parameter, Value};
use crate::running::Running;
use crate::{Batch, Optimizer};

#[allow(missing_docs, clippy::all)]
#[rustfmt::skip]
#[path = "../generated/optimizer.rs"]
pub mod bindings;

/// Makes a type that implements [`Optimizer`](crate::Optimizer) this component's plugin.
#[macro_export]
macro_rules! export_optimizer {
    ($plugin:ty) => {
        $crate::export_as!(optimizer, Optimizer, $plugin);
    };
}

impl<T: Optimizer> Guest for Exported<T> {
    fn parameters() -> Vec<Parameter> {
        parameters(host::log, Running::<T>::new)
    }

    fn configure(values: Vec<Value>) -> Result<Vec<types::Slot>, Invalid> {
        configure(host::log, Running::<T>::new, values)?;
        let slots = with_plugin(Running::<T>::slots).into_iter().map(|slot| types::Slot {
            name: slot.name.into(),
            shape: if slot.per_row { types::SlotShape::Row } else { types::SlotShape::Element },
            initial: slot.initial,
        });
        Ok(slots.collect())
    }

    fn update(batch: types::Batch) {
        let types::Batch { weights, gradients, slots, width, sparse, step, updates } = batch;
        let mut batch =
            Batch { weights, gradients, slots, width: width as usize, sparse, step, updates };
        with_plugin(|optimizer: &Running<T>| optimizer.update(&mut batch));
        let columns = std::iter::once(batch.weights).chain(batch.slots);
        host::commit(&columns.map(bytemuck::cast_vec).collect::<Vec<Vec<u32>>>());
    }
}
