//! The typed handle on an optimizer plugin.

mod abi;
mod commit;
mod input;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sateen_model::{Batch, Setting, Slot};
use wasmtime::component::{Component, InstancePre, Linker};

use crate::fault::Violation;
use crate::guest::{Guest, Host, link_log, one_line};
use crate::{Fault, LoadError, Plugin};
use abi::{Exports, Functions};
use commit::Output;

const MAX_PARAMETERS: usize = 256;
/// Each slot multiplies what a row costs.
const MAX_SLOTS: usize = 16;
const MAX_NAME_BYTES: usize = 64;

/// A parameter that a plugin takes.
#[derive(Clone, Debug)]
pub struct Declared {
    pub name: String,
    pub help: String,
    pub default: Setting,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigureError {
    #[error("plugin `{plugin}` has no parameter `{parameter}`")]
    Unknown { plugin: String, parameter: String },
    #[error("parameter `{parameter}` of plugin `{plugin}` {reason}")]
    Invalid { plugin: String, parameter: String, reason: String },
    #[error(transparent)]
    Fault(#[from] Fault),
}

/// A compiled optimizer, from which each thread makes an [`Optimizer`] of its own.
#[derive(Clone)]
pub struct OptimizerPlugin {
    name: Arc<str>,
    linked: InstancePre<Host<Output>>,
    exports: Exports,
    parameters: Vec<Declared>,
}

impl OptimizerPlugin {
    pub(crate) fn link(plugin: &Plugin, component: &Component) -> Result<Self, LoadError> {
        let exports = Exports::find(component).map_err(|reason| plugin.refuse(reason))?;
        let link = || {
            let mut linker = Linker::new(component.engine());
            // Other languages' runtimes import WASI whether or not they use it.
            linker.define_unknown_imports_as_traps(component)?;
            linker.allow_shadowing(true);
            let mut imports = linker.instance(abi::HOST)?;
            imports.func_wrap("commit", commit::commit)?;
            link_log(&mut imports)?;
            linker.instantiate_pre(component)
        };
        let linked = link().map_err(|error| plugin.refuse(format!("{error:#}")))?;
        let mut this = Self { name: plugin.name().into(), linked, exports, parameters: Vec::new() };
        this.parameters = this.ask_parameters().map_err(|fault| plugin.refuse(fault))?;
        Ok(this)
    }

    fn instantiate(&self) -> Result<(Guest<Output>, Functions), Fault> {
        let mut guest = Guest::new(self.linked.engine(), self.name.clone(), Output::default());
        let functions = guest.call(|store| {
            let instance = self.linked.instantiate(&mut *store)?;
            self.exports.typed(store, &instance)
        })?;
        Ok((guest, functions))
    }

    fn ask_parameters(&self) -> Result<Vec<Declared>, Fault> {
        let (mut guest, functions) = self.instantiate()?;
        guest.call(|store| {
            let declared = functions.parameters(store)?;
            check_names("parameters", declared.iter().map(|p| p.name.as_str()), MAX_PARAMETERS)?;
            match declared.iter().find(|parameter| !parameter.default.is_finite()) {
                Some(Declared { name, .. }) => {
                    Err(Violation(format!("gave parameter `{name}` a default that is not finite"))
                        .into())
                }
                None => Ok(declared),
            }
        })
    }

    pub fn parameters(&self) -> &[Declared] {
        &self.parameters
    }

    /// The value of the parameter `name` when the user gives `given`.
    pub fn accept(&self, name: &str, given: &Setting) -> Result<Setting, ConfigureError> {
        let (plugin, parameter) = (self.name.to_string(), name.to_owned());
        let Some(declared) = self.parameters.iter().find(|declared| declared.name == name) else {
            return Err(ConfigureError::Unknown { plugin, parameter });
        };
        given.like(&declared.default).ok_or_else(|| {
            let reason = format!("must be {}, not {given}", declared.default.kind());
            ConfigureError::Invalid { plugin, parameter, reason }
        })
    }

    /// Starts an instance. Parameters that are not given take their defaults.
    pub fn configure(
        &self,
        given: &BTreeMap<String, Setting>,
    ) -> Result<Optimizer, ConfigureError> {
        let defaults = self.parameters.iter().map(|p| (p.name.clone(), p.default.clone()));
        let mut settings: BTreeMap<String, Setting> = defaults.collect();
        for (name, value) in given {
            settings.insert(name.clone(), self.accept(name, value)?);
        }
        let values = self.parameters.iter().map(|declared| &settings[&declared.name]);

        let (mut guest, functions) = self.instantiate()?;
        let slots = guest.call(|store| {
            let slots = functions.configure(store, values)?;
            slots.as_deref().map_or(Ok(()), check_slots)?;
            Ok(slots)
        })?;
        let slots = slots.map_err(|invalid| ConfigureError::Invalid {
            plugin: self.name.to_string(),
            parameter: one_line(&invalid.parameter),
            reason: one_line(&invalid.reason),
        })?;
        guest.0.data_mut().kind.name_columns(&slots);
        Ok(Optimizer { guest, functions, settings, slots })
    }
}

fn check_slots(slots: &[Slot]) -> Result<(), Violation> {
    check_names("slots", slots.iter().map(|slot| slot.name.as_str()), MAX_SLOTS)?;
    match slots.iter().find(|slot| !slot.initial.is_finite()) {
        Some(slot) => Err(Violation(format!(
            "gave slot `{}` an initial value of {}",
            slot.name, slot.initial
        ))),
        None => Ok(()),
    }
}

fn check_names<'a>(
    what: &str,
    names: impl Iterator<Item = &'a str>,
    most: usize,
) -> Result<(), Violation> {
    let mut seen = BTreeSet::new();
    for name in names {
        let plain = name.bytes().all(|byte| byte.is_ascii_graphic());
        if !plain || !(1..=MAX_NAME_BYTES).contains(&name.len()) {
            let rule = format!("1 to {MAX_NAME_BYTES} visible ASCII characters");
            return Err(Violation(format!("must name its {what} with {rule}")));
        }
        if !seen.insert(name) {
            return Err(Violation(format!("declared two {what} named `{name}`")));
        }
        if seen.len() > most {
            return Err(Violation(format!("declared more than {most} {what}")));
        }
    }
    Ok(())
}

/// A configured instance of an optimizer plugin. After a fault, make a new one.
pub struct Optimizer {
    guest: Guest<Output>,
    functions: Functions,
    settings: BTreeMap<String, Setting>,
    slots: Vec<Slot>,
}

impl Optimizer {
    /// Every parameter's value.
    pub fn settings(&self) -> &BTreeMap<String, Setting> {
        &self.settings
    }

    pub fn slots(&self) -> &[Slot] {
        &self.slots
    }

    /// The new weights and slots: finite, and as long as the batch's own.
    ///
    /// The caller may swap the returned buffers with its own, instead of copying them.
    pub fn update(&mut self, batch: &Batch<'_>) -> Result<&mut [Vec<f32>], Fault> {
        self.guest.call(|store| {
            store.data_mut().kind.expect(batch.columns);
            self.functions.update(&mut *store, batch)?;
            Ok(store.data().kind.committed()?)
        })?;
        Ok(self.guest.0.data_mut().kind.columns())
    }
}
