//! Sends a handler the events of a short job, in which one container fails.

use std::collections::BTreeMap;
use std::time::Duration;

use sateen_model::{ActivePlugin, DEFAULT, GroupView, Plugins, Role};
use sateen_sandbox::handler::{Container, Event, Exit, Shortage, View};
use sateen_sandbox::{HandlerPlugin, Settings};
use sateen_spec::{MAX_INSTANCES, SERVERS};

use super::{Check, Scenario};

/// The simulated time between two events.
const PAUSE: Duration = Duration::from_secs(10);
const STEPS: u64 = 100;

pub(super) fn check(plugin: &HandlerPlugin, params: &Settings, scenario: &Scenario) -> Vec<Check> {
    let mut handler = match plugin.configure(params) {
        Ok(handler) => handler,
        Err(error) => return vec![Check::new("configure", Err(error.to_string()))],
    };
    let (mut checks, mut view, mut state) = (Vec::new(), view(scenario), Vec::new());
    for (name, event) in events(scenario) {
        let acts = handler.handle(event, view.now, view.clone(), &mut state);
        let told = acts.map_err(|fault| fault.to_string()).map(|acts| {
            let acts = Vec::from_iter(acts.iter().map(|act| format!("{act:?}"))).join(", ");
            format!(
                "{}; {} bytes of state",
                if acts.is_empty() { "no action" } else { &acts },
                state.len()
            )
        });
        checks.push(Check::new(name, told));
        (view.now, view.step) = (view.now + PAUSE, view.step + STEPS);
    }
    checks
}

pub(super) fn view(scenario: &Scenario) -> View {
    let mut sizes =
        BTreeMap::from_iter(scenario.containers().map(|(id, _)| (id.group, id.instance + 1)));
    let servers = scenario.servers();
    if let Some(last) = servers.last() {
        sizes.insert(SERVERS.into(), last.instance + 1);
    }
    let groups = sizes.into_iter().map(|(name, size)| GroupView {
        takes_messages: name != SERVERS,
        name,
        expected: size,
        actual: size,
        most: MAX_INSTANCES,
    });
    let mut plugins = Plugins::default();
    plugins.set(Role::Optimizer, DEFAULT, ActivePlugin::default());
    let metrics =
        scenario.metrics.iter().map(|(name, &value)| (name.clone(), Some(value))).collect();
    View {
        name: "test".into(),
        groups: groups.collect(),
        plugins,
        metrics,
        servers,
        servers_settled: scenario.servers_settled.unwrap_or(true),
        ..View::default()
    }
}

fn events(scenario: &Scenario) -> Vec<(&'static str, Event)> {
    let mut events = vec![("initialize", Event::Initialize), ("started", Event::Started)];
    if let Some((id, _)) = scenario.containers().last() {
        let node = scenario.nodes.first().map(|it| it.node().name).unwrap_or_default();
        let container = Container { group: id.group.clone(), instance: id.instance, node };
        let short = Shortage {
            group: id.group,
            expected: id.instance + 1,
            actual: id.instance,
            requested: 0,
        };
        let exit =
            Exit { container: container.clone(), failed: true, how: "exited with status 3".into() };
        events.extend([
            ("container-launched", Event::ContainerLaunched(container)),
            ("container-stopped", Event::ContainerStopped(exit)),
            ("launch-timeout", Event::LaunchTimeout(vec![short])),
        ]);
    }
    let unknown = ("unheard-of".into(), r#"{"kind":"unheard-of"}"#.into());
    events.extend([("timer", Event::Timer), ("other", Event::Other(unknown))]);
    events.extend([("completed", Event::Completed), ("destroy", Event::Destroy)]);
    events
}
