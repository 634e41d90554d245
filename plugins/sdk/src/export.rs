//! Joins an [`Optimizer`] to the WIT world. Only `export_optimizer!` may use this module.

use std::any::Any;
use std::cell::RefCell;
use std::iter;
use std::marker::PhantomData;

use bindings::exports::sateen::optimizer::optimizer::Guest;
use bindings::sateen::optimizer::{host, types};

use crate::{Batch, Optimizer, Params};

#[allow(missing_docs)]
pub mod bindings {
    wit_bindgen::generate!({ path: "../../wit/optimizer", pub_export_macro: true });
}

/// Makes a type that implements [`Optimizer`](crate::Optimizer) this component's optimizer.
#[macro_export]
macro_rules! export_optimizer {
    ($optimizer:ty) => {
        #[cfg(target_family = "wasm")]
        const _: () = {
            type Exported = $crate::export::Exported<$optimizer>;
    $crate::export::bindings::export!(Exported with_types_in $crate::export::bindings);
        };
        // Keeps the optimizer from counting as dead code in a native build.
        const _: fn(&mut $crate::Params) -> $optimizer = <$optimizer as $crate::Optimizer>::new;
    };
}

thread_local! {
    static CONFIGURED: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

pub struct Exported<T>(PhantomData<T>);

impl<T: Optimizer> Exported<T> {
    fn configured(params: &mut Params) -> T {
        // A trap alone would not tell the author why.
        std::panic::set_hook(Box::new(|panic| crate::log(&panic.to_string())));
        T::new(params)
    }
}

impl<T: Optimizer> Guest for Exported<T> {
    fn parameters() -> Vec<types::Parameter> {
        let mut params = Params::default();
        Self::configured(&mut params);
        params.declared
    }

    fn configure(values: Vec<types::Value>) -> Result<Vec<types::Slot>, types::Invalid> {
        let mut params = Params::given(values);
        let optimizer = Self::configured(&mut params);
        if let Some(invalid) = params.invalid {
            return Err(invalid);
        }
        let slots = optimizer.slots().into_iter().map(|slot| types::Slot {
            name: slot.name.into(),
            shape: if slot.per_row { types::SlotShape::Row } else { types::SlotShape::Element },
            initial: slot.initial,
        });
        CONFIGURED.set(Some(Box::new(optimizer)));
        Ok(slots.collect())
    }

    fn update(batch: types::Batch) {
        let types::Batch { weights, gradients, slots, width, sparse, step, updates } = batch;
        let mut batch =
            Batch { weights, gradients, slots, width: width as usize, sparse, step, updates };
        CONFIGURED.with_borrow(|configured| {
            let optimizer = configured.as_ref().and_then(|any| any.downcast_ref::<T>());
            optimizer.expect("the host calls `configure` first").update(&mut batch);
        });
        let columns = iter::once(batch.weights).chain(batch.slots);
        host::commit(&columns.map(bytemuck::cast_vec).collect::<Vec<Vec<u32>>>());
    }
}
