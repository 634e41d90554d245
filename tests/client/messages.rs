//! What reaches a running container: messages, secrets and log levels.

use std::fs::{self, File};
use std::process::Child;
use std::time::Duration;

use sateen_client::{Event, Events, Level, Message};
use sateen_model::Command;
use sateen_wire::{MasterStub, block_on};

use crate::harness::{GATED, IDLE, Outcome, SGD, Site, assert_contains, process};

pub(crate) fn next_message(events: &mut Events) -> Message {
    match events.wait().unwrap() {
        Event::Message(message) => message,
        other => panic!("{other:?} is no message"),
    }
}

fn send(site: &Site, arguments: &str) -> Child {
    site.spawn(&format!("send job {arguments} --timeout 10m"))
}

#[test]
fn a_message_comes_once_and_is_acknowledged_when_every_instance_has_handled_it() {
    let site = Site::new();
    let app = site.app(&format!("groups.a = {{ {GATED}, instances = 2 }}\ngroups.b.{GATED}"));
    let mut all = ["a/0", "a/1", "b/0"].map(|container| app.connect(container).events().unwrap());

    let mut sender = send(&site, "--message flush to=disk empty= eq=a=b");
    for message in all.each_mut().map(next_message) {
        let values =
            Vec::from_iter(message.values().iter().map(|(key, value)| format!("{key}:{value}")));
        assert_eq!((message.name(), values.join(" ")), ("flush", "empty: eq:a=b to:disk".into()));
        assert!(sender.try_wait().unwrap().is_none());
        message.acknowledge().unwrap();
    }
    assert_eq!(Outcome::of(sender).succeeds(), "3 of 3 instances handled `flush`\n");

    // Had anything come twice, or gone to the wrong group, these would get it first.
    for (group, listeners) in [("b", 2..3), ("a", 0..2)] {
        let sender = send(&site, &format!("{group} --message for-{group}"));
        for message in all[listeners].iter_mut().map(next_message) {
            assert_eq!(message.name(), format!("for-{group}"));
            message.acknowledge().unwrap();
        }
        Outcome::of(sender).succeeds();
    }
    assert!(all[2].wait_for(Duration::from_millis(10)).unwrap().is_none());
}

#[test]
fn a_message_that_is_not_handled_is_a_failure_and_never_comes_again() {
    let site = Site::new();
    let app = site.app(&format!("groups.g = {{ {GATED}, instances = 4 }}\ngroups.deaf.{IDLE}"));
    let mut all =
        ["g/0", "g/1", "g/2", "g/3"].map(|container| app.connect(container).events().unwrap());
    let sender = send(&site, "g --message first");
    let [handled, rejected, dropped, held] = all.each_mut().map(next_message);
    handled.acknowledge().and(rejected.reject("too busy")).unwrap();
    drop(dropped);
    app.end("g/3", 1);
    let told =
        Outcome::of(sender).exits(1, "1 of 4 instances handled `first`: g/1 rejected it: too busy");
    assert_contains(&told, "g/2 rejected it: it dropped the message");
    assert_contains(&told, "g/3 ended without acknowledging it");
    assert_contains(held.acknowledge().unwrap_err(), "this launch of g/3 has ended");

    site.sateen("send job g --message unread --timeout 100ms")
        .exits(1, "g/0 did not fetch it in time");
    all[3] = app.connect("g/3").events().unwrap();
    let sender = send(&site, "g --message second");
    for message in all.each_mut().map(next_message) {
        assert_eq!(message.name(), "second");
        message.acknowledge().unwrap();
    }
    Outcome::of(sender).succeeds();
    app.when_in("deaf/0", "running");
    site.sateen("send job deaf --message m --timeout 100ms").exits(1, "deaf/0 does not listen");
}

