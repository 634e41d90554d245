//! What handlers see and can do, the bundled ones, and ones that misbehave.

use std::fs;

use sateen_client::Event;
use serde_json::json;

use crate::harness::{App, GATED, IDLE, SGD, Site, assert_contains, in_repository, until};

/// A handler that does `acts` on each event whose description contains `on`.
pub(crate) fn handler(site: &Site, name: &str, on: &str, acts: &[&str]) -> String {
    let fixture = in_repository("tests/fixtures/plugins/faulty-handler.wasm");
    fs::copy(fixture, site.path(&format!("{name}.wasm"))).unwrap();
    format!(
        "handlers.{name} = {{ plugin = '{name}.wasm', params = {{ on = '{on}', do = {acts:?} }} }}\n"
    )
}

/// Each event that a handler has logged, as its number and its kind.
pub(crate) fn seen(app: &App<'_>, name: &str) -> Vec<String> {
    let mark = format!("plugin `{name}.wasm`: event ");
    let kind =
        |line: &String| Some(line.split_once(&mark)?.1.split(['(', '{']).next()?.trim().to_owned());
    app.log("master").iter().filter_map(kind).collect()
}

#[test]
fn a_handler_sees_a_jobs_whole_life_with_exactly_one_ending() {
    for (code, ending) in [(Some(0), "Completed"), (Some(1), "Aborted"), (None, "Killed")] {
        let site = Site::new();
        let app = site.app(&format!(
            "{}groups.g = {{ {GATED}, max_restarts = 0 }}",
            handler(&site, "h", "never", &[])
        ));
        app.when_in("g/0", "running");
        match code {
            Some(code) => app.end("g/0", code),
            None => _ = site.sateen("stop job").succeeds(),
        }
        assert_eq!(app.wait().code, Some(code.unwrap_or(1)));
        let expected =
            ["Initialize", "Started", "ContainerLaunched", "ContainerStopped", ending, "Destroy"];
        assert_eq!(
            seen(&app, "h"),
            Vec::from_iter((1..).zip(expected).map(|(n, kind)| format!("{n}: {kind}")))
        );
    }
}

#[test]
fn a_failure_to_initialize_fails_the_job_and_one_to_destroy_is_only_logged() {
    let site = Site::new();
    let app = site.app(
        &(handler(&site, "h", "Initialize", &["error"]) + "groups.g.command = ['touch', 'ran']"),
    );
    app.wait().exits(1, "handler `h` could not initialize: plugin `h.wasm` failed: it will not");
    assert!(!site.path("ran").exists());
    assert_eq!(seen(&app, "h"), ["1: Initialize", "1: Aborted", "2: Destroy"]);

    let app =
        site.app(&(handler(&site, "h", "Destroy", &["trap"]) + "groups.g.command = ['true']"));
    app.wait().succeeds();
    app.logged("master", "`h` has faulted");
}

#[test]
fn a_faulty_handler_costs_one_event_and_neither_its_state_nor_the_job() {
    for (act, message) in [
        ("loop", "ran past its time limit"),
        ("trap", "giving up"),
        ("scale ghost 2", "named `ghost`, which is no group"),
        ("view ghost", "named `ghost`, which is no group"),
        ("restart g 7", "named g/7, which is no instance"),
        ("scale g 5000", "cannot scale `g` beyond 1024"),
        ("hoard", "more than 256 KiB of state"),
        ("flood", "asked for over 64 actions"),
    ] {
        let site = Site::new();
        let handlers = handler(&site, "bad", "Started", &["abort", act])
            + &handler(&site, "good", "never", &[]);
        let app = site.app(&format!("{handlers}groups.g.{GATED}"));
        site.sateen("scale job g=2").succeeds();
        until("a later event", || seen(&app, "bad").len() >= 3);
        ["g/0", "g/1"].iter().for_each(|container| app.end(container, 0));
        app.wait().succeeds();

        let [event] = &app.events("plugin-fault")[..] else { panic!("not one event") };
        assert_eq!(event["name"], "bad");
        assert_contains(&event["reason"], message);
        assert_eq!(seen(&app, "bad")[1..3], ["2: Started", "2: ContainerLaunched"]);
        assert_eq!(seen(&app, "good")[1..3], ["2: Started", "3: ContainerLaunched"]);
    }
}

#[test]
fn a_handler_that_is_far_behind_holds_up_neither_commands_nor_the_end() {
    let site = Site::new();
    let app = site.app(&format!(
        "{}groups.g = {{ {IDLE}, instances = 100 }}",
        handler(&site, "slow", "Container", &["loop"])
    ));
    site.sateen("restart job g/99").succeeds();
    site.sateen("stop job").succeeds();
    let seen = seen(&app, "slow");
    assert!(
        seen.len() < 100 && seen.ends_with(&["3: Killed".into(), "4: Destroy".into()]),
        "{seen:?}"
    );
}

