//! The order in which groups start and stop, restarts after failures, and a job's end.

use std::fs;

use sateen_client::Event;
use serde_json::json;

use crate::data::checkpoints::{ADAM, digest_after, train_until};
use crate::harness::process::{self, Signal};
use crate::harness::{
    GATED, IDLE, Outcome, Site, assert_contains, example, in_repository, on_all_clusters, until,
};

on_all_clusters!(
    groups_start_in_their_declared_order_and_stop_in_reverse,
    a_container_has_its_grace_period_and_is_then_killed_whole,
    a_failed_instance_is_restarted_under_its_id_with_backoff_up_to_its_limit,
    a_group_may_fail_without_failing_the_job,
    a_failure_to_initialize_is_final,
    the_job_ends_when_only_services_are_left_and_stays_readable_without_its_staging_folder,
);

fn groups_start_in_their_declared_order_and_stop_in_reverse(site: &Site) {
    let gated = GATED.replace("exit $code", "sateen ready; exec sleep 600");
    let app = site.app(&format!(
        "groups.web = {{ {IDLE}, after.cache = 'ready' }}
        groups.cache = {{ {gated}, ready = 'connected', after.store = 'ready' }}
        groups.store = {{ {gated}, ready = 'signalled', after.prepare = 'completed' }}
        groups.prepare = {{ {GATED}, instances = 2 }}"
    ));
    let why = |container| app.instance(container)["pending"]["reason"].clone();
    app.end("prepare/0", 0);
    app.when_in("prepare/0", "completed");
    assert_eq!(why("store/0"), "waits for `prepare` to complete");
    app.end("prepare/1", 0);

    assert_eq!(app.when_in("store/0", "running")["ready"], false);
    assert_eq!(why("cache/0"), "waits for `store` to be ready");
    app.end("store/0", 0);
    app.when_in("cache/0", "running");
    assert_eq!(why("web/0"), "waits for `cache` to be ready");
    app.end("cache/0", 0);
    app.when_in("web/0", "running");

    site.sateen("stop job").succeeds();
    assert_eq!(app.order_of("container-launched")[2..], ["store/0", "cache/0", "web/0"]);
    assert_eq!(app.order_of("container-stopped")[2..], ["web/0", "cache/0", "store/0"]);
}

fn a_container_has_its_grace_period_and_is_then_killed_whole(site: &Site) {
    let app = site.app(
        r#"[groups.stubborn]
        command = ['sh', '-c', 'trap "" TERM; sleep 600 & sateen ready; wait']
        ready = 'signalled'
        stop_grace = '200ms'
        [groups.polite]
        command = ['sh', '-c', 'trap "echo goodbye; exit" TERM; sleep 600 & sateen ready; wait']
        ready = 'signalled'
        stop_grace = '10m'"#,
    );
    until("both to be ready", || app.events("container-ready").len() == 2);
    site.sateen("stop job").succeeds();
    assert_eq!(app.instance("stubborn/0")["exit"], "was killed by signal 9");
    assert_eq!(app.log("polite"), ["goodbye"]);
    site.assert_no_process_is_left();
}

#[test]
fn a_listening_container_is_asked_to_stop_and_may_ask_for_that_itself() {
    let site = Site::new();
    let app = site.app(&format!("groups.g = {{ {GATED}, stop_grace = '10m' }}"));
    let container = app.connect("g/0");
    let mut events = container.events().unwrap();
    container.stop_job().unwrap();
    assert!(matches!(events.wait().unwrap(), Event::Stop));
    app.end("g/0", 7);
    app.wait().exits(1, "was stopped");
    assert_eq!(app.instance("g/0")["exit"], "exited with status 7");
}

fn a_failed_instance_is_restarted_under_its_id_with_backoff_up_to_its_limit(site: &Site) {
    let app = site.app(&format!(
        "groups.steady = {{ {IDLE} }}
        [groups.g]
        command = ['sh', '-c', '[ $SATEEN_INSTANCE = 0 ] || {{ echo broken >&2; exit 3; }}']
        instances = 2
        max_restarts = 3"
    ));
    app.wait().exits(1, "g/1 failed 4 times; last, it exited with status 3: broken");
    assert_eq!(app.column("g", "restarts"), json!([0, 3]));
    assert_eq!(app.column("g", "state"), json!(["completed", "failed"]));
    assert_eq!(app.log("g/1"), ["broken"; 4]);

    let launches = app.events("container-launched").into_iter().filter(|it| it["instance"] == 1);
    let times = Vec::from_iter(
        launches.map(|it| humantime::parse_rfc3339(it["time"].as_str().unwrap()).unwrap()),
    );
    let pause =
        |restart: usize| times[restart].duration_since(times[restart - 1]).unwrap().as_millis();
    assert!(pause(2) >= 250 && pause(3) >= 500);
    site.assert_no_process_is_left();
}

