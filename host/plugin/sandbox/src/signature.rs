//! The parameters that a plugin of any kind takes.

use std::collections::BTreeSet;

use sateen_job_file::parse_setting;
use sateen_model::Setting;
pub use sateen_model::Settings;
use sateen_model::suggest;

use crate::Fault;
use crate::fault::Violation;

const MAX_PARAMETERS: usize = 256;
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

    /// Checks the user's value for the parameter `name`, and converts it to that parameter's type.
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

    /// Parses values that a user typed: as in a job file, but quotes and brackets are optional.
    pub fn read(&self, typed: &[(String, String)]) -> Result<Settings, ConfigureError> {
        let read = |(name, text): &(String, String)| {
            let verbatim = Setting::Text(text.clone());
            let words = Setting::Texts(text.split(',').map(String::from).collect());
            let listed = parse_setting(&format!("[{text}]")).filter(|_| !text.is_empty());
            let readings = [parse_setting(text), listed, Some(verbatim.clone()), Some(words)];
            let fitting = readings.iter().flatten().find_map(|it| self.accept(name, it).ok());
            let value = fitting.or_else(|| parse_setting(text)).unwrap_or(verbatim);
            let mut accepted = self.accept(name, &value);
            if let Err(ConfigureError::Invalid { reason, .. }) = &mut accepted
                && text.contains('=')
            {
                *reason += "; give each KEY=VALUE a `--param` of its own, or on the page a space between them";
            }
            Ok((name.clone(), accepted?))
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

#[cfg(test)]
mod properties {
    use sateen_cases::{Case, check};

    use super::*;

    /// With the way that a user would type it.
    fn value(case: &mut Case) -> (Setting, String) {
        let (flag, whole, number) = (case.bool(), case.number() as i64, case.f64() * 1e3 - 500.0);
        let (word, pair) = (format!("w{}", case.name()), vec![case.f64(), number]);
        case.pick(&[
            (Setting::Boolean(flag), flag.to_string()),
            (Setting::Integer(whole), whole.to_string()),
            (Setting::Number(number), format!("{number:e}")),
            (Setting::Text(word.clone()), word.clone()),
            (Setting::Text(whole.to_string()), whole.to_string()),
            (Setting::Numbers(pair.clone()), format!("{},{number}", pair[0])),
            (Setting::Numbers(pair.clone()), format!("{pair:?}")),
            (Setting::Texts(vec![word.clone(); 2]), format!("{word},{word}")),
            (Setting::Table([("k".into(), word.clone())].into()), format!("{{k='{word}'}}")),
        ])
    }

    fn signature(names: &[String], default: &Setting) -> Result<Signature, Violation> {
        let declare = |name: &String| Declared {
            name: name.clone(),
            help: String::new(),
            default: default.clone(),
        };
        Signature::new("plugin", names.iter().map(declare).collect())
    }

    #[test]
    fn a_typed_value_gets_its_parameters_type_or_is_refused_by_name() {
        check(2000, |case| {
            let (value, typed) = value(case);
            let signature = signature(&["key".into()], &value).unwrap();
            assert_eq!(signature.read(&[("key".into(), typed.clone())]).unwrap()["key"], value);
            match signature.read(&[("key".into(), case.damage_text(&typed))]) {
                Ok(read) => assert!(read["key"].kind() == value.kind() && read["key"].is_finite()),
                Err(error) => {
                    assert!(error.to_string().contains("`key` of plugin `plugin` must be"))
                }
            }
        });
    }

    #[test]
    fn parameters_need_distinct_and_plain_names_within_their_limits() {
        check(300, |case| {
            let count = case.pick(&[1, 2, MAX_PARAMETERS, MAX_PARAMETERS + 1]);
            let mut names = Vec::from_iter((0..count).map(|place| format!("{place:064}")));
            if case.bool() {
                names[0] = case.damage_text(&names[count - 1]);
            }
            let is_plain = |name: &String| {
                (1..=64).contains(&name.len()) && name.chars().all(|it| ('!'..='~').contains(&it))
            };
            let is_sound = count <= 256 && is_plain(&names[0]) && !names[1..].contains(&names[0]);
            assert_eq!(signature(&names, &Setting::Integer(0)).is_ok(), is_sound);
        });
    }
}
