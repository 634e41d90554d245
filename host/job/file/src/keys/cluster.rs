//! The `[cluster]` table.

use std::collections::BTreeSet;
use std::path::{Component, PathBuf};
use std::time::Duration;

use sateen_model::{Node, suggest};
use sateen_spec::{Group, Kubernetes, MASTER, SERVERS, Slurm};

use super::slurm;
use crate::section::Section;

/// The most nodes, which keeps a job's status within one message.
const MAX_NODES: usize = 4096;
const DEFAULT_RACK: &str = "default";
const NO_VOLUME: &str = "none";

pub(super) struct Cluster {
    pub(super) nodes: Vec<Node>,
    pub(super) launch_timeout: Duration,
    pub(super) kubernetes: Option<Kubernetes>,
    pub(super) slurm: Option<Slurm>,
    pub(super) listen: Option<String>,
}

impl Default for Cluster {
    fn default() -> Self {
        let launch_timeout = Duration::from_secs(30);
        Self { nodes: Vec::new(), launch_timeout, kubernetes: None, slurm: None, listen: None }
    }
}

/// Each engine's keys are allowed with any `kind`, so that one file serves them all.
pub(super) fn read(table: &mut Section<'_>, groups: &[Group]) -> Cluster {
    let kind = table.choice("kind", &["local", "kubernetes", "slurm"]).unwrap_or("local");
    let is_kubernetes = kind == "kubernetes";
    if is_kubernetes && !table.has("image") {
        table.refuse("image", "is missing; Kubernetes needs one that has `sateen` on its PATH");
    }
    let kubernetes = Some(kubernetes(table, groups)).filter(|_| is_kubernetes);
    let slurm = Some(slurm::read(table, groups)).filter(|_| kind == "slurm");
    let listen = table.text("listen").filter(|_| kind == "local");
    let mut names = BTreeSet::new();
    let nodes = table.tables("nodes", |table| node(table, &mut names)).unwrap_or_default();
    if nodes.len() > MAX_NODES {
        table.refuse("nodes", format!("can have at most {MAX_NODES} entries"));
    }
    let launch_timeout =
        table.duration("launch_timeout").unwrap_or(Cluster::default().launch_timeout);
    Cluster { nodes, launch_timeout, kubernetes, slurm, listen }
}

/// The names of all that a cluster runs.
pub(super) fn launched(groups: &[Group]) -> impl Iterator<Item = &str> + Clone {
    groups.iter().filter(|it| !it.attached).map(|it| it.name.as_str()).chain([SERVERS, MASTER])
}

pub(super) fn check_group(all: &Section<'_>, name: &str, groups: &[Group]) {
    if !launched(groups).any(|known| known == name) && groups.iter().all(|it| it.name != name) {
        all.refuse(name, format!("is no group; {}", suggest(name, launched(groups))));
    }
}

fn kubernetes(table: &mut Section<'_>, groups: &[Group]) -> Kubernetes {
    let images = table.each("images", |all, name| {
        check_group(all, name, groups);
        all.text(name)
    });
    let pods = table.each("pods", |all, name| {
        check_group(all, name, groups);
        template(all, name)
    });
    let upload = table.texts("upload", r#"["train.py", "model"]"#);
    let upload = upload.map(|paths| Vec::from_iter(paths.into_iter().map(PathBuf::from)));
    let mut parts = upload.iter().flatten().flat_map(|path| path.components());
    if parts.any(|it| !matches!(it, Component::Normal(_) | Component::CurDir)) {
        table.refuse("upload", "can only name what is within the job file's folder");
    }
    let volume = object_name(table, "volume");
    Kubernetes {
        image: table.text("image").unwrap_or_default(),
        images: images.into_iter().collect(),
        context: table.text("context"),
        namespace: object_name(table, "namespace"),
        is_volatile: volume.as_deref() == Some(NO_VOLUME),
        volume: volume.filter(|it| it != NO_VOLUME),
        volume_size: table.bytes("volume_size"),
        upload,
        pod: template(table, "pod"),
        pods: pods.into_iter().collect(),
    }
}

fn object_name<'a>(table: &mut Section<'a>, key: &'a str) -> Option<String> {
    let name = table.text(key)?;
    let is_plain = |it: char| it.is_ascii_lowercase() || it.is_ascii_digit();
    if !(name.starts_with(is_plain) && name.chars().all(|it| is_plain(it) || "-.".contains(it))) {
        table.refuse(key, "needs a name of small letters, digits, `-` and `.`");
    }
    Some(name)
}

/// Reads a pod template. The API server checks its contents before the job starts.
fn template<'a>(table: &mut Section<'a>, key: &'a str) -> Option<serde_json::Value> {
    let template = table.json(key)?;
    for (part, value) in template.as_object()? {
        if !["metadata", "spec"].contains(&part.as_str()) || !value.is_object() {
            table.refuse_below(&[key, part], "is not one of the tables `metadata` and `spec`");
        }
    }
    Some(template)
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
