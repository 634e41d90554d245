//! Swapping a placement policy or a handler.

use crate::harness::process::{self, Signal};
use crate::harness::{IDLE, Site, assert_contains, until};
use crate::plugin::handlers::{handler, seen};

#[test]
fn a_new_policy_places_what_the_last_one_refused_and_outlasts_its_master() {
    let site = Site::new();
    let app = site.app(&format!(
        "cluster.nodes = [{{ name = 'a' }}, {{ name = 'b' }}]
        placements.mine = {{ plugin = 'prefer', params = {{ hosts = ['none'], required = true }} }}
        groups.g = {{ {IDLE}, placement = 'mine' }}"
    ));
    app.when("g/0", |it| it["pending"]["nodes"]["a"].is_string());
    let told = site.sateen("swap job mine prefer --param hosts=b").succeeds();
    assert_contains(told, "required=true");
    assert_eq!(app.when_in("g/0", "running")["node"], "b");

    site.sateen("swap job mine spread").succeeds();
    app.replace_master();
    site.sateen("scale job g=2").succeeds();
    assert_eq!(app.instance("g/1")["node"], "a");
    site.sateen("swap job mine pack --shadow").exits(2, "only an optimizer");
    site.copy("tests/fixtures/plugins/faulty-placement.wasm", "bad.wasm");
    site.sateen("swap job mine bad.wasm --param fault=trap").exits(2, "trapped");
    assert_eq!(app.status()["placements"]["mine"]["plugin"], "spread");
}

#[test]
fn a_swapped_handler_starts_anew_and_keeps_its_state_only_if_it_is_the_same_plugin() {
    let site = Site::new();
    let app = site.app(&format!("{}groups.g = {{ {IDLE} }}", handler(&site, "h", "never", &[])));
    until("the first events", || seen(&app, "h").len() == 3);
    site.sateen("swap job h h.wasm --param on=Initialize --param do=error").exits(2, "it will not");
    site.sateen("swap job h h.wasm --param on=nothing").succeeds();
    until("the new start", || {
        seen(&app, "h").ends_with(&["4: Initialize", "5: Started", "6: Other"].map(String::from))
    });

    site.sateen("swap job h circuit-breaker --param failures=1").succeeds();
    app.replace_master();
    process::signal(app.pid("g/0"), Signal::KILL);
    app.wait().exits(1, "handler `h` aborted it");
    assert!(app.events("plugin-fault").is_empty());
}

#[test]
fn a_handler_may_swap_only_what_the_job_has() {
    let site = Site::new();
    let handlers =
        [("good", "swap default spread"), ("bad", "swap other sgd"), ("saver", "checkpoint")];
    let handlers = handlers.map(|(name, act)| handler(&site, name, "Started", &[act])).concat();
    let app = site.app(&format!("{handlers}groups.g = {{ {IDLE} }}"));
    until("the swap", || app.status()["placements"]["default"]["plugin"] == "spread");
    until("the faults", || app.events("plugin-fault").len() == 2);
    let faults = site.sateen("events job").succeeds();
    assert_contains(&faults, "named `other`, which is no plugin's use");
    assert_contains(&faults, "needs servers");
}
