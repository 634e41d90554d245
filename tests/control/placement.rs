//! Capacity, the bundled policies, and policies that misbehave.

use std::fs;

use serde_json::{Value, json};

use crate::harness::{App, GATED, IDLE, Site, assert_contains, in_repository, until};

const NODES: &str = "cluster.nodes = [
    { name = 'a', rack = 'r1', cpus = 4, memory = '4GiB' },
    { name = 'b', rack = 'r1', cpus = 2, memory = '4GiB', labels.gpu = 'yes' },
    { name = 'c', rack = 'r2', cpus = 4, memory = '1GiB', labels.gpu = 'yes' },
]";

fn with_policy<'a>(site: &'a Site, plugin: &str, params: &str, groups: &str) -> App<'a> {
    site.app(&format!(
        "{NODES}\nplacements.mine = {{ plugin = '{plugin}', params = {{ {params} }} }}\n{groups}"
    ))
}

/// Each node's reason for not taking a container.
fn refusals(app: &App<'_>, container: &str) -> Value {
    let refused =
        |it: &Value| it["pending"]["nodes"].as_object().is_some_and(|nodes| nodes.len() == 3);
    app.when(container, refused)["pending"]["nodes"].clone()
}

#[test]
fn pack_fills_a_node_and_the_rest_waits_for_room_with_a_reason_for_each_node() {
    let site = Site::new();
    let app = site.app(&format!(
        "{NODES}\ngroups.g = {{ {GATED}, instances = 5, cpus = 1.5, memory = '1GiB' }}"
    ));
    assert_eq!(
        refusals(&app, "g/4"),
        json!({
            "a": "too few CPUs (1 free, 1.5 needed)",
            "b": "too few CPUs (0.5 free, 1.5 needed)",
            "c": "too little memory (0 B free, 1.0 GiB needed)",
        })
    );
    assert_eq!(app.column("g", "node"), json!(["c", "b", "a", "a", null]));
    assert_contains(
        site.sateen("status job").succeeds(),
        "g/4 is pending, because no node takes it:\n  a: too few CPUs",
    );
    app.end("g/1", 0);
    assert_eq!(app.when_in("g/4", "running")["node"], "b");
}

#[test]
fn without_nodes_no_container_lacks_cpus() {
    let site = Site::new();
    site.app("groups.g = { command = ['true'], instances = 3, cpus = 1000 }").wait().succeeds();
}

#[test]
fn spread_keeps_the_groups_that_share_it_apart_and_relaxes_after_5_s() {
    let site = Site::new();
    let group = format!("{{ {IDLE}, instances = 2, placement = 'mine' }}");
    let app = with_policy(&site, "spread", "", &format!("groups.x = {group}\ngroups.y = {group}"));
    app.when_in("y/1", "running");
    assert_eq!(
        json!([app.column("x", "node"), app.column("y", "node")]),
        json!([["a", "c"], ["b", "c"]])
    );
    let time = |event: &Value| humantime::parse_rfc3339(event["time"].as_str().unwrap()).unwrap();
    let waited = time(&app.events("container-launched")[3])
        .duration_since(time(&app.events("job-started")[0]));
    assert!(waited.unwrap().as_millis() >= 4990);
}

#[test]
fn a_required_constraint_is_never_relaxed() {
    let site = Site::new();
    let app = with_policy(
        &site,
        "spread",
        "over = 'racks', required = true, relax_after = '0s'",
        &format!("groups.g = {{ {GATED}, instances = 3, placement = 'mine' }}"),
    );
    assert_eq!(refusals(&app, "g/2")["b"], "refused by `mine`: its rack has a peer");
    assert_eq!(app.column("g", "node"), json!(["a", "c", null]));
    app.end("g/1", 0);
    assert_eq!(app.when_in("g/2", "running")["node"], "c");
}

#[test]
fn prefer_takes_hosts_then_racks_needs_labels_and_relaxes_unless_required() {
    let groups = format!("groups.g = {{ {IDLE}, instances = 3, cpus = 2, placement = 'mine' }}");
    for (params, nodes) in [
        ("hosts = ['b'], racks = ['r2']", ["b", "c", "c"]),
        ("labels.gpu = 'yes', racks = ['r1'], relax_after = '100ms'", ["b", "c", "c"]),
        ("hosts = ['elsewhere'], relax_after = '100ms'", ["a", "a", "b"]),
    ] {
        let site = Site::new();
        let app = with_policy(&site, "prefer", params, &groups);
        until("all to run", || app.column("g", "ready") == json!([true, true, true]));
        let mut placed: Vec<String> = serde_json::from_value(app.column("g", "node")).unwrap();
        placed.sort();
        assert_eq!(placed, nodes, "{params}");
    }
    let site = Site::new();
    let params = "labels.gpu = 'yes', racks = ['r1'], required = true, relax_after = '0s'";
    assert_eq!(
        refusals(&with_policy(&site, "prefer", params, &groups), "g/1"),
        json!({
            "a": "refused by `mine`: it lacks the label gpu=yes",
            "b": "too few CPUs (0 free, 2 needed)",
            "c": "refused by `mine`: it is not among the preferred hosts and racks",
        })
    );
}

