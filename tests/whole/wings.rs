//! Dependencies between the crates point one way.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::harness::in_repository;

/// The folders under `host/`. A crate can depend only on its own, and on those before it.
const ORDER: [&str; 11] = [
    "model", "machine", "job", "protocol", "wire", "plugin", "data", "control", "client", "python",
    "tools",
];

/// For each crate under `host/`: its folder there, and the crates that it names.
fn crates() -> BTreeMap<String, (String, Vec<String>)> {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["metadata", "--no-deps", "--offline", "--format-version=1"]);
    let output = cargo.current_dir(in_repository("")).output().unwrap();
    let all: Value = serde_json::from_slice(&output.stdout).unwrap();
    let name = |it: &Value| it["name"].as_str().unwrap().to_owned();
    let describe = |package: &Value| {
        let manifest = Path::new(package["manifest_path"].as_str()?);
        let folder = manifest.strip_prefix(in_repository("host")).ok()?.iter().next()?.to_str()?;
        let needed = package["dependencies"].as_array()?.iter().filter(|it| it["kind"].is_null());
        Some((name(package), (folder.to_owned(), needed.map(name).collect())))
    };
    all["packages"].as_array().unwrap().iter().filter_map(describe).collect()
}

/// All that `name` depends on through the project's own crates.
fn reach(crates: &BTreeMap<String, (String, Vec<String>)>, name: &str) -> BTreeSet<String> {
    let (mut open, mut found) = (crates[name].1.clone(), BTreeSet::new());
    while let Some(next) = open.pop() {
        if found.insert(next.clone()) {
            open.extend(crates.get(&next).into_iter().flat_map(|it| it.1.clone()));
        }
    }
    found
}

#[test]
fn no_wing_depends_on_a_later_one() {
    let crates = crates();
    let rank = |name: &str| ORDER.iter().position(|it| *it == crates[name].0).unwrap();
    assert_eq!(BTreeSet::from_iter(crates.keys().map(|it| rank(it))).len(), ORDER.len());
    for (name, (_, needed)) in &crates {
        for other in needed.iter().filter(|it| it.starts_with("sateen-")) {
            assert!(rank(other) <= rank(name), "{name} depends on {other}");
        }
    }
}

#[test]
fn no_crate_knows_what_it_must_not() {
    let crates = crates();
    let pure = ["model", "spec", "status", "planner", "fleet", "storage"];
    let never = [
        (&pure[..], &["toml", "flate2", "tokio", "tokio-rustls", "wasmtime"][..]),
        (&["protocol", "service"], &["capnp", "rayon", "sateen-wire", "wasmtime"]),
        (&["cli", "ui", "jobs"], &["sateen-master", "sateen-server", "sateen-storage"]),
        (&["master"], &["sateen-storage"]),
        (&["client"], &["wasmtime", "sateen-cluster"]),
    ];
    for (names, others) in never {
        for name in names {
            let known = reach(&crates, &format!("sateen-{name}"));
            assert_eq!(others.iter().find(|it| known.contains(**it)), None, "in {name}");
        }
    }
    let with_kube = crates.iter().filter(|(_, (_, needed))| needed.contains(&"kube".into()));
    assert_eq!(Vec::from_iter(with_kube.map(|(name, _)| name)), ["sateen-cluster"]);
}
