//! The plugins that a job runs.

use std::collections::{BTreeMap, BTreeSet};

use derive_more::Display;
use serde::{Deserialize, Serialize};

use crate::{Setting, Settings};

/// The name of the optimizer, and of the placement policy, that is used where none is named.
pub const DEFAULT: &str = "default";

/// The kinds of plugin.
#[derive(Clone, Copy, Debug, Display, PartialEq, Eq, Serialize, Deserialize)]
#[display("{}", self.name())]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Optimizer,
    Placement,
    Handler,
}

impl Role {
    pub const ALL: [Self; 3] = [Self::Optimizer, Self::Placement, Self::Handler];

    /// The role's name, which is also the name of its WIT package.
    pub fn name(self) -> &'static str {
        match self {
            Self::Optimizer => "optimizer",
            Self::Placement => "placement",
            Self::Handler => "handler",
        }
    }

    /// The role with its article, for use in a message.
    pub fn described(self) -> &'static str {
        match self {
            Self::Optimizer => "an optimizer",
            Self::Placement => "a placement policy",
            Self::Handler => "a handler",
        }
    }

    /// The job file's key for the plugin use `name`, such as `optimizers.default`.
    pub fn key(self, name: &str) -> String {
        format!("{self}s.{name}")
    }
}

/// A job's plugins of each kind, by the names that the job file gives their uses.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Plugins {
    pub optimizers: BTreeMap<String, ActivePlugin>,
    pub placements: BTreeMap<String, ActivePlugin>,
    pub handlers: BTreeMap<String, ActivePlugin>,
}

impl Plugins {
    pub fn of(&self, role: Role) -> &BTreeMap<String, ActivePlugin> {
        match role {
            Role::Optimizer => &self.optimizers,
            Role::Placement => &self.placements,
            Role::Handler => &self.handlers,
        }
    }

    pub fn set(&mut self, role: Role, name: &str, plugin: ActivePlugin) {
        let all = match role {
            Role::Optimizer => &mut self.optimizers,
            Role::Placement => &mut self.placements,
            Role::Handler => &mut self.handlers,
        };
        all.insert(name.to_owned(), plugin);
    }

    pub fn iter(&self) -> impl Iterator<Item = (Role, &str, &ActivePlugin)> {
        let of = |role| self.of(role).iter().map(move |(name, it)| (role, name.as_str(), it));
        Role::ALL.into_iter().flat_map(of)
    }

    /// The plugin uses that `name`, a use's name or its key, can mean in a swap. A job always has a
    /// placement called `default`, so that name means the placement only if no other has it.
    pub fn called(&self, name: &str) -> Vec<(Role, String)> {
        let named = self.iter().filter(|(role, own, _)| *own == name || role.key(own) == name);
        let mut named = Vec::from_iter(named.map(|(role, own, _)| (role, own.to_owned())));
        if name == DEFAULT && named.len() > 1 {
            named.retain(|(role, _)| *role != Role::Placement);
        }
        named
    }
}

/// A plugin that was found and checked.
#[derive(Clone, Debug, Default, Display, PartialEq, Serialize, Deserialize)]
#[display("{}", Self::describe(plugin, params))]
pub struct ActivePlugin {
    /// The plugin's name or path, as the job file or the swap gives it.
    pub plugin: String,
    /// `sha256:` and the digest of the component.
    pub digest: String,
    /// The values of all its parameters, defaults included.
    pub params: BTreeMap<String, Setting>,
    /// The parameters to which neither the job file nor a swap has given a value. Where this was not
    /// stored, all values count as given.
    #[serde(default)]
    pub defaulted: BTreeSet<String>,
    /// Whether the plugin came by a swap, in this run or in one that this run resumes.
    pub swapped: bool,
}

impl ActivePlugin {
    /// `params` are the `given` values, completed with the plugin's defaults.
    pub fn new(plugin: &str, digest: String, given: &Settings, params: Settings) -> Self {
        let defaulted = params.keys().filter(|&it| !given.contains_key(it)).cloned().collect();
        Self { plugin: plugin.into(), digest, params, defaulted, swapped: false }
    }

    /// The values that the job file or a swap has given.
    pub fn given(&self) -> Settings {
        let mut given = self.params.clone();
        given.retain(|name, _| !self.defaulted.contains(name));
        given
    }

    /// Such as `sgd (lr=0.1)`.
    pub fn describe(plugin: &str, params: &BTreeMap<String, Setting>) -> String {
        let params = Vec::from_iter(params.iter().map(|(name, value)| format!("{name}={value}")));
        if params.is_empty() { plugin.into() } else { format!("{plugin} ({})", params.join(", ")) }
    }
}
