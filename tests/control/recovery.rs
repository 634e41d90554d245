//! A master dies or goes silent, and its successor goes on.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::{fs, thread};

use sateen_client::Event;
use sateen_model::{Epoch, Refusal};
use sateen_wire::{CallError, ServerStub, block_on};
use serde_json::{Value, json};

use crate::data::checkpoints::{ADAM, digest_after, train_until};
use crate::data::parameters::scalars;
use crate::data::protocol::shard_map;
use crate::harness::process::{self, Paused, Signal};
use crate::harness::{
    App, Backend, GATED, IDLE, Outcome, SGD, Site, assert_contains, on_both_backends, until,
};
use crate::plugin::handlers::{handler, seen};

on_both_backends!(
    training_goes_on_without_a_master_and_ends_with_the_same_digest,
    masters_killed_from_start_to_end_repeat_nothing_and_lose_nothing,
    a_successor_learns_how_containers_ended_meanwhile,
    a_trainer_that_dies_without_a_master_is_settled_by_the_next,
    a_successor_finishes_or_rolls_back_the_scaling_under_way,
    a_message_under_way_comes_once_and_is_answered,
    a_successor_has_the_levels_metrics_and_secrets,
    a_handler_keeps_its_state_and_its_timer,
    a_successor_finishes_a_stop,
);

fn training_goes_on_without_a_master_and_ends_with_the_same_digest(backend: Backend) {
    let site = Site::new();
    let undisturbed = digest_after(&site, "", 2, 12);
    let job = site.start(2, 3, &[&backend.setting(), ADAM]);
    let pids = || [job.column("servers", "pid"), job.column("workers", "pid")];
    let (trainers, before) = ([0, 1, 2].map(|instance| job.trainer(instance)), pids());
    let train = |last| {
        thread::scope(|scope| {
            trainers.iter().for_each(|it| _ = scope.spawn(move || train_until(it, last)))
        })
    };
    train(4);
    job.without_master(|| train(8));
    train(12);
    let status = job.status();
    assert_eq!(
        json!([status["state"], status["step"], status["master"]["epoch"]]),
        json!(["running", 12, 2])
    );
    assert_eq!(pids(), before);
    job.complete();
    assert_eq!(site.digest("checkpoints"), undisturbed);
    assert_eq!(
        (job.events("container-launched").len(), job.events("master-changed").len()),
        (5, 1)
    );
    site.assert_no_process_is_left();
}

/// Each master lives until it has recorded a few events.
fn masters_killed_from_start_to_end_repeat_nothing_and_lose_nothing(backend: Backend) {
    let site = Site::new();
    let file = format!(
        "{}{}servers.instances = 2
        checkpoint.dir = 'checkpoints'
        groups.first = {{ command = ['sh', '-c', 'echo ran >> ran-$SATEEN_INSTANCE'], instances = 6 }}
        [groups.workers]
        command = ['sateen', 'train', '--synthetic', '20000']
        instances = 2
        trainer = true
        after.first = 'completed'",
        backend.setting(),
        handler(&site, "h", "never", &[]),
    );
    site.app(&file).wait().succeeds();
    let (undisturbed, auc) =
        (site.digest("checkpoints"), site.json("status job")["metrics"]["auc"].clone());

    let (app, over) = (site.app(&file), AtomicBool::new(false));
    let journal = || fs::read_to_string(app.dir().events()).unwrap_or_default();
    thread::scope(|scope| {
        scope.spawn(|| {
            while !over.load(SeqCst) {
                // A takeover is an event itself.
                let wanted = journal().lines().count() + fastrand::usize(2..5);
                while journal().lines().count() < wanted && !over.load(SeqCst) {
                    thread::yield_now();
                }
                process::kill_all(site.home().path(), "sateen\0master\0");
            }
        });
        let ended = app.wait();
        over.store(true, SeqCst);
        ended.succeeds();
    });

    assert_eq!((site.digest("checkpoints"), &app.status()["metrics"]["auc"]), (undisturbed, &auc));
    assert!(
        (0..6)
            .all(|id| fs::read_to_string(site.path(&format!("ran-{id}"))).unwrap() == "ran\nran\n")
    );
    let events = site.json_lines("events job");
    assert!(events.iter().zip(1..).all(|(event, number)| event["number"] == number), "{events:?}");
    let count = |kind| events.iter().filter(|event| event["kind"] == kind).count();
    assert_eq!(
        ["job-started", "container-launched", "container-stopped", "job-completed"].map(count),
        [1, 10, 10, 1]
    );
    assert!(count("master-changed") > 0);
    // Its count goes on through all masters, and a call whose effect was lost comes under the same.
    let seen = seen(&app, "h");
    let count_of = |kind: &str| {
        let calls = seen.iter().filter(|line| line.ends_with(kind));
        std::collections::BTreeSet::from_iter(calls).len()
    };
    assert_eq!(
        [": Initialize", ": ContainerLaunched", ": ContainerStopped"].map(count_of),
        [1, 10, 10]
    );
    site.assert_no_process_is_left();
}