#[test]
fn each_handler_has_its_own_timer_and_can_scale_restart_send_and_abort() {
    let site = Site::new();
    let handlers = [
        handler(&site, "ticks", "ed", &["timer"]),
        handler(&site, "grows", "Started", &["scale g 2"]),
        handler(&site, "restarts", "scale-finished", &["restart g 1"]),
        handler(&site, "sends", "restart-finished", &["send listener"]),
        handler(&site, "aborts", "log-level-changed", &["abort"]),
    ];
    let app = site.app(&format!("{}groups.g.{IDLE}\ngroups.listener.{GATED}", handlers.concat()));
    let Event::Message(message) = app.connect("listener/0").events().unwrap().wait().unwrap()
    else {
        panic!()
    };
    assert_eq!((message.name(), &*message.values()["from"]), ("hello", "job"));
    message.acknowledge().unwrap();
    assert_eq!(app.column("g", "restarts"), json!([0, 1]));
    let has_ticked = |name| seen(&app, name).iter().any(|event| event.ends_with("Timer"));
    until("a timer", || has_ticked("ticks"));
    assert!(!has_ticked("grows"));

    site.sateen("log-level job info").succeeds();
    app.end("listener/0", 0);
    app.wait().exits(1, "handler `aborts` aborted it: enough");
    assert_eq!(app.status()["state"], "failed");
}

#[test]
fn a_handler_sees_the_jobs_step_and_metrics_and_can_scale_its_trainers() {
    let site = Site::new();
    let job = site.start(
        1,
        1,
        &[SGD, &handler(&site, "h", "log-level", &["view workers", "scale workers 2"])],
    );
    let trainer = job.trainer(0);
    trainer.step().and_then(|()| trainer.report(&[("loss", 0.5)])).unwrap();
    site.sateen("log-level job info").succeeds();
    job.logged("master", r#"view: ["servers", "workers"], 1 of 1, step 1, loss Some(0.5)"#);
    job.logged("master", "scaled `workers` from 1 to 2");
}

#[test]
fn a_launch_timeout_gives_each_short_group_and_the_job_waits_on() {
    let site = Site::new();
    let app = site.app(&format!(
        "{}cluster = {{ launch_timeout = '300ms', nodes = [{{ name = 'a', cpus = 1 }}] }}
        groups.late = {{ {GATED}, cpus = 1, instances = 2, ready = 'signalled' }}",
        handler(&site, "h", "LaunchTimeout", &["timer"])
    ));
    let told = app.logged("master", "LaunchTimeout");
    assert_contains(told, r#"Shortage { group: "late", expected: 2, actual: 0, requested: "#);
    app.logged("master", ": Timer");
    let [event] = &app.events("launch-timeout")[..] else { panic!("not one event") };
    assert_eq!(event["groups"][0]["expected"], 2);
    ["late/0", "late/1"].iter().for_each(|container| app.end(container, 0));
    app.wait().succeeds();
}

#[test]
fn abort_on_timeout_fails_a_job_whose_group_stays_short() {
    let site = Site::new();
    let file = |after: &str| {
        format!(
            "handlers.deadline = {{ plugin = 'abort-on-timeout', params.after = '{after}' }}
            cluster = {{ launch_timeout = '1ms', nodes = [{{ name = 'a', cpus = 1 }}] }}
            groups.g = {{ {GATED}, cpus = 1, instances = 2 }}"
        )
    };
    let app = site.app(&file("1h"));
    until("a time-out", || !app.events("launch-timeout").is_empty());
    ["g/0", "g/1"].iter().for_each(|container| app.end(container, 0));
    app.wait().succeeds();

    site.prepare_app(&file("1s"));
    let run = site.sateen("run job.toml --set cluster.launch_timeout=1h");
    assert_contains(
        run.exits(1, "handler `deadline` aborted it: `g` has had "),
        "of its 2 instances for 1s",
    );
    site.assert_no_process_is_left();
}

#[test]
fn circuit_breaker_counts_only_failures_within_its_window() {
    let site = Site::new();
    let file = |window: &str| {
        format!(
            "handlers.breaker = {{ plugin = 'circuit-breaker', params = {{ failures = 3, window = '{window}' }} }}
            groups.g = {{ {GATED}, max_restarts = 100 }}"
        )
    };
    let app = site.app(&file("1h"));
    (0..3).for_each(|_| _ = site.sateen("restart job g").succeeds());
    (1..=3).for_each(|code| app.end("g/0", code));
    app.wait().exits(1, "3 failures within 3600s; last, g/0 exited with status 3");

    // The backoff alone spreads any three failures over more than this.
    let app = site.app(&file("200ms"));
    [1, 1, 1, 1, 0].into_iter().for_each(|code| app.end("g/0", code));
    app.wait().succeeds();
}

#[test]
fn a_handler_can_still_act_on_the_last_containers_exit() {
    let site = Site::new();
    let job =
        |on, act| site.app(&(handler(&site, "h", on, &[act]) + "groups.g.command = ['true']"));
    job("ContainerStopped", "abort").wait().exits(1, "handler `h` aborted it");
    let app = job("4: ContainerStopped", "scale g 2");
    app.wait().succeeds();
    assert_eq!(app.column("g", "state"), json!(["completed", "completed"]));
}