fn faulty<'a>(site: &'a Site, params: &str, groups: &str) -> App<'a> {
    fs::copy(in_repository("tests/fixtures/plugins/faulty-placement.wasm"), site.path("mine.wasm"))
        .unwrap();
    with_policy(site, "mine.wasm", params, groups)
}

#[test]
fn a_policy_sees_only_the_nodes_that_have_room_and_what_runs_on_them() {
    let site = Site::new();
    let app = faulty(
        &site,
        "",
        &format!("groups.g = {{ {IDLE}, instances = 2, memory = '2GiB', placement = 'mine' }}"),
    );
    app.logged("master", r#"("g", 1) fits ["a", "b"] with [[], [("g", 0)]]"#);
    app.logged("master", r#"in ["r1", "r1"], with [None, Some("yes")]"#);
    assert_eq!(app.when_in("g/1", "running")["node"], "b");
}

#[test]
fn a_faulty_policy_costs_one_event_and_places_nothing() {
    for (fault, message) in [
        ("loop", "ran past its time limit"),
        ("trap", "giving up"),
        ("unknown", "named node 3, but has only 3"),
        ("extra", "returned 4 verdicts for 3 nodes"),
        ("nan", "returned a score of NaN"),
    ] {
        let site = Site::new();
        let groups = format!(
            "groups.g = {{ {IDLE}, instances = 2, placement = 'mine' }}\ngroups.other = {{ {IDLE} }}"
        );
        let app = faulty(&site, &format!("fault = '{fault}'"), &groups);
        let why = |it: &Value| it["pending"]["reason"].as_str().unwrap().contains(message);
        app.when("g/1", why);
        site.sateen("scale job other=2").succeeds();
        assert_eq!(app.column("g", "state"), json!(["pending", "pending"]));
        let [event] = &app.events("plugin-fault")[..] else { panic!("not one event") };
        assert_eq!(json!([event["name"], event["plugin"]]), json!(["mine", "mine.wasm"]));
        assert_contains(&event["reason"], message);
    }
}

#[test]
fn faults_that_differ_in_their_words_are_still_one_event() {
    let site = Site::new();
    let group = |memory| format!("{{ {IDLE}, memory = '{memory}GiB', placement = 'mine' }}");
    let app = faulty(
        &site,
        "fault = 'unknown'",
        &format!("groups.x = {}\ngroups.y = {}", group(1), group(2)),
    );
    app.when("y/0", |it| it["pending"]["reason"].to_string().contains("named node 2"));
    assert_eq!(app.events("plugin-fault").len(), 1);
    let check = site.sateen("check job.toml --set groups.x.cpus=5");
    assert_contains(check.err, "warning: no node is large enough for `x`");
}

#[test]
fn after_a_fault_the_container_is_tried_again() {
    let site = Site::new();
    let app = faulty(
        &site,
        "fault = 'trap', until = '1s'",
        "groups.g = { command = ['true'], placement = 'mine' }",
    );
    app.wait().succeeds();
    assert_eq!(
        (app.instance("g/0")["node"].clone(), app.events("plugin-fault").len()),
        (json!("c"), 1)
    );
}

#[test]
fn a_wrong_policy_or_handler_is_refused_with_its_line() {
    let site = Site::new();
    fs::copy(in_repository("plugins/built/sgd.wasm"), site.path("sgd.wasm")).unwrap();
    for (entry, message) in [
        ("placements.p.plugin = 'spred'", "did you mean `spread`?"),
        ("placements.p.plugin = 'adam'", "the choices are `pack`, `spread`, `prefer`"),
        ("placements.p.plugin = 'sgd.wasm'", "it is an optimizer, not a placement policy"),
        ("placements.p.plugin = 'prefer'", "`hosts` of plugin `prefer` is needed"),
        ("placements.p = { plugin = 'prefer', params.hosts = 'a' }", "must be a list of strings"),
        (
            "placements.p = { plugin = 'spread', params.over = 'rows' }",
            r#"must be "nodes" or "racks""#,
        ),
        ("handlers.h = { plugin = 'abort-on-timeout', params.after = 'soon' }", "must be a time"),
        (
            "handlers.h = { plugin = 'circuit-breaker', params.failure = 2 }",
            "did you mean `failures`?",
        ),
    ] {
        site.prepare_app(&format!("groups.g.{IDLE}\n{entry}"));
        assert_contains(site.sateen("run job.toml").exits(2, message), "job.toml:3: ");
    }
}