fn a_successor_learns_how_containers_ended_meanwhile(backend: Backend) {
    let site = Site::new();
    let app = site.app(&format!("{}groups.g = {{ {GATED}, instances = 3 }}", backend.setting()));
    let shims = ["g/0", "g/1", "g/2"].map(|it| process::parent(app.pid(it)));
    app.without_master(|| {
        app.end("g/0", 0);
        app.end("g/1", 7);
        until("both to end", || !process::is_alive(shims[0]) && !process::is_alive(shims[1]));
    });
    app.when_in("g/0", "completed");
    app.when("g/1", |it| it["state"] == "running" && it["restarts"] == 1);
    assert_eq!(
        app.column("g", "exit"),
        json!(["exited with status 0", "exited with status 7", null])
    );
    assert_eq!(process::parent(app.pid("g/2")), shims[2]);
    ["g/1", "g/2"].iter().for_each(|it| app.end(it, 0));
    app.wait().succeeds();
}

fn a_trainer_that_dies_without_a_master_is_settled_by_the_next(backend: Backend) {
    let site = Site::new();
    let job = site.start(2, 2, &[&backend.setting(), SGD]);
    let (first, dying) = (job.trainer(0), job.trainer(1));
    let shim = process::parent(job.pid("workers/1"));
    job.without_master(|| {
        scalars(&dying).push(&[1], &[100.0]).unwrap();
        job.exit(1, 1);
        until("it to end", || !process::is_alive(shim));
    });
    job.when("workers/1", |it| it["state"] == "running" && it["restarts"] == 1);
    assert_contains(dying.step().unwrap_err(), "has ended, or has connected again");
    // Its incarnation is new to a third master too.
    job.replace_master();
    let trainers = [first, job.trainer(1)];
    let step = |trainer: &sateen_client::Job| {
        scalars(trainer).push(&[1], &[2.0]).and_then(|()| trainer.step()).unwrap()
    };
    thread::scope(|scope| trainers.iter().for_each(|it| _ = scope.spawn(move || step(it))));
    assert_eq!(scalars(&job.reader()).pull(&[1]).unwrap(), [-2.0]);
}

fn scale(site: &Site, app: &App<'_>, to: u32) -> std::process::Child {
    let command = site.spawn(&format!("scale job g={to} --timeout 10m"));
    app.when_in(&format!("g/{}", to - 1), "running");
    command
}

fn a_successor_finishes_or_rolls_back_the_scaling_under_way(backend: Backend) {
    let site = Site::new();
    let group = format!("groups.g = {{ {GATED}, ready = 'signalled', max_restarts = 0 }}");
    let app = site.app(&(backend.setting() + &group));
    let command = scale(&site, &app, 2);
    app.replace_master();
    app.connect("g/1").ready().unwrap();
    assert_eq!(Outcome::of(command).succeeds(), "scaled `g` from 1 to 2\n");

    let command = scale(&site, &app, 3);
    app.without_master(|| app.end("g/2", 1));
    Outcome::of(command).exits(1, "from 2 to 3 was rolled back: g/2 exited with status 1");

    // Nobody sends this one again.
    let mut command = scale(&site, &app, 3);
    command.kill().and_then(|()| command.wait()).unwrap();
    app.replace_master();
    app.connect("g/2").ready().unwrap();
    until("the scaling to finish", || app.events("scale-finished").len() == 2);
    assert_eq!(app.column("g", "restarts"), json!([0, 0, 0]));
}

