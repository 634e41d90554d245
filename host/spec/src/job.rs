//! A job as its file describes it, with defaults filled in. docs/job-file.md explains each key.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use sateen_model::{Mode, Setting, TrainerId};
use serde::{Deserialize, Serialize};

/// The group that the parameter servers form.
pub const SERVERS: &str = "servers";
/// Stands for the master where a group's name is expected, as in `sateen logs`.
pub const MASTER: &str = "master";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Job {
    pub name: String,
    /// The job file's folder: absolute, and where containers start.
    pub folder: PathBuf,
    pub mode: Mode,
    pub seed: u64,
    /// The limit of every wait for another process.
    pub timeout: Duration,
    pub optimizers: BTreeMap<String, PluginUse>,
    /// `None` in a job without parameters.
    pub servers: Option<Servers>,
    /// In the order of the file.
    pub groups: Vec<Group>,
    pub checkpoints: Checkpoints,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PluginUse {
    /// A bundled plugin's name, or the path of a component.
    pub plugin: String,
    pub params: BTreeMap<String, Setting>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Servers {
    pub instances: u32,
    /// `None` leaves it to the checkpoint that the job resumes from, or to the default.
    pub shards: Option<u32>,
    /// Bytes that each server may spend on parameters, slots and staged pushes.
    pub memory: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Group {
    pub name: String,
    /// Never empty.
    pub command: Vec<String>,
    pub instances: u32,
    pub trainer: bool,
    pub service: bool,
    pub env: BTreeMap<String, String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoints {
    /// Absolute. `None` keeps them in the job's state folder.
    pub dir: Option<PathBuf>,
    /// How many of this job's checkpoints stay there. `None` keeps all.
    pub keep: Option<u32>,
}

impl Servers {
    /// Many more than most jobs have servers, yet few enough that a push of some thousand rows
    /// still gives each optimizer call a worthwhile batch.
    const DEFAULT_SHARDS: u32 = 64;

    /// The number of shards in a job that starts from nothing.
    pub fn fresh_shards(&self) -> u32 {
        let for_many_servers = (self.instances * 4).next_power_of_two();
        self.shards.unwrap_or(Self::DEFAULT_SHARDS.max(for_many_servers))
    }
}

impl Job {
    pub fn group(&self, name: &str) -> Option<&Group> {
        self.groups.iter().find(|group| group.name == name)
    }

    /// `None` unless `group` is a group of trainers.
    pub fn trainer(&self, group: &str, instance: u32) -> Option<TrainerId> {
        let place = self.trainer_groups().position(|trainers| trainers.name == group)?;
        Some(TrainerId { group: place as u32, instance })
    }

    pub fn trainers(&self) -> impl Iterator<Item = TrainerId> {
        self.trainer_groups().zip(0..).flat_map(|(trainers, group)| {
            (0..trainers.instances).map(move |instance| TrainerId { group, instance })
        })
    }

    fn trainer_groups(&self) -> impl Iterator<Item = &Group> {
        self.groups.iter().filter(|group| group.trainer)
    }
}
