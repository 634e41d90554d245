//! The `[cluster]` table.

use std::collections::BTreeSet;
use std::time::Duration;

use sateen_model::Node;

use crate::section::Section;

/// It keeps a job's status within one message.
const MAX_NODES: usize = 4096;
const DEFAULT_RACK: &str = "default";

pub(super) struct Cluster {
    pub(super) nodes: Vec<Node>,
    pub(super) launch_timeout: Duration,
}

impl Default for Cluster {
    fn default() -> Self {
        Self { nodes: Vec::new(), launch_timeout: Duration::from_secs(30) }
    }
}

pub(super) fn read(table: &mut Section<'_>) -> Cluster {
    if table.choice("kind", &["local", "kubernetes"]) == Some("kubernetes") {
        table.refuse("kind", r#"can only be "local" in this version of Sateen"#);
    }
    let mut names = BTreeSet::new();
    let nodes = table.tables("nodes", |table| node(table, &mut names)).unwrap_or_default();
    if nodes.len() > MAX_NODES {
        table.refuse("nodes", format!("can have at most {MAX_NODES} entries"));
    }
    let launch_timeout = table.duration("launch_timeout");
    Cluster { nodes, launch_timeout: launch_timeout.unwrap_or(Cluster::default().launch_timeout) }
}

fn node(table: &mut Section<'_>, names: &mut BTreeSet<String>) -> Node {
    table.require("name");
    let [name, rack] =
        ["name", "rack"].map(|key| table.text(key).inspect(|name| table.check_name(key, name)));
    if name.as_ref().is_some_and(|name| !names.insert(name.clone())) {
        table.refuse("name", "is that of an earlier node");
    }
    Node {
        name: name.unwrap_or_default(),
        rack: rack.unwrap_or_else(|| DEFAULT_RACK.into()),
        labels: table.each("labels", Section::text).into_iter().collect(),
        millicpus: table.cpus("cpus"),
        memory: table.bytes("memory"),
    }
}
