//! What all kinds of plugin share: linking, instantiation, `parameters` and `configure`.
//!
//! The host's side of `wit/` is written by hand, and wasmtime checks it against each component.
//! Generated bindings would take owned lists, at the cost of an allocation and a copy for each.

use std::sync::Arc;

use sateen_model::{Role, Setting};
use wasmtime::component::{
    Component, ComponentExportIndex, ComponentNamedList, ComponentType, Instance, InstancePre,
    Lift, Linker, LinkerInstance, Lower, Resource, ResourceType, TypedFunc,
};
use wasmtime::{Result, StoreContextMut};

use crate::guest::{Guest, Host, link_log, one_line};
use crate::{ConfigureError, Declared, Fault, LoadError, Plugin, Settings, Signature, wasi};

/// A kind of plugin: one WIT package, implemented on the state that its imports work with.
pub(crate) trait Kind: Default + Send + 'static {
    const ROLE: Role;
    /// The export that does the work.
    const CALL: &str;

    fn link(imports: &mut LinkerInstance<'_, Host<Self>>) -> Result<()>;
}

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
    #[component(name = "texts")]
    Texts(Vec<String>),
    #[component(name = "table")]
    Table(Vec<(String, String)>),
}

impl From<Value> for Setting {
    fn from(value: Value) -> Self {
        match value {
            Value::Boolean(flag) => Self::Boolean(flag),
            Value::Integer(whole) => Self::Integer(whole),
            Value::Number(number) => Self::Number(number),
            Value::Text(text) => Self::Text(text),
            Value::Numbers(numbers) => Self::Numbers(numbers),
            Value::Texts(texts) => Self::Texts(texts),
            Value::Table(entries) => Self::Table(entries.into_iter().collect()),
        }
    }
}

impl From<Setting> for Value {
    fn from(setting: Setting) -> Self {
        match setting {
            Setting::Boolean(flag) => Self::Boolean(flag),
            Setting::Integer(whole) => Self::Integer(whole),
            Setting::Number(number) => Self::Number(number),
            Setting::Text(text) => Self::Text(text),
            Setting::Numbers(numbers) => Self::Numbers(numbers),
            Setting::Texts(texts) => Self::Texts(texts),
            Setting::Table(entries) => Self::Table(entries.into_iter().collect()),
        }
    }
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
struct Invalid {
    parameter: String,
    reason: String,
}

/// An instance, with its [`Kind::CALL`] function.
type Configured<K, P, R> = (Guest<K>, TypedFunc<P, R>);

/// A compiled component of the kind `K`.
pub(crate) struct Linked<K: 'static> {
    name: Arc<str>,
    linked: InstancePre<Host<K>>,
    /// The exports `parameters`, `configure` and [`Kind::CALL`].
    exports: [ComponentExportIndex; 3],
    pub(crate) signature: Signature,
}

impl<K> Clone for Linked<K> {
    fn clone(&self) -> Self {
        let (name, linked) = (self.name.clone(), self.linked.clone());
        Self { name, linked, exports: self.exports, signature: self.signature.clone() }
    }
}

impl<K: Kind> Linked<K> {
    pub(crate) fn new(plugin: &Plugin, component: &Component) -> Result<Self, LoadError> {
        let exports = Self::exports(component).map_err(|reason| plugin.refuse(reason))?;
        let link = || {
            let mut linker = Linker::new(component.engine());
            linker.define_unknown_imports_as_traps(component)?;
            linker.allow_shadowing(true);
            wasi::link(&mut linker, component)?;
            // Under the minor version that the plugin asks for, or the traps above would win.
            let (host, kind) = (format!("sateen:{}/host@1.", K::ROLE), component.component_type());
            let mut asked = kind.imports(component.engine()).map(|(name, _)| name);
            let host =
                asked.find(|it| it.starts_with(&host)).map_or(format!("{host}0.0"), String::from);
            let mut imports = linker.instance(&host)?;
            link_log(&mut imports)?;
            K::link(&mut imports)?;
            linker.instantiate_pre(component)
        };
        let linked = link().map_err(|error| plugin.refuse(format!("{error:#}")))?;
        let (name, signature) = (plugin.name().into(), Signature::default());
        let mut this = Self { name, linked, exports, signature };
        this.signature = this.ask_signature().map_err(|fault| plugin.refuse(fault))?;
        Ok(this)
    }

    fn exports(component: &Component) -> Result<[ComponentExportIndex; 3], String> {
        let wanted = format!("sateen:{0}/{0}@1.0.0", K::ROLE);
        let missing = || format!("it lacks the export `{wanted}`");
        let interface = component.get_export_index(None, &wanted).ok_or_else(missing)?;
        let function = |name: &str| {
            let index = component.get_export_index(Some(&interface), name);
            index.ok_or_else(|| format!("its `{wanted}` lacks the function `{name}`"))
        };
        Ok([function("parameters")?, function("configure")?, function(K::CALL)?])
    }