fn a_message_under_way_comes_once_and_is_answered(backend: Backend) {
    let site = Site::new();
    let app = site.app(&format!("{}groups.g = {{ {IDLE}, instances = 2 }}", backend.setting()));
    let mut listeners = ["g/0", "g/1"].map(|it| app.connect(it).events().unwrap());
    let mut message = |instance: usize| match listeners[instance].wait().unwrap() {
        Event::Message(message) => message,
        other => panic!("{other:?}"),
    };
    let command = site.spawn("send job --message first --timeout 10m");
    let taken = message(0);
    app.replace_master();
    taken.acknowledge().and_then(|()| message(1).acknowledge()).unwrap();
    assert_eq!(Outcome::of(command).succeeds(), "2 of 2 instances handled `first`\n");

    let command = site.spawn("send job --message second --timeout 10m");
    assert_eq!([0, 1].map(|instance| message(instance).name().to_owned()), ["second"; 2]);
    Outcome::of(command).exits(1, "0 of 2");
}

fn a_successor_has_the_levels_metrics_and_secrets(backend: Backend) {
    let site = Site::new();
    let app = site.app(&format!("{}groups.g = {{ {IDLE} }}", backend.setting()));
    site.write("key", "first value");
    site.sateen("secret job key --from-file key").succeeds();
    site.sateen("log-level job g debug").succeeds();
    let (job, before) = (app.connect("g/0"), app.connect("g/0"));
    let mut events = job.events().unwrap();
    before.report(&[("before", 1.0)]).unwrap();
    drop(before);
    app.without_master(|| job.report(&[("meanwhile", 2.0)]).unwrap());
    until("the reports", || app.status()["metrics"] == json!({"before": 1.0, "meanwhile": 2.0}));
    let status = app.status();
    assert_eq!(
        json!([status["secrets"], status["groups"]["g"]["log_levels"]]),
        json!([["key"], "debug"])
    );

    // The takeover itself is no news.
    site.sateen("scale job g=2").succeeds();
    assert!(matches!(events.wait().unwrap(), Event::Instances(2)));
    site.sateen("secret job key --from-file job.toml").succeeds();
    assert!(matches!(events.wait().unwrap(), Event::Secret(name) if name == "key"));
}

fn a_handler_keeps_its_state_and_its_timer(backend: Backend) {
    let site = Site::new();
    let app = site.app(&format!(
        "{}handlers.breaker = {{ plugin = 'circuit-breaker', params = {{ failures = 2, window = '1h' }} }}
        groups.g = {{ {GATED} }}",
        backend.setting(),
    ));
    app.end("g/0", 1);
    app.when("g/0", |it| it["state"] == "running" && it["restarts"] == 1);
    app.replace_master();
    app.end("g/0", 1);
    app.wait().exits(1, "handler `breaker` aborted it: 2 failures");

    // It sets its timer at the launch time-out, which comes once.
    let app = site.app(&format!(
        "{}handlers.late = {{ plugin = 'abort-on-timeout', params.after = '6s' }}
        cluster.launch_timeout = '1ms'
        groups.g = {{ {IDLE}, ready = 'signalled' }}",
        backend.setting()
    ));
    until("the time-out", || !app.events("launch-timeout").is_empty());
    process::kill_all(site.home().path(), "sateen\0master\0");
    app.wait().exits(1, "handler `late` aborted it");
    assert_eq!(app.events("launch-timeout").len(), 1);
}

fn a_successor_finishes_a_stop(backend: Backend) {
    let site = Site::new();
    let slow = "groups.slow = { command = ['sh', '-c', 'trap \"echo term\" TERM; echo up; until test -e go; do sleep 0.02; done'], stop_grace = '10m' }";
    let job = site.start(1, 1, &[&backend.setting(), SGD, slow]);
    job.trainer(0).step().unwrap();
    job.logged("slow", "up");
    let stop = site.spawn("stop job");
    job.logged("slow", "term");
    job.replace_master();
    assert_eq!(job.status()["master"]["epoch"], 2);
    site.write("go", "");
    assert_contains(Outcome::of(stop).succeeds(), "job: stopped at step 1");
    assert_eq!(site.json("checkpoint inspect checkpoints")["step"], 1);
    assert_eq!(job.log("slow").iter().filter(|line| *line == "term").count(), 1);
}

