//! A compiled plugin of any kind.

use sateen_model::placement::{Candidate, Request};
use sateen_model::{ContainerId, Node, Role, Slot};
use wasmtime::component::Component;

use crate::handler::{Event, View};
use crate::linked::Linked;
use crate::{
    ConfigureError, HandlerPlugin, LoadError, OptimizerPlugin, PlacementPlugin, Plugin, Settings,
    Signature,
};

/// The minor version of the role's package in `wit/`. Any earlier 1.x loads too.
fn newest_minor(role: Role) -> u64 {
    match role {
        Role::Optimizer | Role::Placement => 0,
        Role::Handler => 1,
    }
}

pub enum Loaded {
    Optimizer(OptimizerPlugin),
    Placement(PlacementPlugin),
    Handler(HandlerPlugin),
}

impl Loaded {
    pub(crate) fn new(
        plugin: &Plugin,
        component: &Component,
        roles: &[Role],
    ) -> Result<Self, LoadError> {
        Ok(match role_of(component, roles).map_err(|reason| plugin.refuse(reason))? {
            Role::Optimizer => Self::Optimizer(OptimizerPlugin(Linked::new(plugin, component)?)),
            Role::Placement => Self::Placement(PlacementPlugin(Linked::new(plugin, component)?)),
            Role::Handler => Self::Handler(HandlerPlugin(Linked::new(plugin, component)?)),
        })
    }

    pub fn role(&self) -> Role {
        match self {
            Self::Optimizer(_) => Role::Optimizer,
            Self::Placement(_) => Role::Placement,
            Self::Handler(_) => Role::Handler,
        }
    }

    pub fn signature(&self) -> &Signature {
        match self {
            Self::Optimizer(plugin) => &plugin.0.signature,
            Self::Placement(plugin) => &plugin.0.signature,
            Self::Handler(plugin) => &plugin.0.signature,
        }
    }

    /// Makes the one call that a swap asks of a plugin, in an instance that nothing else uses.
    pub fn try_out(&self, given: &Settings, view: View) -> Result<(), ConfigureError> {
        match self {
            Self::Optimizer(plugin) => plugin.try_on_scratch(given)?,
            Self::Handler(plugin) => {
                plugin.configure(given)?.handle(Event::Initialize, view.now, view, &mut vec![])?;
            }
            Self::Placement(plugin) => {
                let node = Node { name: "local".into(), ..Node::default() }.into();
                let nodes = vec![Candidate { node, ..Candidate::default() }];
                let container = ContainerId::new(view.groups.last().map_or("", |it| &it.name), 0);
                plugin.configure(given)?.place(Request {
                    container,
                    nodes,
                    ..Request::default()
                })?;
            }
        }
        Ok(())
    }

    /// Whether the plugin accepts these values. Returns an optimizer's slots.
    pub fn check(&self, given: &Settings) -> Result<Vec<Slot>, ConfigureError> {
        match self {
            Self::Optimizer(plugin) => plugin.configure(given).map(|it| it.slots().to_vec()),
            Self::Placement(plugin) => plugin.configure(given).map(|_| Vec::new()),
            Self::Handler(plugin) => plugin.configure(given).map(|_| Vec::new()),
        }
    }
}

/// The first of the `wanted` roles that the component implements.
pub(crate) fn role_of(component: &Component, wanted: &[Role]) -> Result<Role, String> {
    let kind = component.component_type();
    let exports = Vec::from_iter(kind.exports(component.engine()).map(|(name, _)| name));
    let version_of = |role: Role| {
        let prefix = format!("sateen:{role}/{role}@");
        Some((role, exports.iter().find_map(|name| name.strip_prefix(&prefix))?))
    };
    let is_supported = |role, version: &str| {
        let minor =
            version.strip_prefix("1.").and_then(|rest| rest.split('.').next()?.parse().ok());
        minor.is_some_and(|minor| (0..=newest_minor(role)).contains(&minor))
    };
    match (wanted.iter().copied().find_map(version_of), Role::ALL.into_iter().find_map(version_of))
    {
        (Some((role, version)), _) if is_supported(role, version) => Ok(role),
        (Some((role, version)), _) => Err(format!(
            "it is built for version {version} of `sateen:{role}`, which is not supported; this \
             Sateen has version 1.{}",
            newest_minor(role)
        )),
        (None, Some((role, _))) => {
            let wanted = Vec::from_iter(wanted.iter().map(|role| role.described()));
            Err(format!("it is {}, not {}", role.described(), wanted.join(" or ")))
        }
        (None, None) => {
            let names = wanted.iter().map(|role| format!("`sateen:{role}/{role}@1.0.0`"));
            let (names, shown) = (Vec::from_iter(names).join(" or "), exports.len().min(8));
            Err(format!("it must export {names}, but it exports {:?}", &exports[..shown]))
        }
    }
}
