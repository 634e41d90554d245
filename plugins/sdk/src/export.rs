//! Joins the SDK's traits to the WIT worlds. Only the `export_` macros may use this module.

#[cfg(feature = "handler")]
pub mod handler;
pub mod optimizer;
pub mod placement;

use std::any::Any;
use std::cell::{Cell, RefCell};
use std::marker::PhantomData;

use crate::Params;
use crate::params::{Invalid, Parameter, Value};

#[doc(hidden)]
#[macro_export]
macro_rules! export_as {
    ($kind:ident, $trait:ident, $plugin:ty) => {
        #[cfg(target_family = "wasm")]
        const _: () = {
            use $crate::export::$kind::bindings;
            type Exported = $crate::export::Exported<$plugin>;
    bindings::export!(Exported with_types_in bindings);
        };
        // Keeps the plugin from counting as dead code in a native build.
        const _: fn(&mut $crate::Params) -> $plugin = <$plugin as $crate::$trait>::new;
    };
}

thread_local! {
    /// Each kind has its own import, and a component must refer only to its own kind's.
    pub(crate) static LOG: Cell<fn(&str)> = const { Cell::new(|message| eprintln!("{message}")) };
    static CONFIGURED: RefCell<Option<Box<dyn Any>>> = const { RefCell::new(None) };
}

pub struct Exported<T>(PhantomData<T>);

fn start(log: fn(&str)) {
    LOG.set(log);
    // A trap alone would not tell the author why.
    std::panic::set_hook(Box::new(|panic| crate::log(&panic.to_string())));
}

fn parameters<T>(log: fn(&str), new: fn(&mut Params) -> T) -> Vec<Parameter> {
    start(log);
    let mut params = Params::default();
    new(&mut params);
    params.declared
}

fn configure<T: 'static>(
    log: fn(&str),
    new: fn(&mut Params) -> T,
    values: Vec<Value>,
) -> Result<(), Invalid> {
    start(log);
    let mut params = Params::given(values);
    CONFIGURED.set(Some(Box::new(new(&mut params))));
    params.invalid.map_or(Ok(()), Err)
}

fn with_plugin<T: 'static, R>(call: impl FnOnce(&T) -> R) -> R {
    CONFIGURED.with_borrow(|configured| {
        let plugin = configured.as_ref().and_then(|any| any.downcast_ref());
        call(plugin.expect("the host calls `configure` first"))
    })
}
