//! What is stored of a handler, and decides which events it is still to be told of.

use sateen_model::ActivePlugin;
use serde::{Deserialize, Serialize};

use crate::Time;

/// What a handler has come to.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct HandlerState {
    pub stage: HandlerStage,
    #[serde(with = "hex")]
    pub state: Vec<u8>,
    pub timer: Option<Time>,
    /// The number of the last event that it was given.
    pub seen: u64,
    /// The one that this is of. `None` stands for the job's first.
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
    /// Moves on to `stage`. False if an earlier master has, so that its event comes once in a job.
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
