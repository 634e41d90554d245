//! Decides the order of swaps, and what a new plugin takes over from the old one.

use std::collections::BTreeMap;

use sateen_model::{ActivePlugin, Plugins, Settings, Slot, Swap};
use serde::{Deserialize, Serialize};

use crate::Ticket;

/// The swaps that are not answered yet.
#[derive(Default, Serialize, Deserialize)]
pub struct SwapQueue(pub BTreeMap<Ticket, Swap>);

impl SwapQueue {
    /// Whether it is this swap's turn. Each plugin use has three queues: plain swaps, swaps at a
    /// step, and shadow runs. So no swap is stuck behind another kind that waits for training.
    pub fn is_next(&self, ticket: Ticket, plugins: &Plugins) -> bool {
        let queue = |it: &Swap| (plugins.called(&it.name), it.step.is_some(), it.shadow.is_some());
        self.0.get(&ticket).is_none_or(|own| {
            let mut earlier =
                self.0.iter().filter(|&(&other, it)| (it.step, other) < (own.step, ticket));
            earlier.all(|(_, other)| queue(other) != queue(own))
        })
    }
}

/// The parameters that a swap keeps unless it overrides them: none, unless the plugin is the same.
/// A bundled plugin is matched by name, since a resumed job may run an earlier release's build.
pub fn kept_params(running: &ActivePlugin, digest: &str, bundled: Option<&str>) -> Settings {
    let is_same = running.digest == digest || bundled == Some(&running.plugin);
    if is_same { running.given() } else { Settings::new() }
}

pub fn describe_slots([old, new]: &[Vec<Slot>; 2]) -> String {
    let names = |of: &[Slot], other: &[Slot], shared: bool| {
        let slots = of.iter().filter(|slot| other.iter().any(|it| it.is_like(slot)) == shared);
        let names = Vec::from_iter(slots.map(|slot| slot.name.as_str())).join(", ");
        if names.is_empty() { "none".into() } else { names }
    };
    let is_whole = new.iter().all(|slot| old.iter().any(|it| it.is_like(slot)));
    let count = if is_whole { "goes on" } else { "starts again" };
    let [kept, fresh, dropped] =
        [names(new, old, true), names(new, old, false), names(old, new, false)];
    format!(
        "slots kept: {kept}\nslots fresh: {fresh}\nslots dropped after the probation: {dropped}\nupdate count: {count}"
    )
}
