//! The parameters that a plugin of any kind takes.

use std::collections::{BTreeMap, BTreeSet};

use sateen_model::Setting;
use sateen_spec::{parse_setting, suggest};

use crate::Fault;
use crate::fault::Violation;

const MAX_PARAMETERS: usize = 256;
const MAX_NAME_BYTES: usize = 64;

/// Values by the names of their parameters.
pub type Settings = BTreeMap<String, Setting>;

/// A parameter that a plugin takes.
#[derive(Clone, Debug)]
pub struct Declared {
    pub name: String,
    pub help: String,
    pub default: Setting,
}

#[derive(Debug, thiserror::Error)]
pub enum ConfigureError {
    #[error("plugin `{plugin}` has no parameter `{parameter}`; {hint}")]
    Unknown { plugin: String, parameter: String, hint: String },
    #[error("parameter `{parameter}` of plugin `{plugin}` {reason}")]
    Invalid { plugin: String, parameter: String, reason: String },
    #[error(transparent)]
    Fault(#[from] Fault),
}

#[derive(Clone, Default)]
pub struct Signature {
    plugin: String,
    parameters: Vec<Declared>,
}

impl Signature {
    pub(crate) fn new(plugin: &str, parameters: Vec<Declared>) -> Result<Self, Violation> {
        check_names("parameters", parameters.iter().map(|it| it.name.as_str()), MAX_PARAMETERS)?;
        match parameters.iter().find(|parameter| !parameter.default.is_finite()) {
            Some(Declared { name, .. }) => {
                Err(Violation(format!("gave parameter `{name}` a default that is not finite")))
            }
            None => Ok(Self { plugin: plugin.to_owned(), parameters }),
        }
    }

    pub fn parameters(&self) -> &[Declared] {
        &self.parameters
    }

    /// The value of the parameter `name` when the user gives `given`.
    pub fn accept(&self, name: &str, given: &Setting) -> Result<Setting, ConfigureError> {
        let (plugin, parameter) = (self.plugin.clone(), name.to_owned());
        let Some(declared) = self.parameters.iter().find(|declared| declared.name == name) else {
            let hint = suggest(name, self.parameters.iter().map(|it| it.name.as_str()));
            return Err(ConfigureError::Unknown { plugin, parameter, hint });
        };
        given.like(&declared.default).ok_or_else(|| {
            let reason = format!("must be {}, not {given}", declared.default.kind());
            ConfigureError::Invalid { plugin, parameter, reason }
        })
    }

    /// Reads values as they are typed: as in a job file, though quotes and brackets can be left out.
    pub fn read(&self, typed: &[(String, String)]) -> Result<Settings, ConfigureError> {
        let read = |(name, text): &(String, String)| {
            let verbatim = Setting::Text(text.clone());
            let words = Setting::Texts(text.split(',').map(String::from).collect());
            let listed = parse_setting(&format!("[{text}]")).filter(|_| !text.is_empty());
            let readings = [parse_setting(text), listed, Some(verbatim.clone()), Some(words)];
            let fitting = readings.iter().flatten().find_map(|it| self.accept(name, it).ok());
            let value = fitting.or_else(|| parse_setting(text)).unwrap_or(verbatim);
            Ok((name.clone(), self.accept(name, &value)?))
        };
        typed.iter().map(read).collect()
    }

    /// Every parameter's value, with defaults for those that are not given.
    pub fn complete(&self, given: &Settings) -> Result<Settings, ConfigureError> {
        let defaults = self.parameters.iter().map(|it| Ok((it.name.clone(), it.default.clone())));
        let given = given.iter().map(|(name, value)| Ok((name.clone(), self.accept(name, value)?)));
        defaults.chain(given).collect()
    }
}

pub(crate) fn check_names<'a>(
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
