//! The scenario file that a policy or a handler is tested on. docs/writing-plugins.md has its keys.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::Path;
use std::str::FromStr;
use std::time::Duration;

use bytesize::ByteSize;
use sateen_model::{ContainerId, Resources};
use sateen_sandbox::handler::ServerView;
use sateen_text::read_document;
use serde::de::Error;
use serde::{Deserialize, Deserializer};

pub(super) const BUILT_IN: &str = r#"
nodes = [
    { name = "a", rack = "r1", cpus = 4, memory = "8GiB" },
    { name = "b", rack = "r1", cpus = 4, memory = "8GiB" },
    { name = "c", rack = "r2", cpus = 8, memory = "16GiB" },
]
containers = [
    { group = "servers", cpus = 2, memory = "4GiB" },
    { group = "workers", cpus = 1, memory = "1GiB" },
    { group = "workers", cpus = 1, memory = "1GiB" },
    { group = "workers", cpus = 1, memory = "1GiB", waited = "1m" },
]
metrics = { loss = 0.5, auc = 0.8 }
servers = [{ shards = 64, memory_used = "3GiB", memory_limit = "4GiB", load = 0.5 }]
"#;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Scenario {
    pub(super) nodes: Vec<Node>,
    /// The containers, in the order in which they are placed.
    pub(super) containers: Vec<Container>,
    #[serde(default)]
    pub(super) metrics: BTreeMap<String, f64>,
    #[serde(default)]
    servers: Vec<Server>,
    pub(super) servers_settled: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Node {
    name: String,
    rack: Option<String>,
    #[serde(default)]
    labels: BTreeMap<String, String>,
    cpus: Option<f64>,
    #[serde(default, deserialize_with = "parsed")]
    memory: Option<ByteSize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Container {
    group: String,
    cpus: Option<f64>,
    #[serde(default, deserialize_with = "parsed")]
    memory: Option<ByteSize>,
    #[serde(default, deserialize_with = "parsed")]
    waited: Option<humantime::Duration>,
    /// The expected placement: a node's name, or "pending".
    pub(super) expect: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Server {
    shards: u32,
    #[serde(deserialize_with = "size")]
    memory_used: u64,
    #[serde(deserialize_with = "size")]
    memory_limit: u64,
    #[serde(default, deserialize_with = "share")]
    load: f64,
}

fn size<'de, D: Deserializer<'de>>(from: D) -> Result<u64, D::Error> {
    String::deserialize(from)?.parse().map(|ByteSize(bytes)| bytes).map_err(D::Error::custom)
}

fn share<'de, D: Deserializer<'de>>(from: D) -> Result<f64, D::Error> {
    let share = Some(f64::deserialize(from)?).filter(|share| (0.0..=1.0).contains(share));
    share.ok_or_else(|| D::Error::custom("must be from 0 to 1"))
}

fn parsed<'de, D: Deserializer<'de>, T: FromStr<Err: Display>>(
    from: D,
) -> Result<Option<T>, D::Error> {
    String::deserialize(from)?.parse().map(Some).map_err(D::Error::custom)
}

fn millicpus(cpus: Option<f64>) -> Option<u64> {
    cpus.map(|cpus| (cpus * 1e3).round() as u64)
}

impl Scenario {
    pub(super) fn read(path: &Path) -> Result<Self, String> {
        let text = read_document(path, "scenario").map_err(|problems| problems.to_string())?;
        Self::parse(&text).map_err(|why| format!("{}: {why}", path.display()))
    }

    pub(super) fn parse(text: &str) -> Result<Self, String> {
        toml::from_str(text).map_err(|error| error.to_string().trim_end().to_owned())
    }

    /// The servers as a handler sees them, numbered in the order of the file.
    pub(super) fn servers(&self) -> Vec<ServerView> {
        let view = |(instance, &Server { shards, memory_used, memory_limit, load })| ServerView {
            instance,
            shards,
            memory_used,
            memory_limit,
            load,
        };
        (0..).zip(&self.servers).map(view).collect()
    }

    /// The containers with their ids. A group's instances are numbered in the order of the file.
    pub(super) fn containers(&self) -> impl Iterator<Item = (ContainerId, &Container)> {
        let mut sizes = BTreeMap::<&str, u32>::new();
        self.containers.iter().map(move |container| {
            let size = sizes.entry(&container.group).or_default();
            *size += 1;
            (ContainerId::new(&container.group, *size - 1), container)
        })
    }
}

impl Node {
    pub(super) fn node(&self) -> sateen_model::Node {
        let (name, labels) = (self.name.clone(), self.labels.clone());
        let (rack, memory) =
            (self.rack.clone().unwrap_or("default".into()), self.memory.map(|it| it.0));
        sateen_model::Node { name, rack, labels, millicpus: millicpus(self.cpus), memory }
    }
}

impl Container {
    pub(super) fn asks(&self) -> Resources {
        Resources {
            millicpus: millicpus(self.cpus).unwrap_or(0),
            memory: self.memory.map_or(0, |it| it.0),
        }
    }

    pub(super) fn waited(&self) -> Duration {
        self.waited.map(Into::into).unwrap_or_default()
    }
}