    fn instantiate(&self) -> Result<(Guest<K>, Instance), Fault> {
        let mut guest = Guest::new(self.linked.engine(), self.name.clone(), K::default());
        let instance = guest.call(|store| self.linked.instantiate(store))?;
        Ok((guest, instance))
    }

    fn ask_signature(&self) -> Result<Signature, Fault> {
        let (mut guest, instance) = self.instantiate()?;
        guest.call(|store| {
            let ask =
                instance.get_typed_func::<(), (Vec<Parameter>,)>(&mut *store, self.exports[0])?;
            let declared = |Parameter { name, help, default }| Declared {
                name,
                help: one_line(&help),
                default: default.into(),
            };
            Ok(Signature::new(
                &self.name,
                ask.call(store, ())?.0.into_iter().map(declared).collect(),
            )?)
        })
    }

    /// Starts an instance. Returns it with what its `configure` returned.
    pub(crate) fn configure<T, P, R>(
        &self,
        given: &Settings,
    ) -> Result<(Configured<K, P, R>, T), ConfigureError>
    where
        T: Lift + 'static,
        P: ComponentNamedList + Lower,
        R: ComponentNamedList + Lift,
    {
        let settings = self.signature.complete(given)?;
        let in_order = self.signature.parameters().iter().map(|it| settings[&it.name].clone());
        let values: Vec<Value> = in_order.map(Value::from).collect();

        let (mut guest, instance) = self.instantiate()?;
        let (call, (configured,)) = guest.call(|store| {
            let configure = instance
                .get_typed_func::<_, (Result<T, Invalid>,)>(&mut *store, self.exports[1])?;
            Ok((
                instance.get_typed_func(&mut *store, self.exports[2])?,
                configure.call(store, (values,))?,
            ))
        })?;
        let configured = configured.map_err(|invalid| ConfigureError::Invalid {
            plugin: self.name.to_string(),
            parameter: one_line(&invalid.parameter),
            reason: one_line(&invalid.reason),
        })?;
        Ok(((guest, call), configured))
    }
}

/// A plugin that survives faults: a fault discards the instance, and the next call makes a new one.
pub(crate) struct Renewing<K: 'static, P, R> {
    linked: Linked<K>,
    settings: Settings,
    instance: Option<Configured<K, P, R>>,
}

impl<K: Kind, P: ComponentNamedList + Lower, R: ComponentNamedList + Lift + 'static>
    Renewing<K, P, R>
{
    pub(crate) fn new(linked: Linked<K>, settings: &Settings) -> Result<Self, ConfigureError> {
        let (instance, ()) = linked.configure(settings)?;
        Ok(Self { linked, settings: settings.clone(), instance: Some(instance) })
    }

    /// Calls the plugin, whose imports work on `view`. `check` gets the view back with the output.
    pub(crate) fn call<T>(
        &mut self,
        view: K,
        arguments: P,
        check: impl FnOnce(K, R) -> Result<T>,
    ) -> Result<T, Fault> {
        let (mut guest, call) = match self.instance.take() {
            Some(instance) => instance,
            None => self.linked.configure(&self.settings).map(|(instance, ())| instance)?,
        };
        let checked = guest.call(|store| {
            store.data_mut().kind = view;
            let output = call.call(&mut *store, arguments)?;
            check(std::mem::take(&mut store.data_mut().kind), output)
        })?;
        self.instance = Some((guest, call));
        Ok(checked)
    }
}

/// Defines a resource that stands for the store's one view, and then its methods.
pub(crate) struct Methods<'a, 'b, K: 'static> {
    imports: &'a mut LinkerInstance<'b, Host<K>>,
    resource: &'static str,
}

impl<'a, 'b, K: Kind> Methods<'a, 'b, K> {
    pub(crate) fn of(
        imports: &'a mut LinkerInstance<'b, Host<K>>,
        resource: &'static str,
    ) -> Result<Self> {
        imports.resource(resource, ResourceType::host::<K>(), |_, _| Ok(()))?;
        Ok(Self { imports, resource })
    }

    /// Defines a method. The first of its parameters `P` is the resource.
    pub(crate) fn define<P, R>(
        &mut self,
        name: &str,
        method: impl Fn(&mut K, P) -> Result<R> + Send + Sync + 'static,
    ) -> Result<()>
    where
        P: ComponentNamedList + Lift + 'static,
        R: ComponentNamedList + Lower + 'static,
    {
        let call = move |mut store: StoreContextMut<'_, Host<K>>, arguments| {
            method(&mut store.data_mut().kind, arguments)
        };
        self.imports.func_wrap(&format!("[method]{}.{name}", self.resource), call)
    }

    pub(crate) fn getter<R: Lower + 'static>(
        &mut self,
        name: &str,
        get: impl Fn(&K) -> R + Send + Sync + 'static,
    ) -> Result<()> {
        self.define(name, move |view, _: (Resource<K>,)| Ok((get(view),)))
    }
}

pub(crate) fn millis(time: std::time::Duration) -> u64 {
    time.as_millis().try_into().unwrap_or(u64::MAX)
}
