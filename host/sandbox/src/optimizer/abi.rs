//! The host's side of `wit/optimizer`, which wasmtime checks against each component.
//!
//! It is written out because generated bindings take owned lists, which would cost an allocation
//! and a copy of every column, on the way in and again on the way out.

use sateen_model::{self as model, Setting};
use wasmtime::component::{
    Component, ComponentExportIndex, ComponentType, Instance, Lift, Lower, TypedFunc,
};
use wasmtime::{AsContextMut, Result};

use super::input::Input;
use crate::Declared;

pub(super) const HOST: &str = "sateen:optimizer/host@1.0.0";
const OPTIMIZER: &str = "sateen:optimizer/optimizer@1.0.0";

#[derive(ComponentType, Lift, Lower)]
#[component(variant)]
enum Value {
    #[component(name = "boolean")]
    Boolean(bool),
    #[component(name = "integer")]
    Integer(i64),
    #[component(name = "number")]
    Number(f64),
    #[component(name = "text")]
    Text(String),
    #[component(name = "numbers")]
    Numbers(Vec<f64>),
}

#[derive(ComponentType, Lift)]
#[component(record)]
struct Parameter {
    name: String,
    help: String,
    default: Value,
}

#[derive(ComponentType, Lift)]
#[component(record)]
pub(super) struct Invalid {
    pub(super) parameter: String,
    pub(super) reason: String,
}

#[derive(Clone, Copy, ComponentType, Lift)]
#[component(enum)]
#[repr(u8)]
#[allow(dead_code, reason = "wasmtime makes these from their numbers")]
enum SlotShape {
    #[component(name = "element")]
    Element,
    #[component(name = "row")]
    Row,
}

#[derive(ComponentType, Lift)]
#[component(record)]
struct Slot {
    name: String,
    shape: SlotShape,
    initial: f32,
}

/// Where a component has the three functions.
#[derive(Clone)]
pub(super) struct Exports([ComponentExportIndex; 3]);

impl Exports {
    pub(super) fn find(component: &Component) -> Result<Self, String> {
        let missing = || {
            let kind = component.component_type();
            let exports: Vec<&str> =
                kind.exports(component.engine()).map(|(name, _)| name).take(8).collect();
            format!("an optimizer must export `{OPTIMIZER}`, but this exports {exports:?}")
        };
        let interface = component.get_export_index(None, OPTIMIZER).ok_or_else(missing)?;
        let function = |name: &str| {
            let index = component.get_export_index(Some(&interface), name);
            index.ok_or_else(|| format!("its `{OPTIMIZER}` lacks the function `{name}`"))
        };
        Ok(Self([function("parameters")?, function("configure")?, function("update")?]))
    }

    pub(super) fn typed(
        &self,
        mut store: impl AsContextMut,
        instance: &Instance,
    ) -> Result<Functions> {
        let [parameters, configure, update] = &self.0;
        Ok(Functions {
            parameters: instance.get_typed_func(&mut store, parameters)?,
            configure: instance.get_typed_func(&mut store, configure)?,
            update: instance.get_typed_func(&mut store, update)?,
        })
    }
}

type Configured = Result<Vec<Slot>, Invalid>;

pub(super) struct Functions {
    parameters: TypedFunc<(), (Vec<Parameter>,)>,
    configure: TypedFunc<(Vec<Value>,), (Configured,)>,
    update: TypedFunc<(Input<'static>,), ()>,
}

impl Functions {
    pub(super) fn parameters(&self, store: impl AsContextMut) -> Result<Vec<Declared>> {
        let declared = |Parameter { name, help, default }| {
            let default = match default {
                Value::Boolean(flag) => Setting::Boolean(flag),
                Value::Integer(whole) => Setting::Integer(whole),
                Value::Number(number) => Setting::Number(number),
                Value::Text(text) => Setting::Text(text),
                Value::Numbers(numbers) => Setting::Numbers(numbers),
            };
            Declared { name, help, default }
        };
        Ok(self.parameters.call(store, ())?.0.into_iter().map(declared).collect())
    }

    pub(super) fn configure<'a>(
        &self,
        store: impl AsContextMut,
        settings: impl Iterator<Item = &'a Setting>,
    ) -> Result<Result<Vec<model::Slot>, Invalid>> {
        let values = settings.cloned().map(|setting| match setting {
            Setting::Boolean(flag) => Value::Boolean(flag),
            Setting::Integer(whole) => Value::Integer(whole),
            Setting::Number(number) => Value::Number(number),
            Setting::Text(text) => Value::Text(text),
            Setting::Numbers(numbers) => Value::Numbers(numbers),
        });
        let slot = |Slot { name, shape, initial }| {
            let shape = match shape {
                SlotShape::Element => model::SlotShape::Element,
                SlotShape::Row => model::SlotShape::Row,
            };
            model::Slot { name, shape, initial }
        };
        let (slots,) = self.configure.call(store, (values.collect(),))?;
        Ok(slots.map(|slots| slots.into_iter().map(slot).collect()))
    }

    pub(super) fn update(
        &self,
        mut store: impl AsContextMut,
        batch: &model::Batch<'_>,
    ) -> Result<()> {
        // A `TypedFunc` is covariant in its parameters, so this one takes any borrow.
        let update: &TypedFunc<(Input<'_>,), ()> = &self.update;
        update.call(&mut store, (Input(*batch),))
    }
}