fn a_group_may_fail_without_failing_the_job(site: &Site) {
    let app = site.app(
        "groups.extra = { command = ['false'], max_restarts = 1, may_fail = true }
        groups.main = { command = ['true'], after.extra = 'completed' }",
    );
    app.wait().succeeds();
    assert_eq!(
        json!([app.instance("extra/0")["state"], app.instance("main/0")["state"]]),
        json!(["failed", "completed"])
    );
}

fn a_failure_to_initialize_is_final(site: &Site) {
    site.write("not-a-program", "");
    for program in ["no-such-program", "./not-a-program"] {
        let app =
            site.app(&format!("groups.g = {{ command = ['{program}'], max_restarts = 1000 }}"));
        app.wait().exits(1, &format!("g/0 could not be started: `{program}`: "));
        assert_eq!(app.events("container-stopped").len(), 1);
    }
}

#[test]
fn a_container_that_gives_up_is_not_restarted() {
    let site = Site::new();
    let app = site.app(&format!("groups.g = {{ {GATED}, max_restarts = 1000 }}"));
    app.connect("g/0").give_up("no licence").unwrap();
    app.end("g/0", 0);
    app.wait().exits(1, "g/0 gave up: no licence");
    assert_eq!(app.instance("g/0")["restarts"], 0);
}

#[test]
fn a_killed_shim_takes_its_container_along_and_both_come_back() {
    let site = Site::new();
    let app = site.app(&format!("groups.g = {{ {IDLE} }}"));
    let first = app.pid("g/0");
    process::signal(process::parent(first), Signal::KILL);
    app.when("g/0", |it| it["restarts"] == 1 && it["state"] == "running");
    until("the first to end", || !process::is_alive(first));
}

#[test]
fn a_trainer_that_crashes_in_a_step_is_restarted_and_changes_no_bit() {
    let site = Site::new();
    let undisturbed = digest_after(&site, "", 2, 8);
    let job = site.start(2, 3, &[ADAM]);
    job.train(|trainer| {
        if trainer.instance() != 1 {
            return train_until(trainer, 8);
        }
        train_until(trainer, 4);
        let table = trainer.table("users", 5, "default", sateen_client::Init::Normal { std: 0.5 });
        table.unwrap().push(&[1], &[9.0; 5]).unwrap();
        job.exit(1, 1);
        job.when("workers/1", |it| it["restarts"] == 1);
        train_until(&job.trainer(1), 8);
    });
    job.complete();
    assert_eq!(site.digest("checkpoints"), undisturbed);
}

fn the_job_ends_when_only_services_are_left_and_stays_readable_without_its_staging_folder(
    site: &Site,
) {
    site.write("data.txt", "kept");
    let app = site.app(&format!(
        "groups.service = {{ {IDLE}, service = true }}
        [groups.work]
        command = ['sh', '-c', 'cat $SATEEN_FILES/data.txt; echo; echo $SATEEN_FILES']
        files = ['data.txt']
        after.service = 'ready'"
    ));
    let (watch, follow) =
        (site.spawn("status job --watch --json"), site.spawn("events job --follow"));
    assert_contains(app.wait().succeeds(), "job: completed");
    assert_eq!(app.instance("service/0")["state"], "stopped");
    assert_eq!(app.events("job-completed").len(), 1);
    assert_contains(
        Outcome::of(watch).succeeds().lines().last().unwrap(),
        r#""state":"completed""#,
    );
    assert_contains(Outcome::of(follow).succeeds(), "the job has completed");

    let [content, placed] = &app.log("work")[..] else { panic!("{:?}", app.log("work")) };
    assert_eq!(content, "kept");
    let in_staging = placed.starts_with(app.dir().staging().to_str().unwrap());
    assert_eq!(in_staging, app.dir().stored_job().unwrap().job.kubernetes.is_none(), "{placed}");
    assert!(!app.dir().staging().exists());
    site.sateen("scale job wrok=2").exits(2, "the choices are `service`, `work`");
    site.sateen("scale job work=2").exits(1, "the job `job` is not running");
    site.assert_no_process_is_left();
}

#[test]
fn the_echo_example_starts_its_clients_after_its_service_and_takes_commands() {
    let site = Site::new();
    let file = fs::read_to_string(in_repository("examples/echo/job.toml")).unwrap();
    site.write("job.toml", file.replace("../../target/release/examples/echo", &example("echo")));
    let run = site.sateen("run job.toml");
    assert_eq!(run.err.matches("| echo from ").count(), 2 * 2 * 3, "{}", run.err);
    run.succeeds();

    site.sateen("run job.toml --detach --set groups.clients.env.CALLS=10000").succeeds();
    site.sateen("send echo --message prefix to=hello").succeeds();
    until("a new answer", || site.sateen("logs echo clients").succeeds().contains("hello from 1"));
    site.sateen("send echo service --message dance").exits(1, "expected `prefix to=WORD`");
    assert_eq!(site.json("status echo")["services"]["echo"][1]["container"], "service/1");
    site.sateen("stop echo").succeeds();
}