#[test]
fn secrets_reach_every_container_are_renewed_live_and_show_nowhere() {
    let site = Site::new();
    site.write("key.pem", "first-line\nsecond-line\n");
    let app = site.prepare_app(&format!(
        "secrets = {{ db.env = 'DB_PASSWORD', key.file = 'key.pem' }}
        groups.listener.{GATED}
        [groups.leaky]
        command = ['sh', '-c', '''
            cd $SATEEN_SECRETS; cp db $OLDPWD/seen; env; cat key
            echo db is $(cat db) >&2; sateen ready; exec sleep 600''']
        ready = 'signalled'"
    ));
    site.sateen("run job.toml")
        .exits(2, "job.toml:2: secret `db` has no value: `DB_PASSWORD` is not set");
    Outcome::of(
        site.command("run job.toml --detach").env("DB_PASSWORD", "hunter2").spawn().unwrap(),
    )
    .succeeds();
    app.when("leaky/0", |it| it["ready"] == true);
    assert_eq!(fs::read_to_string(site.path("seen")).unwrap(), "hunter2");

    let container = app.connect("listener/0");
    let mut events = container.events().unwrap();
    site.write("new", "correct horse");
    let renew = site.command("secret job db").stdin(File::open(site.path("new")).unwrap()).spawn();
    Outcome::of(renew.unwrap()).succeeds();
    assert!(matches!(events.wait().unwrap(), Event::Secret(name) if name == "db"));
    assert_eq!(container.secret("db").unwrap(), b"correct horse");
    site.sateen("restart job leaky").succeeds();
    assert_eq!(fs::read_to_string(site.path("seen")).unwrap(), "correct horse");

    site.sateen("secret job key --remove").succeeds();
    assert!(matches!(events.wait().unwrap(), Event::Secret(name) if name == "key"));
    assert_eq!((container.secret("key"), &*site.sateen("secret job").succeeds()), (None, "db\n"));

    let master_token = fs::read_to_string(app.dir().master_token_file()).unwrap();
    let mut shown = process::descriptions(site.home().path());
    container.give_up("hunter2 or correct horse is wrong").unwrap();
    app.end("listener/0", 1);
    app.wait().exits(1, "gave up: [secret] or [secret] is wrong");
    shown += &["logs job", "status job --json", "events job"]
        .map(|it| site.sateen(it).succeeds())
        .concat();
    assert_eq!(shown.matches("db is [secret]").count(), 2);
    for secret in ["hunter2", "correct horse", "first-line", "second-line", &master_token] {
        assert!(!shown.contains(secret), "{secret}");
    }
    assert!(!app.dir().secrets().folder().exists());
}

#[test]
fn a_secret_is_hidden_wherever_a_long_line_is_cut() {
    let site = Site::new();
    site.write("short", "hunter2");
    site.write("long", "z".repeat(40_000));
    let app = site.app(
        "secrets = { short.file = 'short', long.file = 'long' }
        groups.g.command = ['sh', '-c', 'printf %16380s; cat short; echo; cat long long']",
    );
    app.wait().succeeds();
    assert_eq!(app.log("g").concat().trim(), "[secret]".repeat(3));
}

#[test]
fn a_containers_token_cannot_give_commands() {
    let site = Site::new();
    let app = site.app(&format!("groups.g.{IDLE}"));
    let command = async {
        MasterStub::connect(&app.dir()).await?.command(1, &Command::Stop { force: true }).await
    };
    assert_contains(block_on(command).unwrap().unwrap_err(), "a command needs the master's token");
}

#[test]
fn log_levels_change_live_and_later_containers_inherit_them() {
    let site = Site::new();
    let app = site.app(&format!(
        "groups.listener.{GATED}
        groups.g.command = ['sh', '-c', 'echo level $SATEEN_LOG; exec sleep 600']"
    ));
    let mut events = app.connect("listener/0").events().unwrap();
    assert_eq!(events.log_levels().default, Level::Info);
    app.logged("g/0", "level info");
    for (change, listener, later) in [
        ("warn", Some("warn"), "warn"),
        ("g trace --logger db", None, "warn,db=trace"),
        ("listener DEBUG", Some("debug"), "warn,db=trace"),
        ("reset", Some("info"), "info,db=trace"),
    ] {
        site.sateen(&format!("log-level job {change}")).succeeds();
        if let Some(expected) = listener {
            assert!(
                matches!(events.wait().unwrap(), Event::LogLevels(now) if now.to_string() == expected)
            );
        }
        let new = app.status()["groups"]["g"]["expected"].as_u64().unwrap();
        site.sateen(&format!("scale job g={}", new + 1)).succeeds();
        assert_eq!(app.logged(&format!("g/{new}"), "level"), format!("level {later}"));
    }
}

#[test]
fn the_master_and_the_servers_follow_their_log_levels() {
    let site = Site::new();
    let job = site.start(1, 1, &[SGD]);
    let trainer = job.trainer(0);
    trainer.step().unwrap();
    site.sateen("log-level job debug").succeeds();
    crate::harness::until("a server's debug line", || {
        trainer.step().unwrap();
        job.log("servers").iter().any(|line| line.contains("applying step"))
    });
    assert!(!job.log("servers").iter().any(|line| line.contains("applying step 0")));
    job.status();
    job.logged("master", "accepted a connection");
}