#[test]
fn a_silent_master_is_killed_and_replaced() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD, "coordination.heartbeat_timeout = '4s'"]);
    let (trainer, master) = (job.trainer(0), job.master_pid());
    let _paused = Paused::new(master);
    trainer.step().unwrap();
    site.sateen("checkpoint save job saved").succeeds();
    assert!(!process::is_alive(master));
    job.logged("master", "the master has been silent for 4s");
    assert_eq!(
        [job.column("servers", "restarts"), job.column("workers", "restarts")],
        [json!([0]), json!([0])]
    );
    job.complete();
}

#[test]
fn servers_refuse_an_earlier_master_and_release_its_hold() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let (trainer, map) = (job.trainer(0), shard_map(&job));
    let scenario = async {
        let server = ServerStub::connect(
            map.addresses().values().next().unwrap(),
            &job.dir().credentials().unwrap(),
        )
        .await
        .unwrap();
        let hold = server.hold(Epoch(1), 0).await.unwrap();
        hold.reach(None).await.unwrap();
        job.replace_master();
        trainer.step().unwrap();
        let is_fenced = |error| matches!(error, Some(CallError::Refused(Refusal::Fenced(_))));
        assert!(is_fenced(server.freeze(Epoch(1), 1, &[], None).await.err()));
        assert!(is_fenced(server.hold(Epoch(1), 0).await.err()));
    };
    block_on(scenario).unwrap();
}

#[test]
fn memory_limits_hold_under_a_successor() {
    let site = Site::new();
    let hog =
        "until test -e go; do sleep 0.02; done; head -c 200M /dev/zero | tail -n 1 | sleep 600";
    let app = site.app(&format!(
        "groups.g = {{ command = ['sh', '-c', '{hog}'], memory = '32MiB', max_restarts = 0 }}"
    ));
    app.when_in("g/0", "running");
    app.replace_master();
    site.write("go", "");
    app.wait().exits(1, "was killed for using more than");
}

#[test]
fn run_in_the_foreground_tells_of_a_new_master_and_goes_on() {
    let site = Site::new();
    let app = site.prepare_app(&format!("groups.g = {{ {GATED} }}"));
    let run = site.spawn("run job.toml");
    until("the job to exist", || site.json("list") != Value::Array(vec![]));
    app.when_in("g/0", "running");
    process::signal(app.master_pid(), Signal::KILL);
    app.end("g/0", 0);
    let run = Outcome::of(run);
    assert_contains(&run.err, "warning: a new master has taken over");
    run.succeeds();
}

#[test]
fn a_master_that_cannot_be_started_for_a_while_is_started_later() {
    let site = Site::new();
    let app = site.prepare_app(&format!("groups.g = {{ {IDLE} }}"));
    // So that no other `sateen` is found in its place.
    let started = site.command("run job.toml --detach").env("PATH", "/usr/bin:/bin").spawn();
    Outcome::of(started.unwrap()).succeeds();
    let (master, run) = (app.master_pid(), app.dir().run());
    fs::rename(app.dir().bin(), run.join("away")).unwrap();
    process::signal(master, Signal::KILL);
    let log = app.dir().containers().join("master/0/log");
    until("a failed start", || fs::read_to_string(&log).unwrap().contains("could not be started"));
    fs::rename(run.join("away"), app.dir().bin()).unwrap();
    site.sateen("scale job g=2").succeeds();
}

#[test]
fn the_removal_of_a_secret_is_finished_once_its_file_is_gone() {
    let site = Site::new();
    let app = site.app(&format!("groups.g = {{ {IDLE} }}"));
    for removals in 1..=10 {
        site.sateen("secret job key --from-file job.toml").succeeds();
        let (master, secrets) = (app.master_pid(), app.dir().secrets());
        let mut command = site.spawn("secret job key --remove");
        while secrets.get("key").is_some() && command.try_wait().unwrap().is_none() {}
        process::signal(master, Signal::KILL);
        Outcome::of(command).succeeds();
        assert_eq!(app.events("secret-changed").len(), 2 * removals);
    }
}
