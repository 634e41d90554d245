//! The stored state of an event handler, which decides which events it has yet to be told of.

use sateen_model::ActivePlugin;
use serde::{Deserialize, Serialize};

use crate::Time;

/// A handler's progress and its own saved state.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HandlerState {
    pub stage: HandlerStage,
    #[serde(with = "hex")]
    pub state: Vec<u8>,
    pub timer: Option<Time>,
    /// The number of the last event that the handler was given.
    pub seen: u64,
    /// The plugin that this state belongs to. `None` stands for the one that the job began with.
    pub plugin: Option<ActivePlugin>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum HandlerStage {
    #[default]
    New,
    Initialized,
    ToldOfEnd,
    Destroyed,
}

impl HandlerState {
    /// Moves on to `stage`. False if an earlier master did, so each stage's event comes only once.
    pub fn reach(&mut self, stage: HandlerStage) -> bool {
        let is_new = self.stage < stage;
        self.stage = self.stage.max(stage);
        is_new
    }

    /// Begins anew for a `new` plugin. Only the plugin that wrote a state can read it.
    pub fn reset(&mut self, old: &ActivePlugin, new: &ActivePlugin) {
        if new.digest != old.digest {
            self.state.clear();
        }
        self.timer = None;
    }
}
