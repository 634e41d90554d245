//! `scale` and `restart`.

use sateen_client::Event;
use serde_json::json;

use crate::harness::{GATED, IDLE, Outcome, SGD, Site, assert_contains, on_all_clusters};

on_all_clusters!(
    a_group_is_resized_and_restarted_while_one_instance_has_completed,
    a_job_of_services_can_be_scaled_to_nothing_and_back,
    a_command_for_something_unknown_exits_2_and_names_what_exists,
);

fn a_group_is_resized_and_restarted_while_one_instance_has_completed(site: &Site) {
    let app =
        site.app(&format!("groups.keeper = {{ {IDLE} }}\ngroups.g = {{ {GATED}, instances = 2 }}"));
    app.end("g/0", 0);
    app.when_in("g/0", "completed");
    let first = app.liveness("g/1");
    assert!(first());
    for (size, states) in [
        (3, json!(["completed", "running", "running"])),
        (1, json!(["completed"])),
        (2, json!(["completed", "running"])),
    ] {
        assert_contains(
            site.sateen(&format!("scale job g={size}")).succeeds(),
            &format!("to {size}"),
        );
        assert_eq!(app.column("g", "state"), states);
        assert_eq!(app.column("g", "id"), json!(Vec::from_iter(0..size)));
        assert_eq!(app.status()["groups"]["g"]["expected"], size);
    }
    assert!(!first());

    let second = app.liveness("g/1");
    assert_contains(site.sateen("restart job g").succeeds(), "restarted g/1; 1 had completed");
    assert_eq!(app.column("g", "state"), json!(["completed", "running"]));
    assert_eq!(app.column("g", "restarts"), json!([0, 1]));
    assert!(!second());
    site.sateen("restart job g/0").exits(2, "g/0 has completed, which is final");
    assert_eq!(app.events("scale-finished").len(), 3);
    site.sateen("logs job g/2").succeeds();
}

#[test]
fn scaling_in_stops_the_highest_ids_and_tells_the_rest_the_new_count() {
    let site = Site::new();
    let app = site.app(&format!("groups.g = {{ {GATED}, instances = 3 }}"));
    let (container, kept) = (app.connect("g/0"), app.pid("g/0"));
    let mut events = container.events().unwrap();
    for size in [2, 5, 1] {
        site.sateen(&format!("scale job g={size}")).succeeds();
        assert!(matches!(events.wait().unwrap(), Event::Instances(told) if told == size));
        assert_eq!(container.instances(), size);
    }
    assert_eq!(app.column("g", "pid"), json!([kept]));
    site.sateen("scale job g=1").succeeds();

    let last = site.spawn("scale job g=0");
    assert!(matches!(events.wait().unwrap(), Event::Instances(0)));
    app.end("g/0", 0);
    Outcome::of(last).succeeds();
    app.wait().succeeds();
}

#[test]
fn a_restart_is_acknowledged_when_the_new_ones_are_ready_and_the_next_change_waits() {
    let site = Site::new();
    let app = site.app(&format!(
        "groups.a = {{ {GATED}, instances = 2, ready = 'signalled' }}
        groups.b = {{ {IDLE}, instances = 2 }}"
    ));
    let pids = || ["a/0", "a/1", "b/0", "b/1"].map(|container| app.pid(container));
    let before = pids();
    let mut restart = site.spawn("restart job a/1 b/0 b/0 --timeout 10m");
    app.when("a/1", |it| it["restarts"] == 1);
    let mut scale = site.spawn("scale job b=3 --timeout 10m");
    site.sateen("scale job b=4 --timeout 100ms")
        .exits(1, "its time ran out behind earlier changes");
    assert!(restart.try_wait().unwrap().is_none() && scale.try_wait().unwrap().is_none());
    assert_eq!(app.status()["groups"]["b"]["expected"], 2);

    app.connect("a/1").ready().unwrap();
    assert_eq!(Outcome::of(restart).succeeds(), "restarted a/1, b/0\n");
    Outcome::of(scale).succeeds();
    let same: Vec<bool> = before.iter().zip(pids()).map(|(before, now)| *before == now).collect();
    assert_eq!(same, [true, false, false, true]);
    site.sateen("restart job a/0 --timeout 100ms").exits(1, "a/0 was not ready in time");
}

#[test]
fn a_scaling_that_cannot_finish_is_rolled_back() {
    let site = Site::new();
    let app = site.app(&format!(
        "cluster.nodes = [{{ name = 'a', cpus = 2 }}]\ngroups.g = {{ {IDLE}, cpus = 1 }}"
    ));
    let kept = app.pid("g/0");
    site.sateen("scale job g=3 --timeout 1s")
        .exits(1, "scaling `g` from 1 to 3 was rolled back: g/");
    assert_eq!((app.column("g", "pid"), app.events("scale-rolled-back").len()), (json!([kept]), 1));
    site.sateen("scale job g=2").succeeds();

    let waiting = site.spawn("scale job g=3 --timeout 10m");
    app.when_in("g/2", "pending");
    site.sateen("stop job").succeeds();
    Outcome::of(waiting).exits(1, "the job is ending");
}

#[test]
fn a_new_instance_that_fails_for_good_costs_the_scaling_and_not_the_job() {
    let site = Site::new();
    let app = site.app(&format!("groups.g = {{ {GATED}, ready = 'connected', max_restarts = 0 }}"));
    app.connect("g/0");
    app.end("g/1", 3);
    site.sateen("scale job g=2").exits(1, "was rolled back: g/1 exited with status 3");
    assert_eq!(app.column("g", "state"), json!(["running"]));
}

fn a_job_of_services_can_be_scaled_to_nothing_and_back(site: &Site) {
    let app = site.app(&format!("groups.g = {{ {IDLE}, service = true }}"));
    site.sateen("scale job g=0").succeeds();
    site.sateen("scale job g=2").succeeds();
    assert_eq!(app.column("g", "state"), json!(["running", "running"]));
}

fn a_command_for_something_unknown_exits_2_and_names_what_exists(site: &Site) {
    let job = site.start(1, 1, &[SGD, &format!("groups.web = {{ {IDLE}, instances = 2 }}")]);
    let groups = "the choices are `servers`, `web`, `workers`";
    for (command, message) in [
        ("scale jab web=1", "no job `jab`"),
        ("events jab", "the choices are `job`"),
        ("scale job wbe=1", groups),
        ("restart job web wbe/0", groups),
        ("send job wbe --message m", groups),
        ("log-level job wbe debug", groups),
        ("logs job wbe", groups),
        ("restart job web/0 web/2", "`web` has no instance `2`; they go from 0 to 1"),
        ("scale job web=1025", "`web` can have at most 1024 instances"),
        ("scale job web=-1", "such as workers=3"),
        ("send job servers --message m", "servers take no messages"),
        ("send job web --message m a=1 b", "`b` is not KEY=VALUE"),
        ("log-level job loud", "`loud` is not error, warn, info, debug or trace"),
        ("secret job key --remove", "the job has no secret `key`"),
        ("secret job key", "must hold 1 to 65536 bytes"),
    ] {
        site.sateen(command).exits(2, message);
    }
    assert_eq!(job.events("container-stopped").len(), 0);
}
